"""The faults that names and shapes do not show, and that torch would load without a word."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from itertools import starmap
from typing import Any

import torch
from torch import nn

from ckptcompat.core.errors import IncompatibleError
from ckptcompat.core.keys import is_extra_state, layer_of, leaf_of
from ckptcompat.core.reports import Change, Finding, Grade
from ckptcompat.core.storage import Span, alone, overlapping
from ckptcompat.core.text import summarize_keys
from ckptcompat.core.tree import SparseTensor, StoredTensor, Tensor
from ckptcompat.engine import steps
from ckptcompat.models.describe import state_of
from ckptcompat.tensors.ambient import torch_defaults
from ckptcompat.tensors.blocks import BLOCK_ELEMENTS, blocks, has_arithmetic
from ckptcompat.tensors.bridge import BorrowedTensor, is_lazy, tie_of
from ckptcompat.tensors.casts import equal_values, grade_of_cast, widens
from ckptcompat.tensors.memory import is_ordinary, span_in_storage, storage_id

Read = Callable[[Tensor], torch.Tensor]

_PROBLEMS = {
    "tie-conflict": "the model ties these tensors, but the file holds different values for them",
    "dtype-overflow": "these values do not fit the model's dtype",
    "dtype-mismatch": "these are integers in the file and floating-point parameters in the model",
    "layout-mismatch": "these are sparse, quantized or without data, unlike the model's",
}


@torch_defaults()
def check_values(entries: Mapping[str, Any], model: nn.Module, read: Read, path: str) -> list[Change]:
    """Refuse what loading would corrupt, and return the casts that it would make."""
    problems: dict[str, list[str]] = {}
    casts: dict[tuple[Grade, str], list[str]] = {}
    first_of_tie: dict[Hashable, str] = {}
    outcomes: dict[Hashable, Grade | str] = {}
    filled: dict[str, torch.Tensor] = {}
    for key, live in state_of(model).items():
        stored = entries.get(key)
        if not (isinstance(stored, Tensor) and isinstance(live, torch.Tensor)) or is_extra_state(key):
            continue
        if isinstance(stored, BorrowedTensor) and stored.value.is_meta and live.is_meta:
            continue
        if not _has_layout(stored, live):
            problems.setdefault("layout-mismatch", []).append(key)
            continue
        if not is_lazy(live) and stored.shape == live.shape:
            filled[key] = live
        first = first_of_tie.setdefault(tie_of(live), key)
        if not holds_the_same(entries[first], stored, read):
            problems.setdefault("tie-conflict", []).extend([first, key])
        if f"torch.{stored.dtype.name}" != str(live.dtype):
            if (cast := (stored.identity, live.dtype, type(live))) not in outcomes:  # Once for all tied keys.
                outcomes[cast] = _cast(stored, live, read)
            outcome = outcomes[cast]
            if isinstance(outcome, Grade):
                message = f"cast {stored.dtype.name} to the model's {str(live.dtype).removeprefix('torch.')}"
                casts.setdefault((outcome, message), []).append(key)
            else:
                problems.setdefault(outcome, []).append(key)
    for span, keys in _overlapping(filled):
        if _overwritten(span, {key: filled[key] for key in keys}, lambda key: read(alone(entries[key]))):
            problems.setdefault("tie-conflict", []).extend(keys)
    if problems:
        findings = [
            Finding(kind, tuple(keys), f"{_PROBLEMS[kind]}: {summarize_keys(keys)}")
            for kind, keys in problems.items()
        ]
        next_step = "Build the model with the ties and dtypes that the checkpoint was trained with."
        if "dtype-mismatch" in problems:
            next_step += " If the file is quantized, keep its scales: these integers are not the weights."
        if "tie-conflict" in problems:
            key = problems["tie-conflict"][-1]
            layer, name = f"model.get_submodule({layer_of(key)!r})", leaf_of(key)
            next_step += " Values that differ were trained apart. If an argument of the model ties them, turn"
            next_step += (
                f" that off, since it may also scale them. Otherwise, to untie {key} before the load: "
            )
            next_step += f"`layer = {layer}; layer.{name} = torch.nn.Parameter(layer.{name}.clone())`."
        raise IncompatibleError("; ".join(finding.message for finding in findings), next_step, findings)
    return [Change(steps.CAST.id, *kind, path, tuple(keys)) for kind, keys in casts.items()]


def _has_layout(stored: Tensor, live: torch.Tensor) -> bool:
    if isinstance(stored, BorrowedTensor):
        value = stored.value
        return not value.is_meta and (value.layout, value.is_quantized) == (live.layout, live.is_quantized)
    form = stored.form if isinstance(stored, SparseTensor) else "strided"
    is_alike = f"torch.{form}" == str(live.layout) and (stored.layout == "quantized") == live.is_quantized
    return is_alike and stored.layout != "meta"


def _is_divisible(stored: Tensor) -> bool:
    """Whether to take it in blocks, since comparing needs several times the memory of the values."""
    if isinstance(stored, BorrowedTensor):
        is_dense = is_ordinary(stored.value)
    else:
        is_dense = isinstance(stored, StoredTensor)
    is_numeric = has_arithmetic(stored.dtype) and not stored.dtype.is_quantized
    return is_dense and is_numeric and stored.numel > BLOCK_ELEMENTS


def holds_the_same(one: Tensor, other: Tensor, read: Read) -> bool:
    if one.identity == other.identity:
        return True
    if one.shape == other.shape and _is_divisible(one) and _is_divisible(other):
        return all(starmap(equal_values, zip(blocks(one), blocks(other), strict=True)))
    return equal_values(read(alone(one)), read(alone(other)))


def _cast(stored: Tensor, live: torch.Tensor, read: Read) -> Grade | str:
    """The grade of the cast, or the kind of its problem."""
    is_inexact = stored.dtype.is_floating or stored.dtype.is_complex
    if (live.is_floating_point() or live.is_complex()) and not is_inexact and isinstance(live, nn.Parameter):
        return "dtype-mismatch"  # Most likely quantized weights without their scales.
    if widens(stored.dtype, live.dtype):  # No need to read it.
        return Grade.EXACT
    pieces = blocks(stored) if _is_divisible(stored) else [read(alone(stored))]
    grades = {grade_of_cast(piece, live.dtype) for piece in pieces}
    return "dtype-overflow" if None in grades else Grade.LOSSY if Grade.LOSSY in grades else Grade.EXACT


def _overlapping(tensors: Mapping[str, torch.Tensor]) -> Iterator[tuple[Span, list[str]]]:
    """Groups of keys that are different views of some of the same memory, as a transposed tie is."""
    by_storage: dict[Hashable, dict[Hashable, str]] = {}
    for key, live in tensors.items():
        if is_ordinary(live) and not live.is_quantized and all(live.stride()):
            by_storage.setdefault((storage_id(live), live.dtype), {}).setdefault(tie_of(live), key)
    for views in by_storage.values():
        if len(views) > 1:
            yield from overlapping({key: span_in_storage(tensors[key]) for key in views.values()})


def _overwritten(
    span: Span, tensors: Mapping[str, torch.Tensor], value_of: Callable[[str], torch.Tensor]
) -> bool:
    """Whether loading the views one after another leaves any of them with other values than its own."""
    start, end = span
    memory = torch.empty(end - start, dtype=next(iter(tensors.values())).dtype)
    views = {
        k: memory.as_strided(v.shape, v.stride(), v.storage_offset() - start) for k, v in tensors.items()
    }
    for key, view in views.items():
        view.copy_(value_of(key).detach())
    return not all(_are_equal(view, value_of(key).to(view.dtype)) for key, view in views.items())


def _are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    return all(
        starmap(equal_values, zip(*(x.reshape(-1).split(BLOCK_ELEMENTS) for x in (one, other)), strict=True))
    )

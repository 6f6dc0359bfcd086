"""The faults that names and shapes do not show, and that torch would load without a word."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from itertools import pairwise, starmap
from typing import Any

import torch
from torch import nn

from ckptcompat.core.errors import IncompatibleError
from ckptcompat.core.options import spell
from ckptcompat.core.reports import Change, Finding, Grade
from ckptcompat.core.text import summarize_keys
from ckptcompat.core.tree import SparseTensor, StoredTensor, Tensor
from ckptcompat.models.describe import state_of
from ckptcompat.tensors.blocks import BLOCK_ELEMENTS, blocks, has_arithmetic
from ckptcompat.tensors.bridge import BorrowedTensor, is_lazy, tie_of
from ckptcompat.tensors.casts import equal_values, grade_of_cast, widens

Read = Callable[[Tensor], torch.Tensor]

_PROBLEMS = {
    "tie-conflict": "the model ties these tensors, but the file holds different values for them",
    "dtype-overflow": "these values do not fit the model's dtype",
    "dtype-mismatch": "these are integers in the file and floating-point parameters in the model",
    "layout-mismatch": "these are sparse, quantized or without data, unlike the model's",
}


def check_values(entries: Mapping[str, Any], model: nn.Module, read: Read, path: str) -> list[Change]:
    """Refuse what loading would corrupt, and return the casts that it would make."""
    problems: dict[str, list[str]] = {}
    casts: dict[tuple[Grade, str], list[str]] = {}
    first_of_tie: dict[Hashable, str] = {}
    filled: dict[str, torch.Tensor] = {}
    for key, slot in state_of(model).items():
        stored = entries.get(key)
        if not (isinstance(stored, Tensor) and isinstance(slot, torch.Tensor)) or key.endswith(
            "_extra_state"
        ):
            continue
        if isinstance(stored, BorrowedTensor) and stored.value.is_meta and slot.is_meta:
            continue
        if not _has_layout(stored, slot):
            problems.setdefault("layout-mismatch", []).append(key)
            continue
        if not is_lazy(slot) and stored.shape == slot.shape:
            filled[key] = slot
        first = first_of_tie.setdefault(tie_of(slot), key)
        if not _holds_the_same(entries[first], stored, read):
            problems.setdefault("tie-conflict", []).extend([first, key])
        if f"torch.{stored.dtype.name}" != str(slot.dtype):
            outcome = _cast(stored, slot, read)
            if isinstance(outcome, Grade):
                message = f"cast {stored.dtype.name} to the model's {str(slot.dtype).removeprefix('torch.')}"
                casts.setdefault((outcome, message), []).append(key)
            else:
                problems.setdefault(outcome, []).append(key)
    for keys in _overlapping(filled):
        if _overwritten({key: filled[key] for key in keys}, {key: read(entries[key]) for key in keys}):
            problems.setdefault("tie-conflict", []).extend(keys)
    if problems:
        findings = [
            Finding(kind, tuple(keys), f"{_PROBLEMS[kind]}: {summarize_keys(keys)}")
            for kind, keys in problems.items()
        ]
        next_step = "Build the model with the ties and dtypes that the checkpoint was trained with."
        if "tie-conflict" in problems:
            next_step += f" Or use {spell('drop')} on the one of two tied keys that is not to count."
        raise IncompatibleError("; ".join(finding.message for finding in findings), next_step, findings)
    return [
        Change("load/cast", grade, message, path, tuple(keys)) for (grade, message), keys in casts.items()
    ]


def _has_layout(stored: Tensor, slot: torch.Tensor) -> bool:
    if not isinstance(stored, BorrowedTensor):
        form = stored.form if isinstance(stored, SparseTensor) else "strided"
        is_quantized = stored.layout == "quantized"
        return stored.layout != "meta" and (f"torch.{form}", is_quantized) == (
            str(slot.layout),
            slot.is_quantized,
        )
    value = stored.value
    return not value.is_meta and (value.layout, value.is_quantized) == (slot.layout, slot.is_quantized)


def _is_divisible(stored: Tensor) -> bool:
    """Comparing takes several times the memory of the values, so a large dense tensor comes in blocks."""
    if isinstance(stored, BorrowedTensor):
        value = stored.value
        is_dense = type(value) in (torch.Tensor, nn.Parameter) and value.layout is torch.strided
    else:
        is_dense = isinstance(stored, StoredTensor)
    is_numeric = has_arithmetic(stored.dtype) and not stored.dtype.is_quantized
    return is_dense and is_numeric and stored.numel > BLOCK_ELEMENTS


def _holds_the_same(one: Tensor, other: Tensor, read: Read) -> bool:
    if one.identity == other.identity:
        return True
    if one.shape == other.shape and _is_divisible(one) and _is_divisible(other):
        return all(starmap(equal_values, zip(blocks(one), blocks(other), strict=True)))
    return equal_values(read(one), read(other))


def _cast(stored: Tensor, slot: torch.Tensor, read: Read) -> Grade | str:
    """The grade of the cast, or the kind of its problem."""
    is_inexact = stored.dtype.is_floating or stored.dtype.is_complex
    if (slot.is_floating_point() or slot.is_complex()) and not is_inexact and isinstance(slot, nn.Parameter):
        return "dtype-mismatch"  # Most likely quantized weights without their scales.
    if widens(stored.dtype, slot.dtype):  # No need to read it.
        return Grade.EXACT
    pieces = blocks(stored) if _is_divisible(stored) else [read(stored)]
    grades = {grade_of_cast(piece, slot.dtype) for piece in pieces}
    return "dtype-overflow" if None in grades else Grade.LOSSY if Grade.LOSSY in grades else Grade.EXACT


def _overlapping(slots: Mapping[str, torch.Tensor]) -> Iterator[list[str]]:
    """Groups of keys that are different views of some of the same memory, as a transposed tie is."""
    by_storage: dict[Hashable, dict[Hashable, str]] = {}
    for key, slot in slots.items():
        if isinstance(tie := tie_of(slot), tuple) and not slot.is_quantized and all(slot.stride()):
            by_storage.setdefault((slot.untyped_storage().data_ptr(), slot.dtype), {}).setdefault(tie, key)
    for views in by_storage.values():
        spans = sorted(_span(slots[key]) for key in views.values())
        if any(later[0] < earlier[1] for earlier, later in pairwise(spans)):
            yield list(views.values())


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    start = int(tensor.storage_offset())
    return start, start + 1 + sum(
        (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _overwritten(slots: Mapping[str, torch.Tensor], values: Mapping[str, torch.Tensor]) -> bool:
    """Whether loading the views one after another leaves any of them with other values than its own."""
    memory = torch.empty(
        max(_span(slot)[1] for slot in slots.values()), dtype=next(iter(slots.values())).dtype
    )
    views = {key: memory.as_strided(s.shape, s.stride(), s.storage_offset()) for key, s in slots.items()}
    for key, view in views.items():
        view.copy_(values[key].detach())
    return not all(equal_values(view, values[key].to(view.dtype)) for key, view in views.items())

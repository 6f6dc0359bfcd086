"""Which output `gather` refuses or garbles.

It joins tensors, and rebuilds all else by calling its type: with the pairs of a dict, and with the items of
any other iterable.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn.parallel.scatter_gather import gather

from ckptcompat.core.reports import Finding
from ckptcompat.core.text import describe_exception, summarize_keys
from ckptcompat.verification.passes import MODEL_ERRORS

# They iterate, but not over what they hold, or in no order that replicas share, or only once.
_ONLY_SEEM_ITERABLE = str, bytes, range, np.ndarray, Mapping, Set, Iterator
_SAME_STRUCTURE = "Return the same structure whatever the size and the contents of the batch."
STACK_ROWS = "Stack the rows' items into tensors, padded to a fixed size; or use DistributedDataParallel."


def ungatherable(returned: list[Any], path: str = "output") -> Iterator[Finding]:
    """Find the parts of what the replicas returned that cannot be gathered, whatever their shapes."""
    first, kind = returned[0], type(returned[0]).__name__
    if all(isinstance(value, torch.Tensor) for value in returned):
        if any(value.device.type == "cpu" for value in returned):
            message = f"{path} is on the CPU, and only GPU tensors gather"
            yield _refusal([path], message, "Move it to the input's device, with .to(x.device).")
    elif any(type(value) is not type(first) for value in returned):
        kinds = " and ".join(dict.fromkeys(type(value).__name__ for value in returned))
        yield Finding(
            "output-keys-differ", (path,), f"replicas return {kinds} as {path}", fix=_SAME_STRUCTURE
        )
    elif (items := _items(returned)) is not None:
        if finding := _uneven(items, path, is_dict=isinstance(first, dict)):
            yield finding
        elif inner := [f for key in items[0] for f in ungatherable([i[key] for i in items], f"{path}.{key}")]:
            yield from (replace(f, fix=_unpacking(first)) for f in inner) if _is_cache(first) else inner
        elif _is_garbled(first, items[0]):
            message = f"{path} loses its items when gather calls {kind} with an iterator over them"
            yield _refusal([kind, path], message, _unpacking(first))
    elif isinstance(first, _ONLY_SEEM_ITERABLE) or not isinstance(first, Iterable | None):
        fix = _unpacking(first)
        if isinstance(first, int | float | np.ndarray | np.generic):
            fix = "Return it as a tensor on the input's device, with a value for each row."
        elif isinstance(first, str | bytes | torch.dtype | torch.device):
            fix = "Leave it out of the output."
        yield _refusal([kind, path], f"{path} is of type {kind}, which DataParallel cannot gather", fix)


def refused(returned: list[Any], gpu: int, dim: int, path: str = "output") -> Finding | None:
    """The innermost part for which torch's own `gather` raises."""
    if (items := _items(returned)) is not None:
        for key in (key for key in items[0] if all(key in item for item in items)):
            if finding := refused([item[key] for item in items], gpu, dim, f"{path}.{key}"):
                return finding
    try:
        with torch.no_grad():
            gather(returned, gpu, dim)
    except MODEL_ERRORS as error:
        what, kind = describe_exception(error), type(returned[0]).__name__
        if isinstance(returned[0], torch.Tensor):
            return unjoinable(path, [value.shape for value in returned], dim)
        return _refusal(
            [kind, path], f"when gather rebuilds {path}, {kind} raises {what}", _unpacking(returned[0])
        )
    return None


def unjoinable(path: str, shapes: Sequence[Sequence[int]], dim: int) -> Finding:
    """The finding for a tensor whose size in another dimension than `dim` depends on the replica."""
    listed = ", ".join(dict.fromkeys(str(list(shape)) for shape in shapes))
    message = f"the shape of {path} depends on the rows ({listed}), so it does not join along dimension {dim}"
    fix = (
        f"Give it the batch in dimension {dim}, and pad the others to a size that does not depend on the "
        "rows, as total_length does for pad_packed_sequence."
    )
    return _refusal([path], message, fix)


def _unpacking(container: Any) -> str:
    """The advice for an object that holds tensors. Hugging Face's have an option for it."""
    if _is_cache(container):
        return "Leave it out of the output, with use_cache=False."
    has_option = isinstance(container, dict) and _library(container) in ("transformers", "diffusers")
    return f"Return its tensors in a plain dict or tuple{', with return_dict=False' if has_option else ''}."


def _is_cache(value: Any) -> bool:
    return _library(value) == "transformers" and type(value).__name__.endswith("Cache")


def _library(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _items(values: list[Any]) -> list[dict[Any, Any]] | None:
    """The items of each value as `gather` sees them, or None if it is no container."""
    if isinstance(values[0], dict):
        return [dict(value.items()) for value in values]
    if isinstance(values[0], (torch.Tensor, *_ONLY_SEEM_ITERABLE)):
        return None
    try:
        return [dict(enumerate(value)) for value in values]
    except MODEL_ERRORS:
        return None


def _uneven(items: list[dict[Any, Any]], path: str, is_dict: bool) -> Finding | None:
    unshared = (str(key) for item in items for key in item if not all(key in other for other in items))
    if not (odd := tuple(dict.fromkeys(unshared))):
        return None
    if is_dict:
        message = f"only some replicas return {summarize_keys(odd)} in {path}"
        return Finding("output-keys-differ", odd, message, fix=_SAME_STRUCTURE)
    lengths = " and ".join(dict.fromkeys(str(len(item)) for item in items))
    message = f"{path} has {lengths} items in replicas, and gather pairs their items rather than chain them"
    return Finding("output-keys-differ", (path,), message, fix=STACK_ROWS)


def _is_garbled(container: Any, items: dict[Any, Any]) -> bool:
    """Whether its type accepts the items as `gather` hands them over, but makes something else of them."""
    rebuild = getattr(type(container), "_make", type(container))
    try:
        rebuilt = rebuild(iter(items.items() if isinstance(container, dict) else items.values()))
    except MODEL_ERRORS:
        return False  # `refused` has the error that the real items cause.
    found = _items([rebuilt])
    if found is None or found[0].keys() != items.keys():
        return True
    return any(_form(found[0][key]) != _form(item) for key, item in items.items())


def _form(value: Any) -> Any:
    return value.shape if isinstance(value, torch.Tensor) else type(value)


def _refusal(names: list[str], message: str, fix: str) -> Finding:
    return Finding("output-not-gatherable", tuple(names), message, fix=fix)

"""Casts floating-point tensors as they are written."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch

from ckptcompat.core.conversions import DTYPE
from ckptcompat.core.dtypes import CAST_TARGETS, DType
from ckptcompat.core.errors import IncompatibleError
from ckptcompat.core.options import spell
from ckptcompat.core.parts import find_parts
from ckptcompat.core.reports import Change, Finding
from ckptcompat.core.storage import ComputedStorage, Span, compacted, overlapping, span_in
from ckptcompat.core.text import dotted
from ckptcompat.core.tree import SparseTensor, Storage, StoredTensor, Tensor, TreeCopier, TreePath, walk
from ckptcompat.engine.fitting.scales import SMALL_FLOATS, scales_in
from ckptcompat.tensors.blocks import blocks, bytes_of, summed_entries, widened
from ckptcompat.tensors.bridge import Materializer, torch_dtype
from ckptcompat.tensors.casts import widens

_Castable = TypeVar("_Castable", StoredTensor, SparseTensor)


def cast_weights(root: Any, dtype: DType, within: TreePath) -> tuple[Any, list[Change]]:
    """Cast the weights below `within`. Training state and 8-bit or quantized layers stay as they are."""
    contents = find_parts(root)
    spared = {path for path, _ in (*contents.optimizers, *contents.schedulers)}
    spared.update((*path, key) for path, node in contents.state_dicts for key in _of_quantized_layers(node))
    chosen: dict[Hashable, tuple[str, Any]] = {}
    kept: dict[str, StoredTensor] = {}
    names: dict[DType, list[str]] = {}

    def is_chosen(value: Any, path: TreePath) -> bool:
        is_weight = isinstance(value, StoredTensor | SparseTensor) and path[: len(within)] == within
        return is_weight and path not in spared and value.dtype.name in CAST_TARGETS and value.dtype != dtype

    def note(value: Any, path: TreePath) -> None:
        if is_chosen(value, path):
            names.setdefault(value.dtype, []).append(dotted(path))
            chosen.setdefault(value.identity, (dotted(path), value))  # Tied tensors stay tied.
        else:
            kept.update(
                (dotted((*path, *below)), t) for below, t in walk(value) if isinstance(t, StoredTensor)
            )

    TreeCopier(note, is_leaf=spared.__contains__).copy(root)
    views = {name: tensor for name, tensor in chosen.values() if isinstance(tensor, StoredTensor)}
    done: dict[Hashable, Tensor] = dict(_cast_together(chosen.values(), dtype))
    done |= {key: _cast(tensor, dtype, name) for key, (name, tensor) in chosen.items() if key not in done}
    root = TreeCopier(
        lambda v, path: done[v.identity] if is_chosen(v, path) else v, spared.__contains__
    ).copy(root)
    changes = [
        DTYPE.change(f"cast {old.name} to {dtype.name}", *keys, is_exact=widens(old, torch_dtype(dtype)))
        for old, keys in names.items()
    ]
    if untied := list(_untied(views, kept)):
        changes.append(
            DTYPE.change("these no longer share memory with tensors that are not cast alike", *untied)
        )
    return root, changes


def _cast_together(
    tensors: Iterable[tuple[str, Tensor]], dtype: DType
) -> Iterator[tuple[Hashable, StoredTensor]]:
    """Views that overlap, as the same views of one cast storage. Each comes with its old identity."""
    by_storage: dict[Hashable, list[tuple[str, StoredTensor]]] = {}
    for name, tensor in tensors:
        if isinstance(tensor, StoredTensor):
            by_storage.setdefault((tensor.storage, tensor.dtype), []).append((name, tensor))
    for views in by_storage.values():
        for span, group in overlapping({view: span_in(view[1]) for view in views}):
            storage = _SharedCast(span, group, dtype)
            for _, view in group:
                yield view.identity, replace(view, dtype=dtype, storage=storage, offset=view.offset - span[0])


class _SharedCast(Storage):
    """The cast of a span that several named views share."""

    def __init__(self, span: Span, views: list[tuple[str, StoredTensor]], dtype: DType) -> None:
        self._start, self._views, self._dtype, self._views_fit = span[0], views, dtype, False
        self.nbytes, self.owner = (span[1] - span[0]) * dtype.itemsize, views[0][0]

    def chunks(self) -> Iterator[bytes]:
        return self.part(0, self.nbytes)

    def part(self, start: int, length: int) -> Iterator[bytes]:
        """A range of whole elements, which is all that its views ask for."""
        first, count = start // self._dtype.itemsize, length // self._dtype.itemsize
        run = replace(self._views[0][1], shape=(count,), offset=self._start + first, stride=(1,), pending=())
        for block in blocks(run):
            cast = block.to(torch_dtype(self._dtype))
            if not self._views_fit and len(_overflowing(block, cast)):
                for name, view in self._views:  # What lies between the views does not count.
                    _cast(view, self._dtype, name).storage.check()
                self._views_fit = True
            yield bytes_of(cast)


def _untied(cast: Mapping[str, StoredTensor], kept: Mapping[str, StoredTensor]) -> Iterator[str]:
    """The names of cast tensors that overlap one that is left as it is, or that has another dtype."""
    by_storage: dict[Storage, dict[tuple[str, DType | None], Span]] = {}
    for tensors in (cast, kept):
        for name, tensor in tensors.items():
            start, end = (place * tensor.dtype.itemsize for place in span_in(tensor))
            by_storage.setdefault(tensor.storage, {})[name, tensor.dtype if tensors is cast else None] = (
                start,
                end,
            )
    for spans in by_storage.values():
        for _, group in overlapping(spans):
            if len({fate for _, fate in group}) > 1:
                yield from (name for name, fate in group if fate)


def _of_quantized_layers(weights: dict[str, Any]) -> Iterator[str]:
    """Yield the keys of quantized layers' scales and biases, which kernels take only as they are."""
    dtypes = {key: value.dtype.name for key, value in weights.items() if isinstance(value, Tensor)}
    quantized = {key.rpartition(".")[0] for key in weights if key.endswith("zero_point")}
    scaled = {key.rpartition(".")[0] for key, name in dtypes.items() if name.startswith(SMALL_FLOATS)}
    yield from (scale for scales in scales_in(weights).values() for scale in scales)
    for key in weights:
        layer, _, leaf = key.rpartition(".")
        is_packed = leaf in ("_packed_params", "param") and key not in dtypes
        if is_packed or layer in quantized or (layer in scaled and "scale" in leaf):
            yield key


def _cast(tensor: _Castable, dtype: DType, name: str) -> _Castable:
    if isinstance(tensor, SparseTensor):
        values = _cast(tensor.values, dtype, name)
        if tensor.form == "sparse_coo" and not (
            tensor.is_coalesced or widens(tensor.dtype, torch_dtype(dtype))
        ):
            chunks = partial(_after_checking_sums, tensor, values, name)
            values = replace(values, storage=ComputedStorage(values.nbytes, chunks, name))
        return replace(tensor, dtype=dtype, values=values)
    storage = ComputedStorage(tensor.numel * dtype.itemsize, partial(_cast_chunks, tensor, dtype, name), name)
    return replace(compacted(tensor), dtype=dtype, storage=storage)


def _cast_chunks(tensor: StoredTensor, dtype: DType, name: str) -> Iterator[bytes]:
    return (bytes_of(_cast_block(block, dtype, name)) for block in blocks(tensor))


def _after_checking_sums(tensor: SparseTensor, cast: StoredTensor, name: str) -> Iterator[bytes]:
    _cast_block(summed_entries(Materializer().tensor(tensor)), cast.dtype, name)
    return cast.storage.chunks()


def _overflowing(block: torch.Tensor, cast: torch.Tensor) -> torch.Tensor:
    """The values that the cast made infinite."""
    if not cast.numel() or all(map(math.isfinite, torch.aminmax(cast))):  # Many times as fast as masks.
        return block[:0]
    return block[cast.isinf() & block.isfinite()]


def _cast_block(block: torch.Tensor, dtype: DType, name: str) -> torch.Tensor:
    cast = block.to(torch_dtype(dtype))
    if len(overflowing := _overflowing(block, cast)):
        largest, limit = float(widened(overflowing).abs().max()), torch.finfo(cast.dtype).max
        cause = f"{name} holds a value of magnitude {largest:g}, but {dtype.name} ends at {limit:g}"
        wider = f"Choose a wider {spell('dtype')}; bfloat16 has nearly the range of float32."
        next_step = f"Nothing was written. {wider}"
        raise IncompatibleError(cause, next_step, [Finding("dtype-overflow", (name,), cause)])
    return cast

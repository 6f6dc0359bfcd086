"""Casts floating-point tensors as they are written."""

from collections.abc import Hashable, Iterator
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
from ckptcompat.core.storage import ComputedStorage, compacted
from ckptcompat.core.text import dotted
from ckptcompat.core.tree import SparseTensor, StoredTensor, Tensor, TreeCopier, TreePath
from ckptcompat.tensors.blocks import blocks, bytes_of, summed_entries, widened
from ckptcompat.tensors.bridge import Materializer, torch_dtype
from ckptcompat.tensors.casts import widens

_Castable = TypeVar("_Castable", StoredTensor, SparseTensor)


def cast_weights(root: Any, dtype: DType, within: TreePath) -> tuple[Any, list[Change]]:
    """Cast the weights below `within`. Training state and 8-bit or quantized layers stay as they are."""
    contents = find_parts(root)
    spared = {path for path, _ in (*contents.optimizers, *contents.schedulers)}
    spared.update((*path, key) for path, node in contents.state_dicts for key in _of_quantized_layers(node))
    done: dict[Hashable, Tensor] = {}
    names: dict[DType, list[str]] = {}

    def convert(value: Any, path: TreePath) -> Any:
        is_weight = isinstance(value, StoredTensor | SparseTensor) and path[: len(within)] == within
        if not is_weight or path in spared or value.dtype.name not in CAST_TARGETS or value.dtype == dtype:
            return value
        names.setdefault(value.dtype, []).append(dotted(path))
        if value.identity not in done:  # Tied tensors stay tied.
            done[value.identity] = _cast(value, dtype, dotted(path))
        return done[value.identity]

    root = TreeCopier(convert, is_leaf=spared.__contains__).copy(root)
    return root, [
        DTYPE.change(f"cast {old.name} to {dtype.name}", *keys, is_exact=widens(old, torch_dtype(dtype)))
        for old, keys in names.items()
    ]


def _of_quantized_layers(weights: dict[str, Any]) -> Iterator[str]:
    """Yield the keys of quantized layers' scales and biases, which kernels take only as they are."""
    dtypes = {key: value.dtype.name for key, value in weights.items() if isinstance(value, Tensor)}
    quantized = {key.rpartition(".")[0] for key in weights if key.endswith("zero_point")}
    scaled = {key.rpartition(".")[0] for key, name in dtypes.items() if name.startswith(("float8", "float4"))}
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


def _cast_block(block: torch.Tensor, dtype: DType, name: str) -> torch.Tensor:
    cast = block.to(torch_dtype(dtype))
    if (overflows := cast.isinf() & block.isfinite()).any():
        largest, limit = float(widened(block[overflows]).abs().max()), torch.finfo(cast.dtype).max
        cause = f"{name} holds a value of magnitude {largest:g}, but {dtype.name} ends at {limit:g}"
        wider = f"Choose a wider {spell('dtype')}; bfloat16 has nearly the range of float32."
        next_step = f"Nothing was written. {wider}"
        raise IncompatibleError(cause, next_step, [Finding("dtype-overflow", (name,), cause)])
    return cast

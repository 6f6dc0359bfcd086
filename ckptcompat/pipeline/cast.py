"""Casts floating-point tensors as they are written."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ckptcompat.core import conversions
from ckptcompat.core.dtypes import CAST_TARGETS, DType
from ckptcompat.core.errors import IncompatibleError
from ckptcompat.core.options import spell
from ckptcompat.core.parts import find_parts
from ckptcompat.core.reports import Change, Finding, Grade
from ckptcompat.core.storage import ComputedStorage
from ckptcompat.core.text import dotted
from ckptcompat.core.tree import SparseTensor, StoredTensor, Tensor, TreeCopier, TreePath, contiguous_stride
from ckptcompat.tensors.blocks import blocks, bytes_of, widened
from ckptcompat.tensors.bridge import torch_dtype


def cast_weights(root: Any, dtype: DType, within: TreePath) -> tuple[Any, list[Change]]:
    """Training state keeps its precision, and 8-bit and quantized layers their meaning."""
    contents = find_parts(root)
    spared = {path for path, _ in (*contents.optimizers, *contents.schedulers)}
    spared.update((*path, key) for path, node in contents.state_dicts for key in _of_quantized_layers(node))
    done: dict[Hashable, Tensor] = {}
    names: dict[DType, list[str]] = {}

    def convert(value: Any, path: TreePath) -> Any:
        is_weight = (
            isinstance(value, StoredTensor | SparseTensor)
            and path[: len(within)] == within
            and path not in spared
        )
        if not is_weight or value.dtype.name not in CAST_TARGETS or value.dtype == dtype:
            return value
        names.setdefault(value.dtype, []).append(dotted(path))
        if value.identity not in done:  # Tied tensors stay tied.
            done[value.identity] = _cast(value, dtype, dotted(path))
        return done[value.identity]

    root = TreeCopier(convert, is_leaf=spared.__contains__).copy(root)
    changes = [
        conversions.DTYPE.change(f"cast {old.name} to {dtype.name}", *keys) for old, keys in names.items()
    ]
    is_wider = [old.itemsize < dtype.itemsize for old in names]
    return root, [
        replace(c, grade=Grade.EXACT) if wider else c for c, wider in zip(changes, is_wider, strict=True)
    ]


def _of_quantized_layers(weights: dict[str, Any]) -> Iterator[str]:
    """Their scales and biases, which kernels take only as they are."""
    dtypes = {key: value.dtype.name for key, value in weights.items() if isinstance(value, Tensor)}
    quantized = {key.rpartition(".")[0] for key in weights if key.endswith("zero_point")}
    scaled = {key.rpartition(".")[0] for key, name in dtypes.items() if name.startswith(("float8", "float4"))}
    for key in weights:
        layer, _, leaf = key.rpartition(".")
        is_packed = leaf in ("_packed_params", "param") and key not in dtypes
        if is_packed or layer in quantized or (layer in scaled and "scale" in leaf):
            yield key


def _cast(tensor: StoredTensor | SparseTensor, dtype: DType, name: str) -> Tensor:
    if isinstance(tensor, SparseTensor):
        return replace(tensor, dtype=dtype, values=_cast_dense(tensor.values, dtype, name))
    return _cast_dense(tensor, dtype, name)


def _cast_dense(tensor: StoredTensor, dtype: DType, name: str) -> StoredTensor:
    storage = ComputedStorage(tensor.numel * dtype.itemsize, partial(_cast_chunks, tensor, dtype, name), name)
    return replace(
        tensor, dtype=dtype, storage=storage, offset=0, stride=contiguous_stride(tensor.shape), pending=()
    )


def _cast_chunks(tensor: StoredTensor, dtype: DType, name: str) -> Iterator[bytes]:
    for block in blocks(tensor):
        cast = block.to(torch_dtype(dtype))
        if (overflows := cast.isinf() & block.isfinite()).any():
            largest, limit = float(widened(block[overflows]).abs().max()), torch.finfo(cast.dtype).max
            cause = f"{name} holds a value of magnitude {largest:g}, but {dtype.name} ends at {limit:g}"
            wider = f"Choose a wider {spell('dtype')}; bfloat16 has nearly the range of float32."
            next_step = f"Nothing was written. {wider}"
            raise IncompatibleError(cause, next_step, [Finding("dtype-overflow", (name,), cause)])
        yield bytes_of(cast)

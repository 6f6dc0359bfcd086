"""Tensors that are worked out only when they are written or loaded. Only then is torch imported."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeGuard

from ckptcompat.core.dtypes import DTYPES, STRUCT_CODES, DType
from ckptcompat.core.storage import ComputedStorage, alone, dense_chunks
from ckptcompat.core.tree import Shape, StoredTensor, Tensor, contiguous_stride

if TYPE_CHECKING:
    import torch


def is_plain(value: Any) -> TypeGuard[Tensor]:
    """Whether it is a tensor that arithmetic can be done on."""
    return isinstance(value, Tensor) and value.layout == "dense" and not value.dtype.is_quantized


def is_real(value: Any) -> TypeGuard[Tensor]:
    return is_plain(value) and value.dtype.is_floating and value.dtype.itemsize > 1


def values(tensor: Tensor) -> torch.Tensor:
    """Read a tensor. Never write to the result, since it may be the caller's own."""
    from ckptcompat.tensors.bridge import Materializer

    return Materializer().tensor(alone(tensor)).detach().cpu()


def computed(
    dtype: DType, shape: Shape, formula: Callable[..., torch.Tensor], *inputs: Tensor
) -> StoredTensor:
    """The tensor that `formula` will make of the inputs' values, once its bytes are needed."""

    def chunks() -> Iterator[bytes]:
        from ckptcompat.tensors.ambient import torch_defaults
        from ckptcompat.tensors.blocks import BLOCK_ELEMENTS, bytes_of
        from ckptcompat.tensors.casts import checked_cast

        with torch_defaults():
            flat = formula(*map(values, inputs)).reshape(math.prod(shape))
        for start in range(0, len(flat), BLOCK_ELEMENTS):
            yield bytes_of(checked_cast(flat[start : start + BLOCK_ELEMENTS], dtype, owner))

    owner = next((part.storage.owner for tensor in inputs for part in tensor.parts), "")
    storage = ComputedStorage(math.prod(shape) * dtype.itemsize, chunks, owner)
    return StoredTensor(dtype, shape, storage, 0, contiguous_stride(shape))


def reshaped(tensor: Tensor, shape: Shape) -> Tensor:
    if tensor.shape == shape:
        return tensor
    return tensor.reshaped(shape) or computed(tensor.dtype, shape, lambda whole: whole, tensor)


def filled(dtype: DType, shape: Shape, value: float) -> StoredTensor:
    if value == 0:
        return StoredTensor.from_bytes(dtype, shape, bytes(math.prod(shape) * dtype.itemsize))
    if dtype.name not in STRUCT_CODES or dtype.is_complex:
        number = filled(DTYPES["float64"], (), value)
        return computed(dtype, shape, lambda one: one.expand(shape), number)
    element = struct.pack(f"<{STRUCT_CODES[dtype.name]}", value)
    return StoredTensor.from_bytes(dtype, shape, element * math.prod(shape))


def numbers(tensor: Tensor) -> list[Any]:
    """A small tensor's elements, without torch where that is possible."""
    if isinstance(tensor, StoredTensor) and len(code := STRUCT_CODES.get(tensor.dtype.name, "")) == 1:
        return list(struct.unpack(f"<{tensor.numel}{code}", b"".join(dense_chunks(tensor))))
    return values(tensor).flatten().tolist()

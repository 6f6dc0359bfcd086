"""Computed storages, and a tensor's elements in row order, whatever view of its storage it is."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ckptcompat.core import limits
from ckptcompat.core.tree import Storage, StoredTensor, contiguous_stride

if TYPE_CHECKING:
    from numpy.typing import NDArray

CHUNK_BYTES = 1 << 20


class ComputedStorage(Storage):
    """Bytes that are worked out whenever they are read."""

    def __init__(self, nbytes: int, compute: Callable[[], Iterator[bytes]], owner: str = "") -> None:
        self.nbytes, self._compute, self.owner = nbytes, compute, owner

    def chunks(self) -> Iterator[bytes]:
        return self._compute()


def dense_chunks(tensor: StoredTensor) -> Iterator[bytes]:
    """Yield a tensor's bytes in row order. Unless it is contiguous, that takes NumPy and holds it whole."""
    itemsize = tensor.dtype.itemsize
    if not tensor.numel:
        return iter(())
    if tensor.is_contiguous and not tensor.pending:
        return tensor.storage.part(tensor.offset * itemsize, tensor.nbytes)
    return array_chunks(as_array(tensor))


def as_array(tensor: StoredTensor) -> NDArray[Any]:
    """The tensor as an array of opaque elements, since NumPy lacks many of torch's dtypes."""
    import numpy as np

    itemsize = tensor.dtype.itemsize
    limits.check_expansion(tensor.storage.nbytes, tensor.nbytes, f"a view of {tensor.storage.owner}")
    if not tensor.numel:
        return np.empty(tensor.shape, f"V{itemsize}")
    axes = [(n, step * itemsize if n > 1 else 0) for n, step in zip(tensor.shape, tensor.stride, strict=True)]
    span = itemsize + sum((length - 1) * step for length, step in axes)
    data = bytearray()
    for chunk in tensor.storage.part(tensor.offset * itemsize, span):
        data += chunk
    for operation in tensor.pending:
        # Both flip sign bits: negation those of every word, and conjugation those of the imaginary ones.
        step = tensor.dtype.word_size if operation == "neg" else itemsize
        np.frombuffer(data, np.uint8)[step - 1 :: step] ^= 0x80
    if len(axes) > 32:  # The most that NumPy before 2.0 allows.
        axes = [(length, step) for length, step in axes if length > 1]
    return np.ndarray([n for n, _ in axes], f"V{itemsize}", data, strides=[step for _, step in axes])


def array_chunks(array: NDArray[Any]) -> Iterator[bytes]:
    if array.nbytes <= CHUNK_BYTES:
        yield array.tobytes()
    elif (rows := CHUNK_BYTES * len(array) // array.nbytes) > 0:
        yield from (array[start : start + rows].tobytes() for start in range(0, len(array), rows))
    else:
        for row in array:
            yield from array_chunks(row)


def compacted(tensor: StoredTensor) -> StoredTensor:
    """The same values in a storage that holds nothing else."""
    storage = ComputedStorage(tensor.nbytes, lambda: dense_chunks(tensor), tensor.storage.owner)
    return replace(tensor, storage=storage, offset=0, stride=contiguous_stride(tensor.shape), pending=())


def rechunk(chunks: Iterable[bytes], size: int) -> Iterator[bytes]:
    """The same bytes in chunks of exactly `size`, but for the last."""
    rest = b""
    for chunk in chunks:
        data = rest + chunk
        whole = len(data) - len(data) % size
        yield from (data[start : start + size] for start in range(0, whole, size))
        rest = data[whole:]
    if rest:
        yield rest

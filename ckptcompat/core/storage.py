"""Computed storages, and a tensor's elements in row order, whatever view of its storage it is."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from ckptcompat.core import limits
from ckptcompat.core.tree import Storage, StoredTensor, Tensor, contiguous_stride

if TYPE_CHECKING:
    from numpy.typing import NDArray

CHUNK_BYTES = 1 << 20
# A view is thin if it reaches over more than so many times its own size.
_THIN = 8

# Where a view starts in its storage, and the place after its last element.
Span = tuple[int, int]
_Key = TypeVar("_Key")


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
    if len(axes) > 32:  # The most that NumPy before 2.0 allows.
        axes = [(length, step) for length, step in axes if length > 1]
    shape, strides = [n for n, _ in axes], [step for _, step in axes]
    array = np.ndarray(shape, f"V{itemsize}", _bytes_behind(tensor), strides=strides)
    if tensor.pending:
        array = array.copy()  # Other views may be given the same bytes.
    for operation in tensor.pending:
        # Both flip sign bits: negation those of every word, and conjugation those of the imaginary ones.
        step = tensor.dtype.word_size if operation == "neg" else itemsize
        array.reshape(-1).view(np.uint8)[step - 1 :: step] ^= 0x80
    return array


def _bytes_behind(tensor: StoredTensor) -> bytearray | memoryview:
    start, end = (tensor.dtype.itemsize * place for place in span_in(tensor))
    if end - start <= _THIN * tensor.nbytes:
        return _read(tensor.storage, start, end - start)
    from ckptcompat.core.held_spans import held

    return held(tensor.storage, start, end - start, partial(_read, tensor.storage))


def _read(storage: Storage, start: int, length: int) -> bytearray:
    data = bytearray()
    for chunk in storage.part(start, length):
        data += chunk
    return data


def array_chunks(array: NDArray[Any]) -> Iterator[bytes]:
    if array.nbytes <= CHUNK_BYTES:
        yield _in_row_order(array)
    elif (rows := CHUNK_BYTES * len(array) // array.nbytes) > 0:
        yield from (_in_row_order(array[start : start + rows]) for start in range(0, len(array), rows))
    else:
        for row in array:
            yield from array_chunks(row)


def _in_row_order(array: NDArray[Any]) -> bytes:
    # NumPy gathers integers several times as fast as opaque elements, and `copy` faster than `tobytes`.
    words = array.view(f"u{array.itemsize}") if array.itemsize <= 8 else array
    return (words if words.flags.c_contiguous else words.copy()).tobytes()


def compacted(tensor: StoredTensor) -> StoredTensor:
    """The same values in a storage that holds nothing else."""
    storage = ComputedStorage(tensor.nbytes, lambda: dense_chunks(tensor), tensor.storage.owner)
    return replace(tensor, storage=storage, offset=0, stride=contiguous_stride(tensor.shape), pending=())


def alone(tensor: Tensor) -> Tensor:
    """The tensor in a form that is read without the rest of its storage."""
    if isinstance(tensor, StoredTensor) and tensor.nbytes < tensor.storage.nbytes:
        return compacted(tensor)
    return tensor


def span_of(offset: int, shape: Sequence[int], stride: Sequence[int]) -> Span:
    reach = sum((length - 1) * step for length, step in zip(shape, stride, strict=True))
    return offset, offset + reach + 1 if all(shape) else offset


def span_in(tensor: StoredTensor) -> Span:
    return span_of(tensor.offset, tensor.shape, tensor.stride)


def overlapping(spans: Mapping[_Key, Span]) -> list[tuple[Span, list[_Key]]]:
    """The groups of two or more spans that overlap, each with the span of the whole group."""
    groups: list[tuple[Span, list[_Key]]] = []
    for key, (start, end) in sorted(spans.items(), key=lambda item: item[1]):
        if start == end:
            continue
        if groups and start < groups[-1][0][1]:
            (first, last), keys = groups[-1]
            keys.append(key)
            groups[-1] = (first, max(last, end)), keys
        else:
            groups.append(((start, end), [key]))
    return [group for group in groups if len(group[1]) > 1]


def rechunk(chunks: Iterable[bytes], size: int) -> Iterator[bytes]:
    """The same bytes in chunks of exactly `size`, but for the last."""
    waiting: list[bytes] = []  # Joined only once there is enough, since a chunk may be one short row.
    length = 0
    for chunk in chunks:
        waiting.append(chunk)
        if (length := length + len(chunk)) >= size:
            data, whole = b"".join(waiting), length - length % size
            yield from (data[start : start + size] for start in range(0, whole, size))
            waiting, length = [data[whole:]] if length > whole else [], length - whole
    if length:
        yield b"".join(waiting)

"""A box of a tensor, such as one rank's rows or columns, which is read without the rest."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial

from ckptcompat.core.runs import JoinedStorage, RunIndex
from ckptcompat.core.storage import CHUNK_BYTES, array_chunks, dense_chunks, span_in, span_of
from ckptcompat.core.tiles import Tile, TiledStorage, tiled
from ckptcompat.core.tree import Shape, Storage, StoredTensor, contiguous_stride, within

# The indices along each axis.
Box = tuple[range, ...]
_Read = Callable[[int, int], Iterator[bytes]]
# The disk would read a narrower gap anyway.
_PAGE = 4096


def cut(tensor: StoredTensor, box: Box) -> StoredTensor:
    """The box, as a tensor in a storage that holds nothing else."""
    shape = tuple(map(len, box))
    if not all(shape):
        return StoredTensor.from_bytes(tensor.dtype, shape, b"")
    if (tiles := _tiles_in(tensor, box)) is not None:
        return tiled(tensor.dtype, shape, (_cut_tile(tile, box) for tile in tiles), tensor.storage.owner)
    # A transposed tensor is read in the order of its storage.
    order = sorted(range(len(shape)), key=lambda axis: -tensor.stride[axis])
    view = StoredTensor(
        tensor.dtype,
        tuple(shape[axis] for axis in order),
        tensor.storage,
        tensor.offset + sum(span.start * step for span, step in zip(box, tensor.stride, strict=True)),
        tuple(tensor.stride[axis] for axis in order),
    )
    steps = contiguous_stride(view.shape)
    stride = tuple(steps[order.index(axis)] for axis in range(len(shape)))
    return StoredTensor(tensor.dtype, shape, _Gathered(view), 0, stride, tensor.pending)


def storages_in(tensor: StoredTensor, box: Box) -> dict[Shape | None, Storage]:
    """What `cut` reads from: each tile's storage by its offsets, or under None the tensor's own."""
    if (tiles := _tiles_in(tensor, box)) is None:
        return {None: tensor.storage}
    return {tile.offsets: tile.open().storage for tile in tiles}


def _tiles_in(tensor: StoredTensor, box: Box) -> list[Tile] | None:
    """The tiles that reach into the box. None unless the tensor is just what its tiles make."""
    storage = tensor.storage
    if not (isinstance(storage, TiledStorage) and tensor.is_contiguous) or tensor.pending:
        return None
    if (storage.dtype, storage.shape) != (tensor.dtype, tensor.shape):
        return None
    return [tile for tile in storage.tiles if all(_common(tile, box))]


def _common(tile: Tile, box: Box) -> Box:
    pairs = zip(tile.spans, box, strict=True)
    return tuple(range(max(one.start, other.start), min(one.stop, other.stop)) for one, other in pairs)


def _cut_tile(tile: Tile, box: Box) -> Tile:
    common = _common(tile, box)
    inner = tuple(range(x.start - at, x.stop - at) for x, at in zip(common, tile.offsets, strict=True))
    offsets = tuple(span.start - whole.start for span, whole in zip(common, box, strict=True))
    return Tile(offsets, tuple(map(len, common)), cache(lambda: cut(tile.open(), inner)))


class _Gathered(Storage):
    """The elements of a view whose strides fall, without the gaps between them."""

    def __init__(self, view: StoredTensor) -> None:
        self.view, self.nbytes, self.owner = view, view.nbytes, view.storage.owner

    def chunks(self) -> Iterator[bytes]:
        return _gathered(self.view)

    def part(self, start: int, length: int) -> Iterator[bytes]:
        view = self.view
        if view.is_contiguous:
            yield from view.storage.part(view.offset * view.dtype.itemsize + start, length)
        elif length:
            row = self.nbytes // view.shape[0]
            first, end = start // row, -(-(start + length) // row)
            rows = replace(
                view, shape=(end - first, *view.shape[1:]), offset=view.offset + first * view.stride[0]
            )
            yield from within(_gathered(rows), start - first * row, length)

    def sources(self) -> Iterable[Storage]:
        return self.view.storage.sources()

    def check(self) -> None:
        self.view.storage.check()


def _gathered(view: StoredTensor) -> Iterator[bytes]:
    storage, itemsize = view.storage, view.dtype.itemsize
    first, end = span_in(view)
    if view.is_contiguous or end - first < view.numel or not all(map(_seeks, storage.sources())):
        return dense_chunks(view)
    read: _Read = storage.part
    if isinstance(storage, JoinedStorage):  # Its own `part` would list the runs again for each row.
        read = partial(_from_runs, RunIndex(storage.runs()))
    stride = tuple(step * itemsize for step in view.stride)
    return _gather(read, first * itemsize, (*view.shape, itemsize), (*stride, 1))


def _seeks(storage: Storage) -> bool:
    """Whether it reads a range without going through all its bytes."""
    return type(storage).part is not Storage.part


def _from_runs(index: RunIndex, start: int, length: int) -> Iterator[bytes]:
    for run in index.within(start, length):
        yield from run.storage.part(run.start, run.length)


def _gather(read: _Read, start: int, shape: Shape, stride: Shape) -> Iterator[bytes]:
    """The last axis is the bytes of one element."""
    import numpy as np

    if all(n == 1 or a == b for n, a, b in zip(shape, stride, contiguous_stride(shape), strict=True)):
        yield from read(start, math.prod(shape))
        return
    reach = span_of(0, shape[1:], stride[1:])[1]
    if shape[0] == 1 or reach > CHUNK_BYTES or stride[0] - reach >= _PAGE:
        for index in range(shape[0]):
            yield from _gather(read, start + index * stride[0], shape[1:], stride[1:])
        return
    step = max(CHUNK_BYTES // max(stride[0], reach), 1)
    for top in range(0, shape[0], step):
        band = min(step, shape[0] - top), *shape[1:]
        data = b"".join(read(start + top * stride[0], span_of(0, band, stride)[1]))
        yield from array_chunks(np.ndarray(band[:-1], f"V{shape[-1]}", data, strides=stride[:-1]))

"""A tensor that is put together from boxes of it, as ranks hold them."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import combinations, pairwise
from typing import NamedTuple

from ckptcompat.core import limits
from ckptcompat.core.dtypes import DType
from ckptcompat.core.storage import CHUNK_BYTES, array_chunks, as_array, dense_chunks
from ckptcompat.core.tree import Shape, Storage, StoredTensor, contiguous_stride, within


class Tile(NamedTuple):
    offsets: Shape
    sizes: Shape
    # Gives its values, in the shape `sizes`. Called for each read, so it should cache any parsing.
    open: Callable[[], StoredTensor]

    @property
    def spans(self) -> list[range]:
        return [range(start, start + size) for start, size in zip(self.offsets, self.sizes, strict=True)]


def tiled(dtype: DType, shape: Shape, tiles: Iterable[Tile], owner: str) -> StoredTensor:
    """The whole tensor. Ask `covers` first."""
    return StoredTensor(dtype, shape, TiledStorage(dtype, shape, tiles, owner), 0, contiguous_stride(shape))


def covers(shape: Shape, tiles: list[Tile]) -> bool:
    """Whether the tiles, of which none is empty, hold each element exactly once."""
    if any(not len(tile.offsets) == len(tile.sizes) == len(shape) for tile in tiles):
        return False
    spans = [tile.spans for tile in tiles]
    is_inside = all(span.stop <= length for axes in spans for span, length in zip(axes, shape, strict=True))
    is_whole = sum(math.prod(tile.sizes) for tile in tiles) == math.prod(shape)
    return (
        is_inside and is_whole and len({tile.offsets for tile in tiles}) == len(tiles) and not _overlap(spans)
    )


class TiledStorage(Storage):
    """Any range of it is read from the tiles that hold its rows, a few rows at a time."""

    def __init__(self, dtype: DType, shape: Shape, tiles: Iterable[Tile], owner: str) -> None:
        self.dtype, self.shape, self.owner = dtype, shape, owner
        self.tiles = sorted(tiles, key=lambda tile: tile.offsets)
        self.nbytes = math.prod(shape) * dtype.itemsize

    def chunks(self) -> Iterator[bytes]:
        return self.part(0, self.nbytes)

    def part(self, start: int, length: int) -> Iterator[bytes]:
        if not length:
            return
        if not self.shape:
            yield b"".join(dense_chunks(self.tiles[0].open()))[start : start + length]
            return
        row = self.nbytes // self.shape[0]
        first, end = start // row, -(-(start + length) // row)
        yield from within(self._rows(first, end), start - first * row, length)

    def sources(self) -> Iterable[Storage]:
        return dict.fromkeys(source for tile in self.tiles for source in tile.open().storage.sources())

    def check(self) -> None:
        for source in self.sources():
            source.check()

    def _rows(self, first: int, end: int) -> Iterator[bytes]:
        if all(tile.sizes[1:] == self.shape[1:] for tile in self.tiles):
            for tile in self.tiles:
                if rows := _shared(tile, first, end):
                    yield from dense_chunks(_rows_of(tile, rows))
            return
        import numpy as np

        # Each tile gives a read that is worth its cost, however many lie side by side.
        step = max(8 * CHUNK_BYTES * self.shape[0] // self.nbytes, 1)
        for top in range(first, end, step):
            band = np.empty((min(step, end - top), *self.shape[1:]), f"V{self.dtype.itemsize}")
            for tile in self.tiles:
                if rows := _shared(tile, top, top + len(band)):
                    spans = range(rows.start - top, rows.stop - top), *tile.spans[1:]
                    region = band[tuple(slice(span.start, span.stop) for span in spans)]
                    region[...] = as_array(_rows_of(tile, rows)).reshape(region.shape)
            yield from array_chunks(band)


def _shared(tile: Tile, first: int, end: int) -> range:
    return range(max(first, tile.offsets[0]), min(end, tile.offsets[0] + tile.sizes[0]))


def _rows_of(tile: Tile, rows: range) -> StoredTensor:
    tensor = tile.open()
    offset = tensor.offset + (rows.start - tile.offsets[0]) * tensor.stride[0]
    return replace(tensor, shape=(len(rows), *tensor.shape[1:]), offset=offset)


def _overlap(spans: list[list[range]]) -> bool:
    """Whether two tiles overlap. No two start at one place, so those of a grid cannot."""
    cuts = (sorted({(span.start, span.stop) for span in axis}) for axis in zip(*spans, strict=True))
    if all(one[1] <= other[0] for axis in cuts for one, other in pairwise(axis)):
        return False
    if len(spans) > limits.IRREGULAR_CHUNKS:
        raise limits.exceeded("irregular chunks in one tensor", limits.IRREGULAR_CHUNKS)
    return any(
        all(a.start < b.stop and b.start < a.stop for a, b in zip(*pair, strict=True))
        for pair in combinations(spans, 2)
    )

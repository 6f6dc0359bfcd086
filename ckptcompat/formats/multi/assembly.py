"""Puts a tensor of a distributed checkpoint together from the chunks that its ranks saved."""

import math
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from typing import NamedTuple

from ckptcompat.core import limits
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.dtypes import DType
from ckptcompat.core.errors import damaged, errors_name_file
from ckptcompat.core.tiles import Tile, covers, tiled
from ckptcompat.core.tree import Shape, Storage, StoredTensor, contiguous_stride
from ckptcompat.files.byte_source import ByteSource
from ckptcompat.formats.single import safetensors, shard_marks

# Enough for the chunks that lie side by side in one tensor, which are read in turn. Each holds about 10 kB.
_MOST_PARSED = 1024


class FileRange(NamedTuple):
    file: str
    whole: ByteSource
    start: int
    length: int

    @property
    def source(self) -> ByteSource:
        return self.whole.window(self.start, self.length)

    @property
    def rest(self) -> ByteSource:
        """From the same start to the end of the file."""
        return self.whole.window(self.start, self.whole.size - self.start)


class Chunk(NamedTuple):
    offsets: Shape
    sizes: Shape
    stored: FileRange


class Assembler:
    """Makes lazy tensors of chunks, and parses each rank's safetensors file only once."""

    def __init__(self, read_part: Callable[[ByteSource], Checkpoint]) -> None:
        self._read_part = read_part
        self._read_safetensors = cache(_read_safetensors)
        self.parsed = lru_cache(_MOST_PARSED)(self._parse)

    def tensor(self, key: str, dtype: DType, shape: Shape, chunks: list[Chunk]) -> StoredTensor:
        tiles = [Tile(c.offsets, c.sizes, ChunkStorage(self, key, dtype, c).tensor) for c in chunks]
        if not covers(shape, tiles):
            raise damaged(f"the chunks of {key} do not cover it exactly once")
        nbytes = math.prod(shape) * dtype.itemsize
        limits.check_expansion(sum(chunk.stored.length for chunk in chunks), nbytes, key)
        return tiled(dtype, shape, tiles, key)

    def _parse(self, storage: "ChunkStorage") -> StoredTensor:
        """Read a chunk: a small file of `torch.save`, or a tensor in the one safetensors file of its rank."""
        key, chunk = storage.owner, storage.chunk
        if safetensors.recognises(chunk.stored.rest.head()):
            tensor = self._read_safetensors(chunk.stored.rest).get((key, chunk.offsets))
        else:
            tensor = self._read_part(chunk.stored.source).root
        expected = storage.dtype, chunk.sizes
        if not (isinstance(tensor, StoredTensor) and (tensor.dtype, tensor.shape) == expected):
            raise damaged(f"a chunk of {key} is not what .metadata describes")
        tensor.storage.owner = key
        return tensor


class ChunkStorage(Storage):
    """A chunk's elements in row order.

    Ranks times tensors can be millions, so it is parsed only when read, and then only its verdict is kept.
    """

    def __init__(self, assembler: Assembler, key: str, dtype: DType, chunk: Chunk) -> None:
        self._assembler, self.owner, self.dtype, self.chunk = assembler, key, dtype, chunk
        self.nbytes, self._is_checked = math.prod(chunk.sizes) * dtype.itemsize, False

    def tensor(self) -> StoredTensor:
        return StoredTensor(self.dtype, self.chunk.sizes, self, 0, contiguous_stride(self.chunk.sizes))

    def chunks(self) -> Iterator[bytes]:
        return self.part(0, self.nbytes)

    def part(self, start: int, length: int) -> Iterator[bytes]:
        if not length:
            return
        with errors_name_file(self.chunk.stored.file):
            saved = self._assembler.parsed(self)
            if self._is_checked:
                saved.storage.trust()
            if saved.is_contiguous and not saved.pending:
                yield from saved.storage.part(saved.offset * self.dtype.itemsize + start, length)
            else:  # As a tile, it is put in order only in the rows that are asked for.
                alone = Tile((0,) * len(saved.shape), saved.shape, lambda: saved)
                yield from tiled(self.dtype, saved.shape, [alone], self.owner).storage.part(start, length)
        self._is_checked = True

    def check(self) -> None:
        if not self._is_checked:
            with errors_name_file(self.chunk.stored.file):
                self._assembler.parsed(self).storage.check()
            self._is_checked = True

    def trust(self) -> None:
        self._is_checked = True


def _read_safetensors(source: ByteSource) -> dict[tuple[str, Shape], StoredTensor]:
    stored = safetensors.read_stored(source)
    return {(key, offsets): stored.root[key] for key, offsets in shard_marks.offsets_of(stored).items()}

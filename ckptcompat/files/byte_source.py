"""A range of bytes that can be read in any order, and the storages that live in one."""

from __future__ import annotations

import array
import io
import os
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import IO, Any

from ckptcompat.core.errors import damaged, truncated
from ckptcompat.core.storage import CHUNK_BYTES, rechunk
from ckptcompat.core.tree import Storage

# Enough to recognise a format by.
HEAD_BYTES = 2048


@dataclass(frozen=True, slots=True)
class ByteSource:
    """`size` bytes from `start` on, of what `fetch(offset, length)` reads."""

    fetch: Callable[[int, int], bytes]
    size: int
    start: int = 0
    # For a file on disk: gives its descriptor, which is good until another file is read.
    descriptor: Callable[[], int] | None = None

    @classmethod
    def of_bytes(cls, data: bytes) -> ByteSource:
        return cls(lambda offset, length: data[offset : offset + length], len(data))

    def head(self) -> bytes:
        return self.read_at(0, min(self.size, HEAD_BYTES))

    def window(self, offset: int, length: int) -> ByteSource:
        """The range at `offset`, as a source of its own."""
        if offset < 0 or length < 0:
            raise damaged("it refers to bytes before its start")
        if offset + length > self.size:
            raise truncated(f"it lacks at least the last {offset + length - self.size:,} bytes of its data")
        return ByteSource(self.fetch, length, self.start + offset, self.descriptor)

    def read_at(self, offset: int, length: int) -> bytes:
        is_inside = 0 <= offset <= offset + length <= self.size
        data = self.fetch(self.start + offset if is_inside else self.window(offset, length).start, length)
        if len(data) != length:
            raise truncated("it shrank while it was being read")
        return data

    def chunks(self) -> Iterator[bytes]:
        for offset in range(0, self.size, CHUNK_BYTES):
            yield self.read_at(offset, min(CHUNK_BYTES, self.size - offset))

    def read_into(self, buffer: memoryview) -> Generator[memoryview, None, None]:
        """Fill a buffer of this size, and yield each piece of it in order, as soon as it is there."""
        offsets = range(0, self.size, CHUNK_BYTES)
        if self.descriptor and self.size >= CHUNK_BYTES and hasattr(os, "preadv"):
            from ckptcompat.files.direct import read_pieces

            yield from read_pieces(self.descriptor(), self.start, buffer)
            return
        for offset, chunk in zip(offsets, self.chunks(), strict=True):
            (piece := buffer[offset : offset + len(chunk)])[:] = chunk
            yield piece

    def stream(self) -> IO[bytes]:
        return io.BufferedReader(_Stream(self))


class _Stream(io.RawIOBase):
    def __init__(self, source: ByteSource) -> None:
        self.source, self.position = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self.position, self.source.size)[whence]
        if not 0 <= position < 1 << 63:
            raise OSError("seek out of range")
        self.position = position
        return position

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self.source.size - self.position)
        if length <= 0:
            return 0
        buffer[:length] = self.source.read_at(self.position, length)
        self.position += length
        return length


class FileStorage(Storage):
    def __init__(self, source: ByteSource) -> None:
        self.source, self.nbytes = source, source.size

    def chunks(self) -> Iterator[bytes]:
        return self.source.chunks()

    def read_into(self, buffer: memoryview) -> None:
        for _ in self.source.read_into(buffer):
            pass

    def check(self) -> None:
        """Nothing to do: it has no checksum, and its length is checked already."""

    def part(self, start: int, length: int) -> Iterator[bytes]:
        return self.source.window(start, length).chunks()


class SwappedStorage(Storage):
    """The little-endian form of a big-endian storage."""

    def __init__(self, stored: Storage, word_size: int) -> None:
        self.stored, self.word_size, self.nbytes = stored, word_size, stored.nbytes

    def chunks(self) -> Iterator[bytes]:
        self.stored.owner = self.owner
        return (swap_bytes(chunk, self.word_size) for chunk in rechunk(self.stored.chunks(), CHUNK_BYTES))

    def part(self, start: int, length: int) -> Iterator[bytes]:
        if start % self.word_size or length % self.word_size:
            return super().part(start, length)
        self.stored.owner = self.owner
        chunks = rechunk(self.stored.part(start, length), CHUNK_BYTES)
        return (swap_bytes(chunk, self.word_size) for chunk in chunks)


def swap_bytes(data: bytes, word_size: int) -> bytes:
    words = array.array({1: "B", 2: "H", 4: "I", 8: "Q"}[word_size], data)
    words.byteswap()
    return words.tobytes()

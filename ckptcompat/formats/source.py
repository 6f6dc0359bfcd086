"""Seekable access to the input, and the storages that live in it."""

import array
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from ckptcompat.errors import UnreadableError, UsageError, damaged, truncated
from ckptcompat.tree import Storage

CHUNK_BYTES = 1 << 20

FileSource = str | os.PathLike[str] | IO[bytes]


class ByteSource:
    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        file.seek(0, os.SEEK_END)
        self.size = file.tell()

    def read_at(self, offset: int, length: int) -> bytes:
        if offset < 0 or offset + length > self.size:
            raise truncated(f"data runs to byte {offset + length:,}, but there are only {self.size:,}")
        with reading():
            self.file.seek(offset)
            data = self.file.read(length)
        if len(data) != length:
            raise truncated("it shrank while it was being read")
        return data

    def chunks(self, offset: int, length: int) -> Iterator[bytes]:
        for start in range(0, length, CHUNK_BYTES):
            yield self.read_at(offset + start, min(CHUNK_BYTES, length - start))


class FileStorage(Storage):
    def __init__(self, source: ByteSource, offset: int, nbytes: int) -> None:
        self.source, self.offset, self.nbytes = source, offset, nbytes

    def chunks(self) -> Iterator[bytes]:
        return self.source.chunks(self.offset, self.nbytes)


class SwappedStorage(Storage):
    """The little-endian form of a big-endian storage."""

    def __init__(self, stored: Storage, word_size: int) -> None:
        self.stored, self.word_size, self.nbytes = stored, word_size, stored.nbytes

    def chunks(self) -> Iterator[bytes]:
        self.stored.owner = self.owner
        return (swap_bytes(chunk, self.word_size) for chunk in self.stored.chunks())


def swap_bytes(data: bytes, word_size: int) -> bytes:
    words = array.array({1: "B", 2: "H", 4: "I", 8: "Q"}[word_size], data)
    words.byteswap()
    return words.tobytes()


def with_crc_check(chunks: Iterator[bytes], expected: int, what: str) -> Iterator[bytes]:
    crc = 0
    for chunk in chunks:
        crc = zlib.crc32(chunk, crc)
        yield chunk
    if crc != expected:
        raise damaged(f"{what} fails its CRC check")


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"cannot read it: {error.strerror or error}"
        raise UnreadableError(cause, "Check the path, its permissions and the disk.") from error


@contextmanager
def open_source(source: FileSource) -> Iterator[ByteSource]:
    with ExitStack() as stack:
        with reading():
            file = (
                stack.enter_context(_open_path(source)) if isinstance(source, str | os.PathLike) else source
            )
            _require_binary(file)
            start = file.tell() if file.seekable() else None
            if start is not None:
                stack.callback(file.seek, start)
            if start != 0:
                # Both containers are read out of order and count offsets from their own start.
                copy = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(file, copy)
                file = copy
            opened = ByteSource(file)
        yield opened


def _open_path(source: str | os.PathLike[str]) -> IO[bytes]:
    path = Path(source)
    if path.is_dir():
        raise UnreadableError("this is a folder", "Name a checkpoint file inside it.")
    try:
        return path.open("rb")
    except FileNotFoundError:
        raise UnreadableError("no such file", "Check the path.") from None


def _require_binary(file: IO[bytes]) -> None:
    try:
        is_binary = isinstance(file.read(0), bytes) and callable(file.seekable)
    except (AttributeError, TypeError, ValueError):
        is_binary = False
    if not is_binary:
        raise UsageError(
            f"cannot read a checkpoint from this {type(file).__name__}",
            "Pass a path, a file that is open in binary mode, or a mapping.",
        )

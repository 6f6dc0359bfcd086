"""Compressed records, unpacked into one temporary file so that any part of them can be read directly."""

import tempfile
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import IO

from ckptcompat.files.byte_source import ByteSource


class Spill:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._end = 0
        weakref.finalize(self, _close, self._file)

    def add(self, chunks: Iterable[bytes]) -> ByteSource:
        start = self._file.seek(self._end)
        self._file.writelines(chunks)
        self._file.flush()
        self._end = self._file.tell()
        return ByteSource(self._fetch, self._end - start, start)

    def _fetch(self, offset: int, length: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(length)


def _close(file: IO[bytes]) -> None:
    with suppress(OSError):  # After a full disk, it tries to write the rest.
        file.close()

"""A new file that is synced while it is written, and read back afterwards."""

import io
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from ckptcompat.errors import WriteError
from ckptcompat.formats.checksum import crc32
from ckptcompat.formats.source import CHUNK_BYTES

# The disk starts on the data after this much, instead of waiting for the end.
_SYNC_EVERY = 16 << 20


@contextmanager
def checked_file(path: Path, advance: Callable[[int], None]) -> Iterator[IO[bytes]]:
    with io.BufferedWriter(raw := _File(path), 1 << 16) as file:
        yield file
        file.flush()
        raw.sync()
    crc = 0
    with path.open("rb", buffering=0) as written:
        for chunk in iter(partial(written.read, CHUNK_BYTES), b""):
            crc = crc32(chunk, crc)
            advance(len(chunk))
    if crc != raw.crc:
        raise unsound("its bytes differ")


class _File(io.FileIO):
    def __init__(self, path: Path) -> None:
        self.crc = self._unsynced = 0
        self._syncing: threading.Thread | None = None
        self._failure: OSError | None = None
        super().__init__(path, "x")

    def write(self, data: Any) -> int:
        length = super().write(data)
        self.crc = crc32(memoryview(data)[:length], self.crc)
        self._unsynced += length
        if self._unsynced >= _SYNC_EVERY and not (self._syncing and self._syncing.is_alive()):
            self._syncing, self._unsynced = threading.Thread(target=self._sync_now), 0
            self._syncing.start()
        return length

    def sync(self) -> None:
        self._wait()
        self._sync_now()
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._wait()
        super().close()

    def _wait(self) -> None:
        if self._syncing and self._syncing.is_alive():
            self._syncing.join()

    def _sync_now(self) -> None:
        try:
            os.fsync(self.fileno())
        except OSError as error:  # The system reports a failed write only once.
            self._failure = error


def unsound(detail: str) -> WriteError:
    return WriteError(
        f"the output does not read back: {detail}", "Nothing was kept. Check the disk and try again."
    )

"""A new file that is synced and read back while it is written."""

import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ckptcompat.core.errors import WriteError
from ckptcompat.core.storage import CHUNK_BYTES
from ckptcompat.files.checksum import crc32

# The disk starts on the data after a short stretch, instead of waiting for the end. Later stretches are
# longer, since each sync costs processor time.
_FIRST_STRETCH, _LONGEST_STRETCH = 4 << 20, 32 << 20


@contextmanager
def checked_file(path: Path) -> Iterator[IO[bytes]]:
    """Create a file. When the block ends it is on the disk, and has read back as it was written."""
    # glibc keeps freed memory up to twice the largest block that it has freed. Left at one chunk, it
    # would give the chunks back after every tensor and fault them in again.
    bytes(4 * CHUNK_BYTES)
    with io.BufferedWriter(raw := _File(path), 1 << 16) as file:
        yield file
        file.flush()
        raw.finish()


class _File(io.FileIO):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._written = self._written_crc = 0
        self._read_back = self._read_back_crc = 0
        self._syncing_to = self._synced_to = 0
        self._settling: threading.Thread | None = None
        self._failure: OSError | None = None
        super().__init__(path, "x")

    def write(self, data: Any) -> int:
        length = super().write(data)
        self._written_crc = crc32(memoryview(data)[:length], self._written_crc)
        self._written += length
        stretch = min(max(_FIRST_STRETCH, self._syncing_to // 4), _LONGEST_STRETCH)
        if self._written - self._syncing_to >= stretch and self._synced_to == self._syncing_to:
            self._syncing_to = self._written
            self._settling = threading.Thread(target=self._settle, args=[self._written, self._settling])
            self._settling.start()
        return length

    def finish(self) -> None:
        self._settle(self._written, self._settling)
        if self._failure:
            raise self._failure
        if (self._read_back, self._read_back_crc) != (self._written, self._written_crc):
            raise readback_error("its bytes differ")

    def close(self) -> None:
        _wait_for(self._settling)
        super().close()

    def _settle(self, end: int, previous: threading.Thread | None) -> None:
        """Sync and read back up to `end`. One stretch syncs while the one before it is still being read."""
        try:
            try:
                os.fsync(self.fileno())
            finally:
                _wait_for(previous)
                self._synced_to = end
            with self._path.open("rb", buffering=0) as file:
                file.seek(self._read_back)
                while chunk := file.read(min(CHUNK_BYTES, end - self._read_back)):
                    self._read_back_crc = crc32(chunk, self._read_back_crc)
                    self._read_back += len(chunk)
        except OSError as error:  # The system reports a failed write only once.
            self._failure = error


def _wait_for(thread: threading.Thread | None) -> None:
    if thread and thread.is_alive():
        thread.join()


def readback_error(detail: str) -> WriteError:
    next_step = "Nothing was kept. Check the disk and try again."
    return WriteError(f"the output does not read back: {detail}", next_step)

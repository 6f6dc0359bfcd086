"""A new file that is synced and read back while it is written."""

import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ckptcompat.errors import WriteError
from ckptcompat.formats.checksum import crc32
from ckptcompat.formats.source import CHUNK_BYTES

# The disk starts on the data after this much, instead of waiting for the end.
_SETTLE_EVERY = 8 << 20


@contextmanager
def checked_file(path: Path) -> Iterator[IO[bytes]]:
    with io.BufferedWriter(raw := _File(path), 1 << 16) as file:
        yield file
        file.flush()
        raw.finish()


class _File(io.FileIO):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._written = self._written_crc = 0
        self._read_back = self._read_back_crc = 0
        self._settling: threading.Thread | None = None
        self._failure: OSError | None = None
        super().__init__(path, "x")

    def write(self, data: Any) -> int:
        length = super().write(data)
        self._written_crc = crc32(memoryview(data)[:length], self._written_crc)
        self._written += length
        is_busy = self._settling and self._settling.is_alive()
        if self._written - self._read_back >= _SETTLE_EVERY and not is_busy:
            self._settling = threading.Thread(target=self._settle, args=[self._written])
            self._settling.start()
        return length

    def finish(self) -> None:
        self._wait()
        self._settle(self._written)
        if self._failure:
            raise self._failure
        if (self._read_back, self._read_back_crc) != (self._written, self._written_crc):
            raise unsound("its bytes differ")

    def close(self) -> None:
        self._wait()
        super().close()

    def _wait(self) -> None:
        if self._settling and self._settling.is_alive():
            self._settling.join()

    def _settle(self, end: int) -> None:
        try:
            os.fsync(self.fileno())
            with self._path.open("rb", buffering=0) as file:
                file.seek(self._read_back)
                while chunk := file.read(min(CHUNK_BYTES, end - self._read_back)):
                    self._read_back_crc = crc32(chunk, self._read_back_crc)
                    self._read_back += len(chunk)
        except OSError as error:  # The system reports a failed write only once.
            self._failure = error


def unsound(detail: str) -> WriteError:
    return WriteError(
        f"the output does not read back: {detail}", "Nothing was kept. Check the disk and try again."
    )

"""Locks that the system drops when their process dies, however it dies."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

if sys.platform == "win32":
    import msvcrt

    def _take(descriptor: int, wait: bool) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    def _take(descriptor: int, wait: bool) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


@contextmanager
def locked(path: Path, *, wait: bool) -> Iterator[int | None]:
    """Yields the open file, or None if another process holds it or the file system has no locks."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    held = None
    try:
        with suppress(OSError):
            _take(descriptor, wait)
            held = descriptor
        yield held
    finally:
        os.close(descriptor)


@contextmanager
def only_one(path: Path) -> Iterator[None]:
    """Wait for the lock file, and remove it afterwards."""
    while True:
        with locked(path, wait=True) as descriptor:
            # The run that was waited for has removed the file, and a third may have made a new one.
            if descriptor is not None and not _is_file_at(descriptor, path):
                continue
            try:
                yield
            finally:
                with suppress(OSError):  # Windows keeps an open file.
                    path.unlink()
            return


def _is_file_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False

"""Puts finished files in place, or leaves nothing."""

import errno
import os
import shutil
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path

from ckptcompat.core.errors import WriteError
from ckptcompat.core.options import spell
from ckptcompat.files.checked_file import checked_file

_STAGING_SUFFIX = ".ckptcompat-partial"
_LOCK = ".lock"
# A run has this long between making its folder and locking it.
_GRACE_SECONDS = 600


def check_destination(destination: Path, overwrite: bool) -> None:
    """Raise unless a file may be written there."""
    with as_write_error(destination):
        nearest_folder(destination.parent)
        if destination.exists() and not destination.is_file():
            raise WriteError(
                "this is a folder or a device",
                "Name a file to write, or end a folder's name with a slash.",
                file=str(destination),
            )
        if os.path.lexists(destination) and not overwrite:
            raise _exists(destination)


@contextmanager
def staging(destination: Path) -> Iterator[Path]:
    """Yield a temporary folder beside `destination`, in which files have their final names."""
    folder = destination.parent / f".{destination.name[:40]}.{os.urandom(4).hex()}{_STAGING_SUFFIX}"
    with making_folder(destination.parent):
        try:
            with as_write_error(destination):
                _remove_abandoned(destination.parent)
                folder.mkdir(parents=True)  # A run that failed may just have removed the folder that it made.
                with _locked(folder / _LOCK, wait=True):
                    (folder / "files").mkdir()
                    yield folder / "files"
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def write_text(path: Path, text: str, overwrite: bool) -> None:
    """Write a small file whole or not at all, so that its old text outlives a full disk."""
    with staging(path) as folder:
        with checked_file(folder / path.name) as file:
            file.write(text.encode(errors="backslashreplace"))
        publish([folder / path.name], path.parent, overwrite, superseded=[])


@contextmanager
def _locked(path: Path, *, wait: bool) -> Iterator[bool]:
    """Hold a lock that dies with its process. Yields False if it is taken or the file system has no locks."""
    from filelock import FileLock  # Slow to import, and only writing needs it.

    lock = FileLock(path, blocking=wait, fallback_to_soft=False)  # A soft lock would outlive a killed run.
    try:
        lock.acquire()
    except OSError as error:
        if error.errno == errno.EACCES:  # Another user's lock file, whose run must not be overtaken.
            raise
    try:
        yield lock.is_locked
    finally:
        lock.release()


def _remove_abandoned(parent: Path) -> None:
    """Remove the folders of runs that were killed. They could not clean up, but their locks are free."""
    with suppress(OSError):
        for name in (name for name in os.listdir(parent) if name.endswith(_STAGING_SUFFIX)):  # noqa: PTH208
            with suppress(OSError):
                folder = parent / name
                if (folder / "files").is_dir():
                    with _locked(folder / _LOCK, wait=False) as is_abandoned:
                        pass
                else:
                    is_abandoned = time.time() - folder.stat().st_mtime > _GRACE_SECONDS
                if is_abandoned:
                    shutil.rmtree(folder)


@contextmanager
def exclusively(destination: Path) -> Iterator[None]:
    """Keep other runs out, and Ctrl-C waiting, while several files change names."""
    lock = destination.with_name(f".{destination.name[:40]}.ckptcompat-lock")
    with _locked(lock, wait=True), _signals_deferred():
        try:
            yield
        finally:
            # While it is held, so that a run that waits for it starts again with a new file.
            with suppress(OSError):  # Windows keeps an open file.
                lock.unlink()


@contextmanager
def _signals_deferred() -> Iterator[None]:
    arrived: list[int] = []
    handlers = {}
    if threading.current_thread() is threading.main_thread():  # No other gets signals, or may handle them.
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) is not None:
                handlers[number] = signal.signal(number, lambda number, _: arrived.append(number))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for received in arrived:
            signal.raise_signal(received)


def publish(staged: list[Path], folder: Path, overwrite: bool, superseded: list[Path]) -> None:
    """Move files into `folder`. The last is the one that is opened, so it never refers to missing others."""
    final = [folder / file.name for file in staged]
    for file, destination in zip(staged, final, strict=True):
        if len(staged) > 1 and file is staged[-1]:
            _sync_folder(folder)
        if overwrite:
            file.replace(destination)
        else:
            _claim(file, destination)
    _sync_folder(folder)
    for old in superseded:
        if old not in final:
            remove(old)


def remove(path: Path) -> None:
    path.unlink(missing_ok=True)
    _sync_folder(path.parent)


def back_up(path: Path, scratch: Path) -> Path:
    """Give a file a second name that was free. No earlier backup is ever replaced."""
    names = (path.with_name(f"{path.name}.bak{number or ''}") for number in count())
    backup = next(name for name in names if not os.path.lexists(name))
    try:
        os.link(path.resolve(), scratch)
    except OSError:  # A file system without hard links.
        shutil.copy2(path, scratch)
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
    _claim(scratch, backup)
    _sync_folder(path.parent)
    return backup


def _claim(temporary: Path, destination: Path) -> None:
    try:
        os.link(temporary, destination)  # Unlike a rename, it fails if another run got there first.
    except FileExistsError:
        raise _exists(destination) from None
    except OSError:  # A file system without hard links.
        check_destination(destination, overwrite=False)
        temporary.replace(destination)


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _exists(destination: Path) -> WriteError:
    next_step = (
        f"Replace it with {spell(overwrite=True)}, or name another output with {spell('destination')}."
    )
    return WriteError("the output already exists", next_step, file=str(destination))


@contextmanager
def as_write_error(destination: Path) -> Iterator[None]:
    """Turn the system's errors into a `WriteError` that names `destination`."""
    try:
        yield
    except OSError as error:
        cause = f"cannot write it: {error.strerror or error}"
        next_step = "Check the folder's permissions and free space, or name another output."
        raise WriteError(cause, next_step, file=str(destination)) from error


def nearest_folder(folder: Path) -> Path:
    """The folder if it exists, or else the one in which making it starts. Raises if a file is in the way."""
    nearest = missing[-1].parent if (missing := _missing(folder)) else folder
    if not nearest.is_dir():
        cause = "the output needs a folder here, and this is not one"
        raise WriteError(cause, "Name another output.", file=str(nearest))
    return nearest


@contextmanager
def making_folder(folder: Path) -> Iterator[None]:
    """Make a folder and its parents. If the block fails, those that it leaves empty are removed again."""
    missing = _missing(folder)
    try:
        if missing:
            _make_folder(folder)
        yield
    except BaseException:
        for made in missing:
            with suppress(OSError):  # Another run may have put a file there.
                made.rmdir()
        raise
    for made in missing:
        _sync_folder(made.parent)


def _missing(folder: Path) -> list[Path]:
    """The folder and its parents as far as they do not exist, the innermost first."""
    return list(takewhile(lambda path: not os.path.lexists(path), (folder, *folder.parents)))


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        cause = f"cannot make this folder: {error.strerror or error}"
        raise WriteError(cause, "Check the path and its permissions.", file=str(folder)) from error

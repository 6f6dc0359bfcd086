"""Puts a finished file in place, or leaves nothing."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptcompat.errors import WriteError


def check_destination(destination: Path, overwrite: bool) -> None:
    """Refuse before the work what would be refused after it."""
    with _writing(destination):
        if not destination.parent.is_dir():
            raise WriteError("its folder does not exist", "Create the folder first.", file=str(destination))
        if destination.exists() and not destination.is_file():
            raise WriteError("this is a folder or a device", "Name a file to write.", file=str(destination))
        if os.path.lexists(destination) and not overwrite:
            raise _exists(destination)


@contextmanager
def staged(destination: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary path beside `destination`, which takes its name if the block succeeds."""
    temporary = destination.parent / f".{destination.name[:50]}.{secrets.token_hex(4)}.partial"
    try:
        with _writing(destination):
            yield temporary
            if overwrite:
                temporary.replace(destination)
            else:
                _claim(temporary, destination)
        _sync_folder(destination.parent)
    finally:
        with suppress(OSError):
            temporary.unlink()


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
    next_step = "Replace it with --force (overwrite=True), or name another output with -o."
    return WriteError("the output already exists", next_step, file=str(destination))


@contextmanager
def _writing(destination: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        next_step = "Check the folder's permissions and free space, or name another output with -o."
        raise WriteError(
            f"cannot write it: {error.strerror or error}", next_step, file=str(destination)
        ) from error

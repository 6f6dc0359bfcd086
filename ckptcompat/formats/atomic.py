"""Puts finished files in place, or leaves nothing."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptcompat.errors import WriteError


def check_destination(destination: Path, overwrite: bool) -> None:
    with _writing(destination):
        if not destination.parent.is_dir():
            raise WriteError("its folder does not exist", "Create the folder first.", file=str(destination))
        if destination.exists() and not destination.is_file():
            raise WriteError("this is a folder or a device", "Name a file to write.", file=str(destination))
        if os.path.lexists(destination) and not overwrite:
            raise _exists(destination)


@contextmanager
def staging(destination: Path) -> Iterator[Path]:
    """Yield a temporary folder beside `destination`, in which files have their final names."""
    folder = destination.parent / f".{destination.name[:50]}.{secrets.token_hex(4)}.partial"
    try:
        with _writing(destination):
            folder.mkdir()
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def publish(staged: list[Path], folder: Path, overwrite: bool, superseded: list[Path]) -> None:
    """Move files into `folder`. The last is the one that is opened, so it never refers to missing others."""
    final = [folder / file.name for file in staged]
    if len(staged) > 1 and final[-1] in superseded:
        final[-1].unlink()  # The old index must not outlive its shards.
    for file, destination in zip(staged, final, strict=True):
        if overwrite:
            file.replace(destination)
        else:
            _claim(file, destination)
    for old in superseded:
        if old not in final:
            old.unlink(missing_ok=True)
    _sync_folder(folder)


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

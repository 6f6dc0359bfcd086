"""How a distributed checkpoint takes its place. No folder is ever removed.

A new folder appears by one rename. In one that exists, the data gets a name that is free, and replacing the
index switches from the old checkpoint to the new.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from ckptcompat.core.errors import WriteError
from ckptcompat.core.options import spell
from ckptcompat.core.text import summarize_keys
from ckptcompat.files import atomic

INDEX = ".metadata"
_OWN_NAME = re.compile(r"__\d+_\d+\.distcp|(__\d+)?\.metadata(\.tmp)?")
# The temporary folders and the lock of runs that write here.
_OF_A_RUN = re.compile(r"\..*\.ckptcompat-(partial|lock)")


def earlier_files(folder: Path) -> list[Path]:
    """All that the folder holds."""
    with atomic.as_write_error(folder):
        children = sorted(folder.iterdir()) if folder.is_dir() else []
    return [child for child in children if not _OF_A_RUN.fullmatch(child.name)]


def check_destination(folder: Path, overwrite: bool) -> None:
    """Raise unless it is new, empty, or nothing but a distributed checkpoint that may be replaced."""
    another = f"name a new folder with {spell('destination')}."
    with atomic.as_write_error(folder):
        atomic.nearest_folder(folder)
        earlier = earlier_files(folder)
        if others := [path.name for path in earlier if not _is_own(path)]:
            cause = f"this folder holds what is no part of a distributed checkpoint: {summarize_keys(others)}"
            raise WriteError(cause, f"Move that away, or {another}", file=str(folder))
    if earlier and not overwrite:
        next_step = f"Replace it with {spell(overwrite=True)}, or {another}"
        raise WriteError("the output already exists", next_step, file=str(folder))


def _is_own(path: Path) -> bool:
    if not (_OWN_NAME.fullmatch(path.name) and path.is_file()):
        return False
    with path.open("rb") as file:  # Other programs have a .metadata too.
        return path.name != INDEX or b"torch.distributed." in file.read(100)


def free_data_name(folder: Path) -> str:
    names = (f"__0_{number}.distcp" for number in count())
    return next(name for name in names if not os.path.lexists(folder / name))


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A temporary folder on the same file system: inside one that exists, since that may be a mount."""
    if not folder.is_dir():
        with atomic.staging(folder) as parent:
            (staged := parent / folder.name).mkdir()
            yield staged
    else:
        with atomic.staging(folder / "checkpoint") as staged:
            yield staged


def publish(staged: Path, folder: Path, check: Callable[[], None]) -> None:
    """`check` raises if what is there by now may not be replaced."""
    if not os.path.lexists(folder):
        atomic.publish([staged], folder.parent, overwrite=True, superseded=[])
        return
    with atomic.exclusively(folder / INDEX):
        check()
        earlier = earlier_files(folder)
        atomic.publish([*staged.glob("*.distcp")], folder, overwrite=False, superseded=[])
        atomic.publish([staged / INDEX], folder, overwrite=True, superseded=earlier)

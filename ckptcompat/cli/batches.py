"""Tells one checkpoint from many on `migrate`'s command line."""

import os
from pathlib import Path

from ckptcompat.formats import file_names, training_folders
from ckptcompat.formats.discovery import checkpoints_below, is_one_checkpoint


def names_many(sources: list[str], destination: str | None, format: str | None) -> bool:
    """Whether a command line asks for `migrate_all`."""
    folder = Path(sources[0])
    if len(sources) > 1 or not os.path.isdir(folder) or is_one_checkpoint(folder):  # noqa: PTH112
        return len(sources) > 1
    # With a format, the folder is the output itself, and none to put outputs in.
    wants_folder = (
        destination is not None
        and not format
        and (
            file_names.names_folder(destination) or os.path.isdir(destination)  # noqa: PTH112
        )
    )
    wants_one = format or (not wants_folder and file_names.suggests_checkpoint(destination or ""))
    if wants_one and training_folders.is_one(folder):
        return False
    found = checkpoints_below(folder)
    return len(found) > 1 or any(wants_folder or path.parent != folder or path.is_dir() for path in found)

"""Containers: bytes to the lazy tree and back. Nothing here imports torch or knows of rules."""

import os
from pathlib import Path

from ckptcompat.core import limits
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.files.inputs import FileSource, InputFiles
from ckptcompat.formats import flat_shards
from ckptcompat.formats.folders import read_path
from ckptcompat.formats.recognition import read_file


def read_checkpoint(source: FileSource, files: InputFiles) -> Checkpoint:
    """Recognise a checkpoint by its content and read its index. Its data can be read until `files` closes."""
    try:
        if isinstance(source, str | os.PathLike):
            checkpoint = read_path(Path(source), files)
        else:
            checkpoint = read_file(files.adopt(source), files)
    except RecursionError:
        raise limits.too_deep() from None
    flat_shards.check(checkpoint.root)
    return checkpoint

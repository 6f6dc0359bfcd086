"""Finds the checkpoints below a folder. Damaged ones must be found too, so names count as well."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ckptcompat.core.errors import CheckpointError, UnreadableError
from ckptcompat.files.inputs import InputFiles
from ckptcompat.formats import file_names, registry, training_folders
from ckptcompat.formats.candidate import Clues, Confidence
from ckptcompat.formats.cluster import rank_files
from ckptcompat.formats.multi import huggingface
from ckptcompat.formats.reading import folder_candidate

# Hidden files, and the backups that migrating in place leaves.
_IGNORED = re.compile(r"^\.|\.bak\.?\d*$")
_NOT_SEARCHED = "__pycache__", "node_modules", "site-packages", "dist-packages", "__MACOSX"
# Where verl puts copies of the weights, beside the files of its ranks.
_EXPORTS = "huggingface", "lora_adapter"


def checkpoints_below(folder: Path, skip: Path | None = None) -> list[Path]:
    """List the checkpoints, sorted by path. A set of shards is one, and so is a distributed checkpoint."""
    return sorted(_walk(folder, (skip.resolve(),) if skip else ()))


def is_one_checkpoint(folder: Path) -> bool:
    """Whether a folder has the layout of a single checkpoint, whatever else lies in it."""
    names = [path.name for path in _children(folder)]
    if _is_container(names) or huggingface.standard_file(names) or huggingface.only_index(names):
        return True
    if training_folders.points_to_ranks(folder):
        return True
    if folder not in _of_ranks(folder, names).values():
        return False
    return all(path == folder or path.relative_to(folder).parts[0] in _EXPORTS for path in _walk(folder, ()))


def _walk(folder: Path, excluded: tuple[Path, ...]) -> Iterator[Path]:
    children = _children(folder)
    if _is_container([child.name for child in children]):
        yield folder
        return
    excluded = (*excluded, folder.resolve())  # A link may lead back up.
    indexes = (child for child in children if child.name.endswith(huggingface.INDEX_SUFFIX))
    shards = {name for index in indexes for name in huggingface.shard_names(index)}
    of_ranks = _of_ranks(folder, [child.name for child in children])
    yield from dict.fromkeys(of_ranks.values())
    for child in children:
        if _IGNORED.search(child.name) or child.name in shards or child.name in of_ranks:
            continue
        if not os.path.isdir(child):  # noqa: PTH112 - `Path.is_dir` raises if it may not look.
            if file_names.suggests_checkpoint(child.name) or _looks_like_one(child):
                yield child
        elif not (
            child.name in _NOT_SEARCHED
            or child.resolve() in excluded
            or os.path.lexists(child / "pyvenv.cfg")
        ):
            yield from _walk(child, excluded)


def _of_ranks(folder: Path, names: list[str]) -> dict[str, Path]:
    """For each name that belongs to what ranks saved together, the path that stands for all of that."""
    if rank_files.confidence(Clues(names=names)):
        from ckptcompat.formats.cluster.rank_files import folders

        with suppress(CheckpointError), InputFiles() as files:
            return folders.claims(folder_candidate(folder, files))
    return {}


def _children(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError as error:
        cause = f"cannot search this folder: {error.strerror or error}"
        raise UnreadableError(cause, "Check the path and its permissions.", file=str(folder)) from error


def _is_container(names: list[str]) -> bool:
    """Whether a folder with these files is itself a checkpoint."""
    return registry.confidence(Clues(names=names)) >= Confidence.LIKELY


def _looks_like_one(path: Path) -> bool:
    with suppress(CheckpointError, OSError), InputFiles() as files:
        head = files.open(path).head() if path.is_file() else b""
        confidence = registry.confidence(Clues(head))
        if confidence >= Confidence.LIKELY:
            return b"\0" in head  # Source code may quote a signature, but holds no NUL.
        return confidence is Confidence.POSSIBLE and head.startswith(b"\x80") and b"torch" in head
    return False

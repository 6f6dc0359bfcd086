"""Finds the checkpoints below a folder. Damaged ones must be found too, so names count as well."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ckptcompat.core.errors import CheckpointError, UnreadableError
from ckptcompat.files.inputs import InputFiles
from ckptcompat.formats import folders
from ckptcompat.formats.multi import huggingface
from ckptcompat.formats.recognition import promise_of

_NAME = re.compile(
    r"\.(pth|pt|th|ckpt|safetensors)(\.tar|\.zip|\.tgz)?(\.gz|\.bz2|\.xz)?$"
    r"|\.(safetensors|bin)\.index\.json$|model.*\.(bin|tar|tar\.gz|tgz)$",
    re.IGNORECASE,
)
# Hidden files, and the backups that migrating in place leaves.
_IGNORED = re.compile(r"^\.|\.bak\.?\d*$")
_NOT_SEARCHED = "__pycache__", "node_modules", "site-packages", "dist-packages", "__MACOSX"


def checkpoints_below(folder: Path, skip: Path | None = None) -> list[Path]:
    """In the order of their paths. A set of shards is one, and so is a distributed checkpoint."""
    return sorted(_walk(folder, (skip.resolve(),) if skip else ()))


def is_one_checkpoint(folder: Path) -> bool:
    """Whether a folder has the layout of a single checkpoint, whatever else lies in it."""
    layouts = "model.safetensors", "pytorch_model.bin"
    names = [path.name for path in _children(folder)]
    return (
        _is_spread(names)
        or any(name.removesuffix(huggingface.INDEX_SUFFIX) in layouts for name in names)
        or sum(name.endswith(huggingface.INDEX_SUFFIX) for name in names) == 1
    )


def shard_names(index: Path) -> list[str]:
    """Empty if this is no sound index. Reading it as a checkpoint will say why."""
    with suppress(CheckpointError), InputFiles() as files:
        if huggingface.recognises((source := files.open(index)).head()):
            return list(dict.fromkeys(huggingface.read_weight_map(source).values()))
    return []


def _walk(folder: Path, closed: tuple[Path, ...]) -> Iterator[Path]:
    children = _children(folder)
    if _is_spread([child.name for child in children]):
        yield folder
        return
    closed = (*closed, folder.resolve())  # A link may lead back up.
    indexes = (child for child in children if child.name.endswith(huggingface.INDEX_SUFFIX))
    shards = {name for index in indexes for name in shard_names(index)}
    for child in children:
        if _IGNORED.search(child.name) or child.name in shards:
            continue
        if not os.path.isdir(child):  # noqa: PTH112 - `Path.is_dir` raises if it may not look.
            if _NAME.search(child.name) or _looks_like_one(child):
                yield child
        elif not (
            child.name in _NOT_SEARCHED or child.resolve() in closed or os.path.lexists(child / "pyvenv.cfg")
        ):
            yield from _walk(child, closed)


def _children(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError as error:
        cause = f"cannot search this folder: {error.strerror or error}"
        raise UnreadableError(cause, "Check the path and its permissions.", file=str(folder)) from error


def _is_spread(names: list[str]) -> bool:
    """Whether these are the files that the ranks of one run wrote."""
    return folders.DISTRIBUTED_INDEX in names or any(
        name.endswith(".distcp") or "zero_pp_rank_" in name for name in names
    )


def _looks_like_one(path: Path) -> bool:
    with suppress(CheckpointError, OSError), InputFiles() as files:
        head = files.open(path).head() if path.is_file() else b""
        is_pickle = promise_of(head) == 1 and head.startswith(b"\x80")
        # Source code may quote a signature, but holds no NUL.
        return (promise_of(head) == 2 and b"\0" in head) or (is_pickle and b"torch" in head)
    return False

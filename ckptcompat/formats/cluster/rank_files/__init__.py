"""Files that each rank wrote with `torch.save`. Names suggest a set of them, and the contents decide."""

import re
from collections.abc import Callable
from pathlib import Path

from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.formats.candidate import Candidate, Clues, Confidence
from ckptcompat.formats.flat_shards import ShareError

_DIGIT = re.compile("[0-9]")
_NAMED = re.compile("(?i)rank|consolidated")


def confidence(clues: Clues) -> Confidence:
    names = *clues.names, *clues.folders
    return Confidence.FAINT if "release" in names or any(map(_DIGIT.search, names)) else Confidence.NONE


def read(candidate: Candidate) -> Checkpoint | None:
    from ckptcompat.formats.cluster.rank_files import folders  # Most folders hold no ranks.

    return folders.read(candidate)


def read_named(
    path: Path, read_alone: Callable[[], Checkpoint], open_folder: Callable[[Path], Candidate]
) -> Checkpoint:
    """Read a file. If it is one rank's, join it with those beside it, or else flag it as a piece."""
    try:
        checkpoint = read_alone()
    except ShareError as refusal:
        from ckptcompat.formats.cluster.rank_files.one_file import joined

        return joined(path, open_folder, refusal)
    is_named = _NAMED.search(f"{path.absolute().parent.name}/{path.name}")
    if not checkpoint.layout and (is_named or (_DIGIT.search(path.name) and _has_optimizer(checkpoint.root))):
        from ckptcompat.formats.cluster.rank_files.one_file import flags

        checkpoint.conversions += flags(path, checkpoint.root, open_folder)
    return checkpoint


def _has_optimizer(root: object) -> bool:
    nodes = (root, *root.values()) if isinstance(root, dict) else ()
    return any(isinstance(node, dict) and "param_groups" in node for node in nodes)

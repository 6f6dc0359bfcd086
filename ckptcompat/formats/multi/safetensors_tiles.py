"""Recognises the files that torch's `HuggingFaceStorageWriter` saves with `save_distributed=True`.

Each is `shard-RANK-model-PART-of-PARTS.safetensors`, with ranks and parts counted from 1. There is no index.
"""

import re
from collections.abc import Iterable
from pathlib import PurePath

from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.files.inputs import names_in
from ckptcompat.formats.candidate import Candidate, Clues, Confidence
from ckptcompat.formats.multi.huggingface import INDEX_SUFFIX
from ckptcompat.formats.single import safetensors

NAME = re.compile(r"shard-(?!0+-)(\d{1,9})-model-(\d{1,9})-of-(\d{1,9})\.safetensors", re.ASCII)
# Where they go if they are to be consolidated, which may never have happened.
_SUBFOLDER = "sharded"
# Of the files that accompany a model and hold no weights.
_COMPANIONS = ".json", ".txt", ".md", ".model", ".jinja", ".py", ".yaml"


def confidence(clues: Clues) -> Confidence:
    if clues.file_name:
        is_shard = NAME.fullmatch(clues.file_name) and safetensors.recognises(clues.head)
        return Confidence.LIKELY if is_shard else Confidence.NONE
    if any(name.endswith(INDEX_SUFFIX) for name in clues.names):
        return Confidence.NONE
    if _shards(clues.names):
        return Confidence.LIKELY
    is_bare = all(name.startswith(".") or name.endswith(_COMPANIONS) for name in clues.names)
    return Confidence.FAINT if _SUBFOLDER in clues.folders and is_bare else Confidence.NONE


def read(candidate: Candidate) -> Checkpoint | None:
    names = _shards(candidate.names)
    if candidate.file_name:
        names = _shards(names_in(candidate.folder))
    elif not names:
        names = [f"{_SUBFOLDER}/{name}" for name in _shards(names_in(candidate.folder / _SUBFOLDER))]
    if not names:
        return None
    from ckptcompat.formats.multi.tile_sets import ShardFile, join

    files = []
    for name in names:
        found = NAME.fullmatch(PurePath(name).name)
        assert found
        files.append(ShardFile(int(found[1]) - 1, int(found[2]), int(found[3]), name))
    return join(candidate, sorted(files))


def _shards(names: Iterable[str]) -> list[str]:
    return [name for name in names if NAME.fullmatch(name)]

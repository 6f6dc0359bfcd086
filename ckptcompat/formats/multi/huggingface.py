"""Reads the layout of transformers: a JSON index that says which shard holds each key."""

import re
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ckptcompat.core import limits
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.errors import CheckpointError, UnreadableError, errors_name_file
from ckptcompat.core.text import summarize_keys
from ckptcompat.files.byte_source import ByteSource
from ckptcompat.files.inputs import InputFiles
from ckptcompat.formats.candidate import Candidate, Clues, Confidence
from ckptcompat.formats.indexes import as_corruption, parse_json
from ckptcompat.formats.single import safetensors

INDEX_SUFFIX = ".index.json"
# What `from_pretrained` would take from a folder, in its order.
STANDARD_FILES = [n + end for n in ("model.safetensors", "pytorch_model.bin") for end in ("", INDEX_SUFFIX)]
SHARD_NAME = re.compile(r"-\d+-of-(?!0*1\.)\d+\.(safetensors|bin)$")
_INDEX_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"(metadata|weight_map)"')


def confidence(clues: Clues) -> Confidence:
    # Only an index that lies in a folder has shards beside it.
    return Confidence.LIKELY if clues.file_name and _INDEX_START.match(clues.head) else Confidence.NONE


def standard_file(names: Sequence[str]) -> str | None:
    return next((name for name in STANDARD_FILES if name in names), None)


def only_index(names: Sequence[str]) -> str | None:
    indexes = [name for name in names if name.endswith(INDEX_SUFFIX)]
    return indexes[0] if len(indexes) == 1 else None


def shard_names(index: Path) -> list[str]:
    """The files that an index names. Empty if it is no valid index; reading it will say why."""
    with suppress(CheckpointError), InputFiles() as files:
        if _INDEX_START.match((source := files.open(index)).head()):
            return list(dict.fromkeys(read_weight_map(source).values()))
    return []


def read_weight_map(index: ByteSource) -> dict[str, str]:
    if index.size > limits.JSON_BYTES:
        raise limits.exceeded("bytes in its index", limits.JSON_BYTES)
    with as_corruption("its index of shards"):
        weight_map = dict(parse_json(index.read_at(0, index.size))["weight_map"].items())
        if not weight_map or not all(isinstance(name, str) for name in weight_map.values()):
            raise ValueError
    return weight_map


def read(index: Candidate) -> Checkpoint:
    weight_map = read_weight_map(index.source)
    keys_by_shard: dict[str, set[str]] = {}
    for key, name in weight_map.items():
        keys_by_shard.setdefault(name, set()).add(key)

    whole = Checkpoint(OrderedDict.fromkeys(weight_map), "sharded-safetensors")
    for name, keys in keys_by_shard.items():
        source = index.files.open_inside(index.folder, name)
        with errors_name_file(str(index.folder / name)):
            is_safetensors = safetensors.recognises(source.head())
            shard = safetensors.read_stored(source) if is_safetensors else index.read_part(source)
            _check_against_index(shard, keys)
        whole.root.update(shard.root)
        if isinstance(metadata := getattr(shard.root, "_metadata", None), dict):
            vars(whole.root).setdefault("_metadata", OrderedDict()).update(metadata)
        whole.container = whole.container if is_safetensors else "sharded"
        whole.evidence += shard.evidence
        whole.conversions += [change for change in shard.conversions if change not in whole.conversions]
        whole.annotations |= shard.annotations
        whole.names |= shard.names
    return safetensors.restored(whole)


def _check_against_index(shard: Checkpoint, keys: set[str]) -> None:
    held = set(shard.root) if isinstance(shard.root, dict) else set()
    problems = [
        f"{verb} {summarize_keys(sorted(map(str, differing)))}"
        for verb, differing in (("lacks", keys - held), ("also holds", held - keys))
        if differing
    ]
    if problems:
        raise UnreadableError(
            f"this shard does not match its index: it {' and '.join(problems)}",
            "The folder mixes files from different saves. Copy or download all of it again.",
        )

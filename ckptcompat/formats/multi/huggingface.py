"""Reads the layout of transformers: a JSON index that says which shard holds each key."""

import os
import re
from collections import OrderedDict
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from ckptcompat.core import conversions, limits
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.errors import CheckpointError, UnreadableError, errors_name_file
from ckptcompat.core.text import summarize_keys
from ckptcompat.files.byte_source import ByteSource
from ckptcompat.files.inputs import InputFiles
from ckptcompat.formats.candidate import Candidate, Clues, Confidence
from ckptcompat.formats.indexes import as_corruption, parse_json
from ckptcompat.formats.single import safetensors, shard_marks

INDEX_SUFFIX = ".index.json"
# What `from_pretrained` would take from a folder, in its order.
STANDARD_FILES = [n + end for n in ("model.safetensors", "pytorch_model.bin") for end in ("", INDEX_SUFFIX)]
ADAPTER_CONFIG = "adapter_config.json"
# In the order in which PEFT looks for them.
ADAPTER_FILES = "adapter_model.safetensors", "adapter_model.bin"
SHARD_NAME = re.compile(r"-\d+-of-(?!0*1\.)\d+\.(safetensors|bin)$")
# Its stem goes into a command, so it has only plain characters.
_NUMBERED = re.compile(r"([\w.-]+)-(\d{1,9})-of-(\d{1,9})\.(safetensors|bin)", re.ASCII)
_NEW_INDEX = (
    "python -c \"import glob, json, safetensors; print(json.dumps({'weight_map': {key: name for name in "
    "glob.glob('SHARDS') for key in safetensors.safe_open(name, 'np').keys()}}))\" > new.index.json"
)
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
    """The files that an index stands for. Empty if it is no valid index; reading it will say why."""
    with suppress(CheckpointError), InputFiles() as files:
        if _INDEX_START.match((source := files.open(index)).head()):
            names = list(dict.fromkeys(read_weight_map(source).values()))
            return [*names, *_other_set(index.parent, names)]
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
    if others := _other_set(index.folder, keys_by_shard):
        keys_by_shard = _keys_of_other_set(index, others, weight_map)
        message = (
            f"read {_label(others)}, which hold the index's keys, since the shards that it names are absent"
        )
        whole.conversions.append(conversions.INDEX.change(message))
    for name, keys in keys_by_shard.items():
        shard, is_safetensors = _read_shard(index, name)
        with errors_name_file(str(index.folder / name)):
            shard_marks.refuse_later_rank(shard)
            _check_against_index(shard, keys)
        whole.root.update(shard.root)
        if isinstance(metadata := getattr(shard.root, "_metadata", None), dict):
            vars(whole.root).setdefault("_metadata", OrderedDict()).update(metadata)
        whole.container = whole.container if is_safetensors else "sharded"
        whole.evidence += shard.evidence
        whole.conversions += [change for change in shard.conversions if change not in whole.conversions]
        whole.annotations |= shard.annotations
        whole.names |= shard.names
    if shard_marks.OFFSETS_KEY in whole.annotations and safetensors.OWN_KEY not in whole.annotations:
        match parse_json(index.source.read_at(0, index.source.size)):
            case {"metadata": {"total_size": total_size}}:
                shard_marks.refuse_overwritten(whole, total_size)
    return safetensors.restored(whole)


def _read_shard(index: Candidate, name: str) -> tuple[Checkpoint, bool]:
    """The shard, and whether it is in the safetensors format."""
    source = index.files.open_inside(index.folder, name)
    with errors_name_file(str(index.folder / name)):
        is_safetensors = safetensors.recognises(source.head())
        return safetensors.read_stored(source) if is_safetensors else index.read_part(source), is_safetensors


def _keys_of(shard: Checkpoint) -> set[str]:
    return set(shard.root) if isinstance(shard.root, dict) else set()


def _other_set(folder: Path, named: Collection[str]) -> list[str]:
    """If some of these shards are absent: the one complete set that differs from them only in its count."""
    if not (first := _NUMBERED.fullmatch(next(iter(named)))):
        return []
    try:
        present = {child.name for child in folder.iterdir()}
    except OSError:
        return []
    sets: dict[int, dict[int, str]] = {}
    for found in map(_NUMBERED.fullmatch, () if present.issuperset(named) else sorted(present)):
        if found and found.group(1, 4) == first.group(1, 4) and found[3] != first[3]:
            sets.setdefault(int(found[3]), {})[int(found[2])] = found[0]
    complete = [x for total, x in sets.items() if len(x) == total == max(x) and min(x) == 1]
    return list(complete[0].values()) if len(complete) == 1 else []


def _label(names: list[str]) -> str:
    return _NUMBERED.sub(r"\1-*-of-\3.\4", names[0])


def _keys_of_other_set(index: Candidate, names: list[str], weight_map: dict[str, str]) -> dict[str, set[str]]:
    """The keys of each shard, if all suggests that the same weights were only saved again in other shards."""
    if any(os.path.lexists(index.folder / name) for name in set(weight_map.values())):
        reason = "only some of its own shards are there"
    else:
        keys = {name: _keys_of(_read_shard(index, name)[0]) for name in names}
        if (
            sum(map(len, keys.values())) == len(weight_map)
            and set().union(*keys.values()) == weight_map.keys()
        ):
            return keys
        reason = "its own shards are absent, and those hold other keys"
    next_step = "Copy or download the whole folder again."
    if names[0].endswith(".safetensors"):
        command = _NEW_INDEX.replace("SHARDS", _label(names))
        next_step += f" Or, to use that set, run this in the folder and then name new.index.json:\n{command}"
    raise UnreadableError(
        f"the index may be stale: {_label(names)} is a complete set, but {reason}", next_step
    )


def _check_against_index(shard: Checkpoint, keys: set[str]) -> None:
    held = _keys_of(shard)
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

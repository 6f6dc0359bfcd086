"""Reads a `torch.distributed.checkpoint` folder.

The pickle `.metadata` gives each flattened key its path in the original dict and, for a tensor, its chunks.
Each other value is a small file of `torch.save` at some offset in a rank's `.distcp` file.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import PurePath
from typing import Any

from ckptcompat.core import conversions, limits
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.dtypes import DTYPES
from ckptcompat.core.errors import UnreadableError, errors_name_file
from ckptcompat.core.reports import Change
from ckptcompat.core.tree import StoredTensor, containers
from ckptcompat.formats import fingerprints
from ckptcompat.formats.candidate import Candidate, Clues, Confidence
from ckptcompat.formats.indexes import as_corruption
from ckptcompat.formats.multi.assembly import Assembler, Chunk, FileRange
from ckptcompat.formats.pickles.parser import parse
from ckptcompat.formats.pickles.records import fields_of, name_of, pairs_of
from ckptcompat.formats.pickles.storages import checked_shape, is_size

RANK_SUFFIX = ".distcp"
_INDEX = ".metadata"
_NUMBER = re.compile(r"0|[1-9][0-9]{0,18}")


def confidence(clues: Clues) -> Confidence:
    if _INDEX in clues.names:
        return Confidence.CERTAIN
    is_index = clues.file_name == _INDEX and b".metadata" in clues.head
    is_part = is_index or PurePath(clues.file_name).suffix == RANK_SUFFIX
    has_parts = any(name.endswith(RANK_SUFFIX) for name in clues.names)
    return Confidence.LIKELY if is_part or has_parts else Confidence.NONE


def read(candidate: Candidate) -> Checkpoint:
    if candidate.file_name:  # A rank's file ends in a whole zip, which would pass for the checkpoint.
        raise UnreadableError("this is one file of a distributed checkpoint", "Name its folder.")
    if _INDEX not in candidate.names:
        next_step = "Saving did not finish, or copying skipped that hidden file. Copy the whole folder again."
        raise UnreadableError("this distributed checkpoint lacks its .metadata", next_step)
    source = candidate.files.open_inside(candidate.folder, _INDEX)
    saved = parse(source.stream(), source.size)
    whole = Checkpoint({}, "distributed", [fingerprints.DISTRIBUTED], names=saved.names)
    assembler = Assembler(candidate.read_part)
    budget = limits.GENERATED_VALUES + source.size
    with as_corruption("its .metadata"):
        metadata = fields_of(saved.root.state)
        ranges = dict(_file_ranges(metadata["storage_data"], candidate))
        paths = fields_of(metadata.get("planner_data"))
        for key, entry in fields_of(metadata["state_dict_metadata"]).items():
            if entry.name.endswith("BytesStorageMetadata"):
                where = ranges.pop((key, None))
                with errors_name_file(where.file):
                    part = candidate.read_part(where.source)
                whole.conversions += [_below(change, key) for change in part.conversions]
                whole.names |= part.names
                value = part.root
            else:
                value = _tensor(key, fields_of(entry.state), ranges, assembler)
            budget -= _unflatten(whole.root, paths.get(key, (key,)), value, budget)
    whole.conversions += _restore_training_state(whole.root)
    return whole


def _file_ranges(storage_data: Any, candidate: Candidate) -> Iterator[tuple[Any, FileRange]]:
    """Where each value or chunk is stored, by its key and offsets."""
    open_rank_file = cache(partial(candidate.files.open_inside, candidate.folder))
    for index, info in pairs_of(storage_data):
        index, info = fields_of(index.state), fields_of(info.state)
        if info.get("transform_descriptors"):
            raise UnreadableError("its data is compressed by an extension", "Save it without `_extensions`.")
        name, offsets = _text(info["relative_path"]), index.get("offset")
        with errors_name_file(path := str(candidate.folder / name)):
            file, start = open_rank_file(name), _size(info["offset"])
            window = file.window(start, _size(info["length"]))
            where = FileRange(path, window, file.window(start, file.size - start))
        yield (_text(index["fqn"]), None if offsets is None else checked_shape(offsets)), where


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return str(value)


def _size(value: Any) -> int:
    if not is_size(value):
        raise ValueError
    return int(value)


def _below(change: Change, key: str) -> Change:
    return replace(change, keys=tuple(f"{key}.{inner}" for inner in change.keys) or (key,))


def _tensor(
    key: str, entry: dict[str, Any], ranges: dict[Any, FileRange], assembler: Assembler
) -> StoredTensor:
    properties = entry["properties"].state
    dtype_record = properties[0] if isinstance(properties, tuple) else fields_of(properties)["dtype"]
    dtype, shape = DTYPES[name_of(dtype_record).removeprefix("torch.")], checked_shape(entry["size"])
    if dtype.is_quantized:
        raise ValueError
    chunks = []
    for record in entry["chunks"]:
        offsets, sizes = (checked_shape(fields_of(record.state)[name]) for name in ("offsets", "sizes"))
        if all(sizes):
            chunks.append(Chunk(offsets, sizes, ranges.pop((key, offsets))))
    return assembler.tensor(key, dtype, shape, chunks)


def _unflatten(root: dict[Any, Any], path: tuple[Any, ...], value: Any, budget: int) -> int:
    """Put a value back where it was before flattening. Returns how many entries that made."""
    if len(path) > limits.NESTING:
        raise limits.too_deep()
    node: Any = root
    made = 0
    for step, following in zip(path, (*path[1:], None), strict=True):
        if isinstance(node, list):
            made += max(_size(step) + 1 - len(node), 0)
            if made > budget:
                raise limits.too_many_values()
            node += [None] * (step + 1 - len(node))
        else:
            node.setdefault(step := _text(step), None)
        if following is None and node[step] is not None:
            raise ValueError
        if node[step] is None:
            node[step] = value if following is None else [] if isinstance(following, int) else {}
        node = node[step]
    return made


def _restore_training_state(root: Any) -> list[Change]:
    """Undo what flattening did: it drops empty dicts, and turns keys into text that torch would ignore."""
    log = conversions.ConversionLog()
    for path, node in containers(root):
        match node:
            case {"param_groups": [{"params": [first, *_]}, *_]}:
                if "state" not in node:
                    node["state"] = {}
                    log.note(conversions.CONTAINER, "restored an optimizer's empty state", (*path, "state"))
                if not isinstance(first, int):  # Parameters are named, and a name may be a number.
                    continue
                name = "state"
            case {"milestones": _, "last_epoch": _}:
                name = "milestones"
            case _:
                continue
        entries = node[name]
        if isinstance(entries, dict) and entries and all(map(_NUMBER.fullmatch, map(str, entries))):
            numbered = {int(key): value for key, value in entries.items()}
            node[name] = Counter(numbered) if name == "milestones" else numbered
            log.note(conversions.CONTAINER, "turned keys back into numbers", (*path, name))
    return log.changes()

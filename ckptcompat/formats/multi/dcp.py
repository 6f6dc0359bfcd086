"""Reads a `torch.distributed.checkpoint` folder.

The pickle `.metadata` gives each flattened key its path in the original dict and, for a tensor, its chunks.
Each other value is a small file of `torch.save` at some offset in a rank's `.distcp` file.
"""

import re
from collections import Counter
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from ckptcompat.core import conversions, limits
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.dtypes import DTYPES
from ckptcompat.core.errors import UnreadableError, errors_name_file
from ckptcompat.core.reports import Change, Evidence
from ckptcompat.core.tree import StoredTensor, containers
from ckptcompat.files.byte_source import ByteSource
from ckptcompat.files.inputs import InputFiles
from ckptcompat.formats.indexes import as_corruption
from ckptcompat.formats.multi.assembly import Assembler, Chunk, FileRange, ReadFile
from ckptcompat.formats.pickles.parser import parse
from ckptcompat.formats.pickles.records import fields_of, name_of, pairs_of
from ckptcompat.formats.pickles.storages import checked_shape, is_size

_NUMBER = re.compile(r"0|[1-9][0-9]{0,18}")


def read(source: ByteSource, folder: Path, files: InputFiles, read_file: ReadFile) -> Checkpoint:
    saved = parse(source.stream(), source.size)
    whole = Checkpoint(
        {}, "distributed", [Evidence("it is a distributed checkpoint", "1.12")], names=saved.names
    )
    open_rank_file = cache(partial(files.open_inside, folder))
    assembler = Assembler(read_file)
    budget = limits.GENERATED_VALUES + source.size
    with as_corruption("its .metadata"):
        metadata = fields_of(saved.root.state)
        places = {}
        for index, info in pairs_of(metadata["storage_data"]):
            index, info = fields_of(index.state), fields_of(info.state)
            if info.get("transform_descriptors"):
                raise UnreadableError(
                    "its data is compressed by an extension", "Save it without `_extensions`."
                )
            name, offsets = _text(info["relative_path"]), index.get("offset")
            with errors_name_file(str(folder / name)):
                file, start = open_rank_file(name), _size(info["offset"])
                window = file.window(start, _size(info["length"]))
                place = FileRange(str(folder / name), window, file.window(start, file.size - start))
            places[_text(index["fqn"]), None if offsets is None else checked_shape(offsets)] = place

        paths = fields_of(metadata.get("planner_data"))
        for key, entry in fields_of(metadata["state_dict_metadata"]).items():
            if entry.name.endswith("BytesStorageMetadata"):
                place = places.pop((key, None))
                with errors_name_file(place.file):
                    part = read_file(place.source)
                whole.conversions += [_moved(change, key) for change in part.conversions]
                whole.names |= part.names
                value = part.root
            else:
                value = _tensor(key, fields_of(entry.state), places, assembler)
            budget -= _place(whole.root, paths.get(key, (key,)), value, budget)
    whole.conversions += _restore_training_state(whole.root)
    return whole


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return str(value)


def _size(value: Any) -> int:
    if not is_size(value):
        raise ValueError
    return int(value)


def _moved(change: Change, key: str) -> Change:
    return replace(change, keys=tuple(f"{key}.{inner}" for inner in change.keys) or (key,))


def _tensor(
    key: str, entry: dict[str, Any], places: dict[Any, FileRange], assembler: Assembler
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
            chunks.append(Chunk(offsets, sizes, places.pop((key, offsets))))
    return assembler.tensor(key, dtype, shape, chunks)


def _place(root: dict[Any, Any], path: tuple[Any, ...], value: Any, budget: int) -> int:
    """Put a value back where it was before flattening. Returns how many entries that made."""
    if len(path) > limits.NESTING:
        raise limits.too_deep()
    node: Any = root
    made = 0
    for step, following in zip(path, (*path[1:], None), strict=True):
        if isinstance(node, list):
            made += max(_size(step) + 1 - len(node), 0)
            if made > budget:
                raise limits.exceeded("values expanded from shared references", limits.GENERATED_VALUES)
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
    """Flattening drops empty dicts, and turns keys into text, which torch would then silently ignore."""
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

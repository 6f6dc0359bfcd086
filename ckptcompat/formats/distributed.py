"""Reads a `torch.distributed.checkpoint` folder.

The pickle `.metadata` gives each flattened key its path in the original dict and, for a tensor, its chunks.
Each chunk, and each other value, is a small file of `torch.save` at some offset in a rank's `.distcp` file.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import combinations, pairwise
from pathlib import Path
from typing import Any

from ckptcompat.dtypes import DTYPES, DType
from ckptcompat.errors import UnreadableError, concerning, damaged
from ckptcompat.formats import conversions, limits
from ckptcompat.formats.checkpoint import Checkpoint
from ckptcompat.formats.dense import ComputedStorage, array_chunks, as_array, dense_chunks
from ckptcompat.formats.files import Files
from ckptcompat.formats.indexes import expecting_sound
from ckptcompat.formats.pickles.parser import parse
from ckptcompat.formats.pickles.records import fields_of, name_of, pairs_of
from ckptcompat.formats.pickles.storages import checked_shape, is_size
from ckptcompat.formats.source import ByteSource, FileStorage
from ckptcompat.reports import Change, Evidence
from ckptcompat.tree import Shape, StoredTensor, contiguous_stride, walk

METADATA = ".metadata"
_NUMBER = re.compile(r"0|[1-9][0-9]{0,18}")

ReadFile = Callable[[ByteSource], Checkpoint]


@dataclass(frozen=True)
class _Chunk:
    offsets: Shape
    sizes: Shape
    file: str
    source: ByteSource


def read(folder: Path, files: Files, read_file: ReadFile) -> Checkpoint:
    source = files.open_inside(folder, METADATA)
    saved = parse(source.stream(), source.size)
    whole = Checkpoint(
        {}, "distributed", [Evidence("it is a distributed checkpoint", "1.12")], names=saved.names
    )
    open_rank_file = cache(partial(files.open_inside, folder))
    budget = limits.GENERATED_VALUES + source.size
    with expecting_sound("its .metadata"):
        metadata = fields_of(saved.root.state)
        places = {}
        for index, info in pairs_of(metadata["storage_data"]):
            index, info = fields_of(index.state), fields_of(info.state)
            if info.get("transform_descriptors"):
                raise UnreadableError(
                    "its data is compressed by an extension", "Save it without `_extensions`."
                )
            name, offsets = _text(info["relative_path"]), index.get("offset")
            with concerning(str(folder / name)):
                window = open_rank_file(name).window(_size(info["offset"]), _size(info["length"]))
            places[_text(index["fqn"]), None if offsets is None else checked_shape(offsets)] = (
                str(folder / name),
                window,
            )

        paths = fields_of(metadata.get("planner_data"))
        for key, entry in fields_of(metadata["state_dict_metadata"]).items():
            if entry.name.endswith("BytesStorageMetadata"):
                file, window = places.pop((key, None))
                with concerning(file):
                    part = read_file(window)
                whole.conversions += [_moved(change, key) for change in part.conversions]
                whole.names |= part.names
                value = part.root
            else:
                value = _tensor(key, fields_of(entry.state), places, read_file)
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
    key: str, entry: dict[str, Any], places: dict[Any, tuple[str, ByteSource]], read_file: ReadFile
) -> StoredTensor:
    properties = entry["properties"].state
    dtype_record = properties[0] if isinstance(properties, tuple) else fields_of(properties)["dtype"]
    dtype, shape = DTYPES[name_of(dtype_record).removeprefix("torch.")], checked_shape(entry["size"])
    chunks = []
    for record in entry["chunks"]:
        offsets, sizes = (checked_shape(fields_of(record.state)[name]) for name in ("offsets", "sizes"))
        if all(sizes):
            chunks.append(_Chunk(offsets, sizes, *places.pop((key, offsets))))
    chunks.sort(key=lambda chunk: chunk.offsets)
    _check_coverage(key, shape, chunks)
    nbytes = math.prod(shape) * dtype.itemsize
    limits.check_expansion(sum(chunk.source.size for chunk in chunks), nbytes, key)
    storage = ComputedStorage(nbytes, partial(_assemble, key, dtype, shape, chunks, read_file), key)
    return StoredTensor(dtype, shape, storage, 0, contiguous_stride(shape))


def _check_coverage(key: str, shape: Shape, chunks: list[_Chunk]) -> None:
    spans = [
        [range(start, start + size) for start, size in zip(c.offsets, c.sizes, strict=True)] for c in chunks
    ]
    is_inside = all(span.stop <= length for axes in spans for span, length in zip(axes, shape, strict=True))
    is_whole = sum(math.prod(chunk.sizes) for chunk in chunks) == math.prod(shape)
    if not (is_inside and is_whole) or _overlap(spans):
        raise damaged(f"the chunks of {key} do not cover it exactly once")


def _overlap(spans: list[list[range]]) -> bool:
    """No two chunks start at one place, so those of a grid cannot overlap."""
    cuts = (sorted({(span.start, span.stop) for span in axis}) for axis in zip(*spans, strict=True))
    if all(one[1] <= other[0] for axis in cuts for one, other in pairwise(axis)):
        return False
    if len(spans) > limits.IRREGULAR_CHUNKS:
        raise limits.exceeded("irregular chunks in one tensor", limits.IRREGULAR_CHUNKS)
    return any(
        all(a.start < b.stop and b.start < a.stop for a, b in zip(*pair, strict=True))
        for pair in combinations(spans, 2)
    )


def _is_split_by_rows(shape: Shape, chunks: list[_Chunk]) -> bool:
    return all(chunk.sizes[1:] == shape[1:] for chunk in chunks)


def _assemble(
    key: str, dtype: DType, shape: Shape, chunks: list[_Chunk], read_file: ReadFile
) -> Iterator[bytes]:
    if _is_split_by_rows(shape, chunks):
        for chunk in chunks:
            with concerning(chunk.file):
                yield from dense_chunks(_open_chunk(key, dtype, chunk, read_file))
        return
    import numpy as np

    whole = np.empty(shape, f"V{dtype.itemsize}")
    for chunk in chunks:
        place = tuple(
            slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True)
        )
        with concerning(chunk.file):
            whole[place] = as_array(_open_chunk(key, dtype, chunk, read_file)).reshape(chunk.sizes)
    yield from array_chunks(whole)


def _open_chunk(key: str, dtype: DType, chunk: _Chunk, read_file: ReadFile) -> StoredTensor:
    if chunk.source.size == math.prod(chunk.sizes) * dtype.itemsize:  # Saved in the safetensors format.
        return StoredTensor(dtype, chunk.sizes, FileStorage(chunk.source), 0, contiguous_stride(chunk.sizes))
    tensor = read_file(chunk.source).root
    if not (isinstance(tensor, StoredTensor) and (tensor.dtype, tensor.shape) == (dtype, chunk.sizes)):
        raise damaged(f"a chunk of {key} is not what .metadata describes")
    tensor.storage.owner = key
    return tensor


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
    for path, node in walk(root):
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

"""Reads a `torch.distributed.checkpoint` folder.

The pickle `.metadata` gives each flattened key its path in the original dict and, for a tensor, its chunks.
Each other value is a small file of `torch.save` at some offset in a rank's `.distcp` file.

With `use_collectives=False`, each rank writes an index of its own, `__0.metadata` and so on, and its own copy
of every value that is not sharded.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import zip_longest
from pathlib import PurePath
from typing import Any

from ckptcompat.core import conversions, limits
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.dtypes import DTYPES, DType
from ckptcompat.core.errors import JoinError, UnreadableError, errors_name_file
from ckptcompat.core.reports import Change, Layout
from ckptcompat.core.storage import CHUNK_BYTES, rechunk
from ckptcompat.core.text import count
from ckptcompat.core.tree import Shape, containers
from ckptcompat.formats import fingerprints
from ckptcompat.formats.candidate import Candidate, Clues, Confidence
from ckptcompat.formats.indexes import as_corruption
from ckptcompat.formats.multi.assembly import Assembler, Chunk, ChunkStorage, FileRange
from ckptcompat.formats.multi.dcp_files import (
    INDEX,
    RankFiles,
    checked_size,
    checked_text,
    is_index,
    missing_rank,
)
from ckptcompat.formats.multi.flat_optimizer import unflatten_optimizers
from ckptcompat.formats.multi.stale_ranks import Steps
from ckptcompat.formats.pickles.builders.torch_objects import is_like_a_dtype
from ckptcompat.formats.pickles.parser import parse
from ckptcompat.formats.pickles.records import fields_of, name_of
from ckptcompat.formats.pickles.storages import checked_shape

RANK_SUFFIX = ".distcp"
_NUMBER = re.compile(r"0|[1-9][0-9]{0,18}")

# A value as one index lists it: a small file, or a tensor in chunks.
_Listed = FileRange | tuple[DType, Shape, list[Chunk]]


def confidence(clues: Clues) -> Confidence:
    if INDEX in clues.names:
        return Confidence.CERTAIN
    is_metadata = is_index(clues.file_name) and b".metadata" in clues.head
    is_part = is_metadata or PurePath(clues.file_name).suffix == RANK_SUFFIX
    has_parts = any(name.endswith(RANK_SUFFIX) or is_index(name) for name in clues.names)
    return Confidence.LIKELY if is_part or has_parts else Confidence.NONE


def read(candidate: Candidate) -> Checkpoint:
    if candidate.file_name:  # A rank's file ends in a whole zip, which would pass for the checkpoint.
        raise UnreadableError("this is one file of a distributed checkpoint", "Name its folder.")
    whole = Checkpoint({}, "distributed", [fingerprints.DISTRIBUTED])
    assembler, budget = Assembler(candidate.read_part), limits.GENERATED_VALUES
    copies: dict[str, list[_Listed]] = {}
    paths: dict[str, Any] = {}
    files = RankFiles(candidate)
    for name in (indexes := files.indexes()):
        source = candidate.files.open_inside(candidate.folder, name)
        with errors_name_file(str(candidate.folder / name)) if name != INDEX else nullcontext():
            saved = parse(source.stream(), source.size)
        whole.names |= saved.names
        budget += source.size
        with as_corruption(f"its {name}"):
            metadata = fields_of(saved.root.state)
            ranges = files.ranges(metadata["storage_data"])
            paths = fields_of(metadata.get("planner_data")) | paths
            for key, entry in fields_of(metadata["state_dict_metadata"]).items():
                copies.setdefault(key, []).append(_listed(key, entry, ranges))

    whole.layout = files.layout()
    is_by_rank, differing, steps = indexes != [INDEX], [], Steps()
    with as_corruption("its .metadata"):
        for key, (listed, *others) in copies.items():
            if is_by_rank and not all(map(_is_whole, (listed, *others))):
                listed = _joined(key, [listed, *others], assembler, whole.layout)
            elif not all(_are_equal(key, listed, other, assembler) for other in others):
                differing.append(key)
            if isinstance(listed, FileRange):
                with errors_name_file(listed.file):
                    part = candidate.read_part(listed.source)
                whole.conversions += [_below(change, key) for change in part.conversions]
                whole.names |= part.names
                value = part.root
            else:
                value = assembler.tensor(key, *listed)
                steps.add(key, value, listed[2])
            try:
                budget -= _unflatten(whole.root, paths.get(key, (key,)), value, budget)
            except (AttributeError, TypeError, ValueError):
                if len(indexes) > 1:
                    raise _disagreement(key, whole.layout) from None
                raise
        whole.conversions += unflatten_optimizers(whole, (tuple(paths[k]) for k in paths if k in copies))
    steps.refuse_stale(whole.layout)
    whole.conversions += _restore_training_state(whole.root)
    if is_by_rank:
        whole.conversions += _doubts(len(indexes), differing)
    return whole


def _is_whole(listed: _Listed) -> bool:
    return isinstance(listed, FileRange) or _numel(listed[2]) == math.prod(listed[1])


def _numel(chunks: Iterable[Chunk]) -> int:
    return sum(math.prod(chunk.sizes) for chunk in chunks)


def _joined(key: str, shares: list[_Listed], assembler: Assembler, layout: Layout) -> _Listed:
    """A sharded tensor with the chunks of all ranks. Several may hold one chunk, as under HSDP."""
    tensors = [share for share in shares if not isinstance(share, FileRange)]
    dtype, shape, _ = tensors[0]
    if len(tensors) < len(shares) or any(tensor[:2] != (dtype, shape) for tensor in tensors):
        raise _disagreement(key, layout)
    kept: dict[tuple[Shape, Shape], Chunk] = {}
    for chunk in (chunk for *_, chunks in tensors for chunk in chunks):
        first = kept.setdefault((chunk.offsets, chunk.sizes), chunk)
        if first is not chunk and not _same_bytes(
            *(ChunkStorage(assembler, key, dtype, c).chunks() for c in (first, chunk))
        ):
            raise _disagreement(key, layout)
    if (held := _numel(kept.values())) > (numel := math.prod(shape)):
        raise _disagreement(key, layout)
    if held < numel:
        cause = f"its ranks hold only {held:,} of the {numel:,} elements of {key}"
        raise missing_rank(cause, Layout(layout.name))
    return dtype, shape, list(kept.values())


def _are_equal(key: str, one: _Listed, other: _Listed, assembler: Assembler) -> bool:
    if isinstance(one, FileRange) and isinstance(other, FileRange):
        return _same_bytes(one.source.chunks(), other.source.chunks())
    if isinstance(one, FileRange) or isinstance(other, FileRange) or one[:2] != other[:2]:
        return False
    return _same_bytes(*(assembler.tensor(key, *listed).storage.chunks() for listed in (one, other)))


def _same_bytes(*streams: Iterator[bytes]) -> bool:
    pairs = zip_longest(*(rechunk(stream, CHUNK_BYTES) for stream in streams))
    return all(one == other for one, other in pairs)


def _doubts(ranks: int, differing: list[str]) -> Iterator[Change]:
    """What a folder that was saved without collectives cannot prove."""
    message = (
        f"took the files of {count(ranks, 'rank')} for the whole checkpoint, which does not record how many "
        "saved it. If there were more, what only they held is missing"
    )
    yield conversions.RANKS.change(message)
    if differing:
        message = (
            "kept the lowest rank's copy of values that differ between ranks, and left out the others. "
            "Unless each rank has its own, as of a random state, the folder mixes different saves"
        )
        yield conversions.LEFT_OUT.change(message, *differing)


def _disagreement(key: str, layout: Layout) -> JoinError:
    next_step = (
        "The folder may mix files from different saves. Keep those of one save, or use another checkpoint."
    )
    return JoinError(f"its ranks disagree about {key}", next_step, layout)


def _below(change: Change, key: str) -> Change:
    return replace(change, keys=tuple(f"{key}.{inner}" for inner in change.keys) or (key,))


def _listed(key: str, listing: Any, ranges: dict[Any, FileRange]) -> _Listed:
    if listing.name.endswith("BytesStorageMetadata"):
        return ranges.pop((key, None))
    entry = fields_of(listing.state)
    properties = entry["properties"].state
    dtype_record = properties[0] if isinstance(properties, tuple) else fields_of(properties)["dtype"]
    if is_like_a_dtype(name := name_of(dtype_record)) and name.removeprefix("torch.") not in DTYPES:
        raise UnreadableError(
            f"{key} has the type {name}, which ckptcompat does not know", "Upgrade ckptcompat."
        )
    dtype, shape = DTYPES[name.removeprefix("torch.")], checked_shape(entry["size"])
    if dtype.is_quantized:
        raise ValueError
    chunks = []
    for record in entry["chunks"]:
        offsets, sizes = (checked_shape(fields_of(record.state)[name]) for name in ("offsets", "sizes"))
        if all(sizes):
            chunks.append(Chunk(offsets, sizes, ranges.pop((key, offsets))))
    return dtype, shape, chunks


def _unflatten(root: dict[Any, Any], path: tuple[Any, ...], value: Any, budget: int) -> int:
    """Put a value back where it was before flattening. Returns how many entries that made."""
    if len(path) > limits.NESTING:
        raise limits.too_deep()
    node: Any = root
    made = 0
    for step, following in zip(path, (*path[1:], None), strict=True):
        if isinstance(node, list):
            made += max(checked_size(step) + 1 - len(node), 0)
            if made > budget:
                raise limits.too_many_values()
            node += [None] * (step + 1 - len(node))
        else:
            node.setdefault(step := checked_text(step), None)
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

"""Joins the safetensors files of ranks, whose headers say where each tile of a tensor starts."""

import math
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from ckptcompat.core import conversions
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.dtypes import DType
from ckptcompat.core.errors import JoinError, UnreadableError, damaged, errors_name_file
from ckptcompat.core.reports import Layout
from ckptcompat.core.text import count
from ckptcompat.core.tiles import Tile, covers, tiled
from ckptcompat.core.tree import Shape, StoredTensor, contiguous_stride
from ckptcompat.files.byte_source import ByteSource, FileStorage
from ckptcompat.formats import fingerprints
from ckptcompat.formats.candidate import Candidate
from ckptcompat.formats.indexes import as_corruption
from ckptcompat.formats.multi import last_rank
from ckptcompat.formats.pickles.storages import check_extent
from ckptcompat.formats.ranks import require_all, stranger
from ckptcompat.formats.single import safetensors, shard_marks

# How many of the tiles that follow one are searched for an overlap, only to name the rank at fault.
_NEIGHBOURS = 16


class ShardFile(NamedTuple):
    rank: int
    part: int
    parts: int
    name: str


@dataclass(slots=True)
class _Held:
    """A tile in its file. It is kept small, since ranks times tensors can be millions."""

    file: ShardFile
    source: ByteSource
    start: int
    dtype: DType
    offsets: Shape
    sizes: Shape

    def __call__(self) -> StoredTensor:
        data = self.source.window(self.start, math.prod(self.sizes) * self.dtype.itemsize)
        return StoredTensor(self.dtype, self.sizes, FileStorage(data), 0, contiguous_stride(self.sizes))


def join(candidate: Candidate, files: list[ShardFile]) -> Checkpoint | None:
    """None if they only have the names of shards, or one file is all there is to join."""
    if [file[:3] for file in files] == [(0, 1, 1)] and "/" not in files[0].name:
        return None
    whole, unmarked = Checkpoint(OrderedDict(), "safetensors-tiles", [fingerprints.DISTRIBUTED]), []
    held: dict[str, list[_Held]] = {}
    shared = cache(lambda shape: shape)
    for file in files:
        source = candidate.files.open_inside(candidate.folder, file.name)
        with errors_name_file(str(candidate.folder / file.name)):
            if not safetensors.recognises(source.head()):
                raise damaged(f"the shard of rank {file.rank} is no safetensors file")
            stored = safetensors.read_stored(source)
            if shard_marks.OFFSETS_KEY not in stored.annotations:
                unmarked.append(file)
                continue
            for key, offsets in shard_marks.offsets_of(stored).items():
                tensor, start = _tile_in(stored.root[key], key, offsets)
                tile = _Held(file, source, start, tensor.dtype, shared(offsets), shared(tensor.shape))
                held.setdefault(key, []).append(tile)
        whole.annotations |= {k: v for k, v in stored.annotations.items() if k not in shard_marks.KEYS}
        whole.conversions += stored.conversions
    if any(file.name == candidate.file_name for file in unmarked) or unmarked == files:
        return None

    layout = whole.layout = Layout(shard_marks.LAYOUT, files[-1].rank + 1)
    if unmarked:
        raise stranger(layout, {file.rank for file in unmarked}, f"{unmarked[0].name} has no offsets")
    _check_names(files, layout)
    splits = {}
    for key in sorted(held):
        whole.root[key], splits[key] = _tensor(key, held.pop(key), files, layout)
    ranks = count(files[-1].rank + 1, "rank")
    whole.conversions.append(conversions.JOIN.change(f"joined the safetensors shards of {ranks}"))
    present = {(file.rank, file.part) for file in files}
    whole.conversions += last_rank.doubts(splits, present, layout, last_rank.config_of(candidate))
    return whole


def _tile_in(tensor: Any, key: str, offsets: Shape) -> tuple[StoredTensor, int]:
    """The tensor, and where its data starts in the file."""
    if not (isinstance(tensor, StoredTensor) and isinstance(tensor.storage, FileStorage)):
        raise UnreadableError(f"{key} has a type that ckptcompat cannot join", "Upgrade ckptcompat.")
    if len(offsets) != len(tensor.shape):
        raise damaged(f"the offsets of {key} do not fit its shape")
    return tensor, tensor.storage.source.start


def _check_names(files: list[ShardFile], layout: Layout) -> None:
    parts = Counter(file.parts for file in files).most_common(1)[0][0]
    if others := [file for file in files if file.parts != parts or not 1 <= file.part <= parts]:
        raise stranger(layout, {x.rank for x in others}, f"{others[0].name} is not one of {parts} parts")
    if doubled := {rank for (rank, _), n in Counter(file[:2] for file in files).items() if n > 1}:
        raise stranger(layout, doubled, "two files have the same numbers")
    try:
        require_all(layout, {file.rank for file in files}, "shard")
    except JoinError as error:
        error.cause += last_rank.NUMBERING
        raise
    seen = {file.part for file in files}
    if len(seen) < parts:
        part = min(set(range(1, len(seen) + 2)) - seen)
        cause = f"it lacks part {part} of {parts} of every rank: there is no shard-*-model-{part:05}-of-*"
        raise JoinError(cause, last_rank.COPY_ALL, layout)


def _tensor(
    key: str, held: list[_Held], files: list[ShardFile], layout: Layout
) -> tuple[StoredTensor, last_rank.Split]:
    kinds = [(tile.dtype.name, len(tile.sizes), tile.file.part) for tile in held]
    usual = max(dict.fromkeys(kinds), key=Counter(kinds).__getitem__)
    if odd := {tile.file.rank for tile, kind in zip(held, kinds, strict=True) if kind != usual}:
        raise stranger(layout, odd, f"its {key} has another type, number of axes or file than the others'")
    # An empty tile starts where its tensor ends.
    shape = tuple(max(tile.offsets[axis] + tile.sizes[axis] for tile in held) for axis in range(usual[1]))
    with as_corruption(f"the shape of {key}"):
        check_extent(shape)
    filled = [tile for tile in held if all(tile.sizes)]
    tiles = [Tile(tile.offsets, tile.sizes, tile) for tile in filled]
    if pair := next(_overlaps(filled), None):
        first, second = sorted(tile.file.rank for tile in pair)
        raise stranger(layout, [second], f"it holds elements of {key} that rank {first} has too")
    if not covers(shape, tiles):
        raise _hole(key, shape, filled, usual[2], files, layout)
    ranks = len({tile.file.rank for tile in filled})
    first_tile = max((tile.sizes for tile in filled), default=shape)
    split = last_rank.Split(shape, first_tile, usual[2], ranks, _open_axes(shape, held))
    return tiled(held[0].dtype, shape, tiles, key), split


def _overlaps(held: list[_Held]) -> Iterator[tuple[_Held, _Held]]:
    ordered = sorted(held, key=lambda tile: tile.offsets)
    for index, one in enumerate(ordered):
        for other in ordered[index + 1 : index + 1 + _NEIGHBOURS]:
            if one.offsets and other.offsets[0] >= one.offsets[0] + one.sizes[0]:
                break
            axes = zip(one.offsets, one.sizes, other.offsets, other.sizes, strict=True)
            if all(a < b + m and b < a + n for a, n, b, m in axes):
                yield one, other


def _open_axes(shape: Shape, held: list[_Held]) -> dict[int, int]:
    """The axes that are cut into equal lengths, with that length. A shorter tile would show the end."""
    lengths = [{tile.sizes[axis] for tile in held} for axis in range(len(shape))]
    return {axis: min(n) for axis, n in enumerate(lengths) if len(n) == 1 and min(n) < shape[axis]}


def _hole(
    key: str, shape: Shape, filled: list[_Held], part: int, files: list[ShardFile], layout: Layout
) -> JoinError:
    numel = sum(math.prod(tile.sizes) for tile in filled)
    if numel >= math.prod(shape):
        return stranger(layout, {tile.file.rank for tile in filled}, f"the tiles of {key} overlap")
    sign = f"its ranks hold only {numel:,} of at least {math.prod(shape):,} elements of {key}"
    if lacking := {file.rank for file in files} - {file.rank for file in files if file.part == part}:
        return last_rank.lacks_part(lacking, part, sign, layout)
    return last_rank.lacks_last(f"{sign}, unless a file is of another save", layout)

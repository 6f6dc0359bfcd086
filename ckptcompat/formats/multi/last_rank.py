"""Looks for signs that the last ranks are missing from shards that record no whole shape and no world size.

Without them every tensor only ends early, so the signs come from how the tensors fit each other.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple

from ckptcompat.core import conversions, limits
from ckptcompat.core.errors import CheckpointError, JoinError
from ckptcompat.core.keys import join, layer_of, leaf_of
from ckptcompat.core.reports import Change, Layout
from ckptcompat.core.text import count
from ckptcompat.core.tree import Shape
from ckptcompat.formats.candidate import Candidate
from ckptcompat.formats.indexes import parse_json
from ckptcompat.formats.ranks import spell_ranks

NUMBERING = " (shard-00001 is rank 0)"
COPY_ALL = (
    "Copy the files of every node into this folder. If saving did not finish, use an earlier checkpoint. "
    "If you know that none is missing, load them into the model with torch's HuggingFaceStorageReader."
)
_STATISTICS = "running_mean", "running_var"
_TOKENS = re.compile(r"(^|\.)(embed_tokens|word_embeddings|wte)\.weight$")
# So many kinds of one layer are compared with each other.
_MOST_KINDS = 64
_NUMBERED = re.compile(r"(.*?\.|)(\d+)\.(.+)")


class Split(NamedTuple):
    """How one tensor was found."""

    shape: Shape
    # The shape of its largest tile.
    tile: Shape
    # The number of the file that holds it, in each rank.
    part: int
    # How many ranks hold any of it.
    ranks: int
    # The axes along which it may go on, with the length of a tile.
    open_axes: dict[int, int]


Splits = dict[str, Split]


def doubts(splits: Splits, files: set[tuple[int, int]], layout: Layout, config: Any) -> Iterator[Change]:
    """Refuse what shows a rank to be missing, and report the rest. `files` are pairs of rank and part."""
    world = layout.world_size or 0
    yield from _absent_parts(splits, files, layout)
    if (
        sign := _partial_mesh(splits, world)
        or _torn_batch_norm(splits)
        or _short_vocabulary(splits, config)
        or _narrow_norms(splits)
    ):
        raise lacks_last(sign, layout)
    for keys, oddity in (
        (_unread_outputs(splits), "no layer takes as many inputs as these have rows"),
        (_gaps_in_layers(splits), "it lacks these, which most layers of their kind have"),
        (_unlike_layers(splits), "these layers each lack what others of their kind have"),
        (_fewer_tiles(splits), "these have fewer tiles than their like in other layers"),
    ):
        if keys:
            message = f"rank {world} and any after it may be missing, since {oddity}"
            yield conversions.PIECE.change(message, *keys)
    message = (
        f"took the shards of {count(world, 'rank')} for all, since they record neither a world size nor "
        "whole shapes. If there were more, what only they held is missing"
    )
    if open_ended := [key for key, split in splits.items() if split.open_axes]:
        message += ", and these end early. Loading into a model would show it"
    yield conversions.RANKS.change(message, *open_ended)


def config_of(candidate: Candidate) -> Any:
    """The `config.json` beside the shards, if there is a sound one."""
    with suppress(CheckpointError, RecursionError, ValueError):
        source = candidate.files.open_inside(candidate.folder, "config.json")
        if source.size <= limits.JSON_BYTES:
            return parse_json(source.read_at(0, source.size))
    return None


def lacks_last(sign: str, layout: Layout) -> JoinError:
    rank = layout.world_size or 0
    cause = f"it lacks the shard of rank {rank} (shard-{rank + 1:05}), and any after it: {sign}"
    return JoinError(cause, COPY_ALL, Layout(layout.name, None, (rank,)))


def lacks_part(ranks: Collection[int], part: int, sign: str, layout: Layout) -> JoinError:
    cause = f"it lacks part {part} of {spell_ranks(ranks)}{NUMBERING}: {sign}"
    return JoinError(cause, COPY_ALL, replace(layout, missing_ranks=tuple(sorted(ranks))))


def _absent_parts(splits: Splits, files: set[tuple[int, int]], layout: Layout) -> Iterator[Change]:
    """A rank writes no file for a part of which it has nothing, as in a pipeline or among replicas."""
    world = layout.world_size or 0
    if not any(split.ranks == world > 1 for split in splits.values()):
        return
    holders = Counter(part for _, part in files)
    short = {k: s for k, s in splits.items() if holders[s.part] < world and (s.open_axes or s.ranks == 1)}
    for key, split in short.items():
        # A mesh's dimension divides the world, and only a few rows can run out before the ranks do.
        if (
            split.open_axes
            and split.ranks
            and world % split.ranks
            and min(split.open_axes.values()) * (world - split.ranks) >= world
        ):
            lacking = [rank for rank in range(world) if (rank, split.part) not in files]
            sign = f"only {split.ranks} of {world} ranks hold {key}"
            raise lacks_part(lacking, split.part, sign, layout)
    if short:
        message = "some ranks have no file for the part that holds these. If they had one, these end early"
        yield conversions.PIECE.change(message, *short)


def _partial_mesh(splits: Splits, world: int) -> str:
    """The ranks that share a tensor are a whole dimension of the mesh, unless its rows run out first."""
    widest = max((split.ranks for split in splits.values()), default=0)
    for key, split in splits.items() if widest and world % widest else ():
        cuts = [length for length, whole in zip(split.tile, split.shape, strict=True) if length < whole]
        if split.ranks == widest and min(cuts, default=0) >= world:
            return f"{key} is shared by {widest} ranks, and {world} is no multiple of that"
    return ""


def _torn_batch_norm(splits: Splits) -> str:
    """Buffers are not sharded, and each goes to any one rank."""
    for key in (key for key in splits if leaf_of(key) in _STATISTICS):
        mean, variance, weight = (join(layer_of(key), leaf) for leaf in (*_STATISTICS, "weight"))
        is_torchs = join(layer_of(key), "num_batches_tracked") in splits
        if is_torchs and (absent := [name for name in (mean, variance) if name not in splits]):
            return f"it has {key}, but no {absent[0]}"
        whole, scale = splits[key].shape, splits.get(weight)
        if scale and scale.open_axes and len(scale.shape) == len(whole) == 1 and scale.shape < whole:
            return f"{weight} has {scale.shape[0]:,} elements, but {key} has {whole[0]:,}"
    return ""


def _short_vocabulary(splits: Splits, config: Any) -> str:
    tables = [key for key, split in splits.items() if _TOKENS.search(key) and len(split.shape) == 2]
    match config, tables:
        case {"vocab_size": int(size)}, [key] if 0 in splits[key].open_axes:
            # A vocabulary that is padded, or has had tokens added, is off by less than a rank's share.
            if (rows := splits[key].shape[0]) + splits[key].open_axes[0] // 2 < size:
                return f"{key} has {rows:,} rows, but config.json has a vocab_size of {size:,}"
    return ""


def _narrow_norms(splits: Splits) -> str:
    """Some layer reads what a norm gives, and sharding by rows leaves that layer's columns whole."""
    norms = {k: s for k, s in splits.items() if leaf_of(k) == "weight" and len(s.shape) == 1}
    if len(norms) < 2 or not _are_all_unread(norms, splits):
        return ""
    key = next(iter(norms))
    return f"{key} has {norms[key].shape[0]:,} elements, and no layer takes the width of any norm"


def _unread_outputs(splits: Splits) -> list[str]:
    """The same for all layers. It is weaker, since layers side by side need not feed each other."""
    matrices = {key: split for key, split in splits.items() if len(split.shape) > 1}
    return list(matrices) if len(matrices) > 1 and _are_all_unread(matrices, splits) else []


def _are_all_unread(layers: Splits, splits: Splits) -> bool:
    """Whether all may have more rows, none has as many as any layer has columns, and some have fewer."""
    inputs = {split.shape[1] for split in splits.values() if len(split.shape) > 1}
    rows = {split.shape[0] for split in layers.values()}
    is_open = all(0 in split.open_axes for split in layers.values())
    return is_open and inputs.isdisjoint(rows) and min(rows) < max(inputs, default=0)


def _gaps_in_layers(splits: Splits) -> list[str]:
    """The unsharded tensors that are absent from a few of a list of layers with the same sharded ones."""
    layers: dict[tuple[str, str], tuple[set[str], set[str]]] = {}
    for key, split in splits.items():
        if found := _NUMBERED.fullmatch(key):
            layers.setdefault((found[1], found[2]), (set(), set()))[split.ranks == 1].add(found[3])
    kinds: dict[tuple[str, frozenset[str]], dict[str, set[str]]] = {}
    for (stem, number), (sharded, whole) in layers.items():
        if len(sharded) > 1:
            kinds.setdefault((stem, frozenset(sharded)), {})[f"{stem}{number}"] = whole
    gaps = []
    for alike in kinds.values():
        counts = Counter(name for whole in alike.values() for name in whole)
        usual = [name for name, layers_with in counts.items() if 2 * layers_with >= max(len(alike), 3)]
        gaps += [f"{layer}.{name}" for layer, whole in alike.items() for name in usual if name not in whole]
    return sorted(gaps)


def _unlike_layers(splits: Splits) -> list[str]:
    """Replicas take turns to save. Without one, a layer has `q` and `k`, and the next `q` and `v`."""
    members: dict[tuple[str, str], dict[str, set[str]]] = {}
    for found in map(_NUMBERED.fullmatch, splits):
        if found and not _NUMBERED.fullmatch(found[3]):
            child, _, rest = found[3].partition(".")
            layers = members.setdefault((found[1], child), {})
            layers.setdefault(f"{found[1]}{found[2]}.{child}", set()).add(rest)
    unlike: set[str] = set()
    for layers in members.values():
        kinds = {frozenset(names): layer for layer, names in layers.items()}
        for one, other in combinations(list(kinds)[:_MOST_KINDS], 2):
            if one & other and one - other and other - one:
                unlike |= {kinds[one], kinds[other]}
    return sorted(unlike)


def _fewer_tiles(splits: Splits) -> list[str]:
    """The matrices whose namesakes in other layers have more tiles of the same shape."""
    kinds = {
        key: (re.sub(r"\d+", "", key), split.tile) for key, split in splits.items() if len(split.shape) > 1
    }
    most: Counter[tuple[str, Shape]] = Counter()
    for key, kind in kinds.items():
        most[kind] = max(most[kind], splits[key].ranks)
    return [
        key for key, kind in kinds.items() if splits[key].ranks < most[kind] and min(kind[1]) >= most[kind]
    ]

"""Joins one set of files, a rank at a time. Of each rank it keeps only where its shares lie."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ckptcompat.core import conversions
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.errors import JoinError, UnreadableError
from ckptcompat.core.flat import FLAT_KEY, wrapped_layers
from ckptcompat.core.keys import leaf_of
from ckptcompat.core.parts import find_parts
from ckptcompat.core.reports import Layout
from ckptcompat.core.text import count, dotted
from ckptcompat.core.tree import Shape, StoredTensor, TreePath
from ckptcompat.formats import flat_shards, ranks
from ckptcompat.formats.candidate import Candidate
from ckptcompat.formats.cluster.rank_files import contents, likeness, names, optimizers, verdicts
from ckptcompat.formats.cluster.rank_files.arranging import Arrangement
from ckptcompat.formats.cluster.rank_files.gathering import Gathering
from ckptcompat.formats.cluster.rank_files.names import RankSet
from ckptcompat.formats.pickles.shares import Place, Share

_DIGITS = re.compile("[0-9]+")


def join(folder: Candidate, files: RankSet) -> Checkpoint:
    joiner = _Joiner(folder, files)
    try:
        return joiner.join()
    except JoinError as error:
        error.layout = error.layout or joiner.layout
        raise


class _Joiner:
    def __init__(self, folder: Candidate, files: RankSet) -> None:
        self.folder, self.files = folder, files
        self.layout = Layout("a file for each rank", files.world_size)
        self.world_size = files.world_size or max(files.ranks) + 1
        self.is_flat = False
        # The slice that each rank holds of whatever FSDP1 cuts. None once a rank shows no single one.
        self.slices: dict[int, int] | None = {}
        # Whether every file with an optimizer shows which rank wrote it.
        self.is_proved = True
        # By role and rank: the name that a file was written under, without its rank.
        self.origins: dict[str, dict[int, tuple[str, str]]] = {}

    def join(self) -> Checkpoint:
        self._count_ranks()
        first = self._read(0)
        arrangement = Arrangement(first)
        gathering = Gathering(arrangement.tree(first))
        gathering.add(0, gathering.root)
        for rank in range(1, self.world_size):
            gathering.add(rank, arrangement.tree(self._read(rank)))
        self._require_one_origin()

        whole = Checkpoint(gathering.root, "ranks", layout=self.layout)
        arrangement.include(whole, first)
        message = f"joined the files of {count(self.world_size, 'rank')} ({self.layout.name})"
        whole.conversions.insert(0, conversions.JOIN.change(message))
        # Optimizers come first: a wrong step explains why weights differ.
        sharding, lost = self._sharding(whole.root), []
        for path, by_rank in gathering.optimizers.items():
            if absent := set(range(self.world_size)) - by_rank.keys():
                raise ranks.stranger(self.layout, absent, f"it has no {dotted(path)} like that of rank 0")
            is_whole, changes = optimizers.join(path, by_rank, sharding)
            whole.conversions += changes
            lost += [] if is_whole else [path]
        whole.conversions += verdicts.judge(gathering, self.layout, self.world_size)
        gathering.fill(self.layout)
        for path in lost:
            _remove(whole.root, path)
        return whole

    def _count_ranks(self) -> None:
        """Settle the layout by the names and by the first file that there is, and refuse what is missing."""
        name = self.files.names[0]
        file = contents.read(self.folder, name)
        if found := contents.shares_in(file.root):
            self._check_rank(min(next(iter(self.files.files.values()))), name, file, found)
            stated = max(share.place.world_size for share in found)
            self.world_size = self.files.world_size or max(stated, self.world_size)
            self.is_flat = any(leaf_of(k) == FLAT_KEY for _, x in contents.weights_in(file.root) for k in x)
            kinds = " and ".join(sorted({f"{share.kind}s" for share in found}))
            kinds = "FSDP flat parameters" if self.is_flat else kinds
            self.layout = Layout(f"{kinds} saved by each rank", self.world_size)
            if not self.files.says_rank and len(self.files.names) > 1:  # Epochs would say rank 0 again.
                files = next(iter(self.files.files.values()))
                last = contents.read(self.folder, files[max(files)])
                self._check_rank(max(files), files[max(files)], last, contents.shares_in(last.root))
        for role, files in self.files.files.items():
            counted = replace(self.layout, world_size=self.world_size)
            with self._offering_weights(role):
                ranks.require_all(counted, files, f"{role.replace('_', ' ')} file".strip())

    @contextmanager
    def _offering_weights(self, role: str) -> Iterator[None]:
        """A lost or damaged file of training state need not cost the weights."""
        try:
            yield
        except UnreadableError as error:
            if role not in ("", "model") and (weights := self.files.files.get("model")):
                error.next_step += (
                    f" To take the weights alone, copy {weights[0]} and the same file of each other rank "
                    "into a new folder."
                )
            raise

    def _read(self, rank: int) -> dict[str, Checkpoint]:
        read, places = {}, set[Place]()
        for role, files in self.files.files.items():
            with self._offering_weights(role):
                file = read[role] = contents.read(self.folder, files[rank], keeps_records=rank == 0)
            found = contents.shares_in(file.root)
            if self.is_flat:
                _drop_views(file.root)
            places |= {share.place for share in found}
            is_proved = self._check_rank(rank, files[rank], file, found)
            if origin := _origin(files[rank], file.saved_as):
                self.origins.setdefault(role, {})[rank] = origin.pattern
            elif not is_proved and find_parts(file.root).optimizers:
                self.is_proved = False
        if (most := max((place.world_size for place in places), default=0)) > self.world_size:
            raise ranks.stranger(self.layout, [rank], f"it is one of at least {most} ranks")
        cuts = {place.cuts for place in places if place.cuts} or {((rank, self.world_size),)}
        if self.slices is not None and len(cuts) == 1 and len(cut := cuts.pop()) == 1:
            self.slices[rank] = cut[0][0]
        else:
            self.slices = None
        return read

    def _check_rank(self, rank: int, name: str, file: Checkpoint, found: list[Share]) -> bool:
        """Refuse a file that another rank wrote. Returns whether its shares say that this one did."""
        stated = {share.place.rank for share in found if share.place.rank is not None}
        origin = _origin(name, file.saved_as)
        is_renamed = origin is not None and origin.number != rank
        if others := stated - {rank}:
            if not (self.files.says_rank or is_renamed):  # The number counts something else.
                raise flat_shards.fsdp_refusal()
            raise ranks.stranger(self.layout, [rank], f"{name} was written by rank {min(others)}")
        # Shares outrank a name, which may have had a rank within its node.
        if is_renamed and not stated:
            raise ranks.stranger(self.layout, [rank], f"{name} was written as {file.saved_as}")
        return bool(stated)

    def _require_one_origin(self) -> None:
        for origins in self.origins.values():
            ((usual, _),) = Counter(origins.values()).most_common(1)
            if odd := [rank for rank, origin in origins.items() if origin != usual]:
                raise ranks.stranger(self.layout, odd, f"it was written as {'*'.join(origins[odd[0]])}")

    def _sharding(self, root: Any) -> optimizers.Sharding:
        weights = [node for _, node in contents.weights_in(root)]
        is_sharded = any(share.place.cuts for share in contents.shares_in(weights))
        shapes = None if self.is_flat else [_parameter_shapes(node) for node in weights]
        tensors = (tensor for node in weights for tensor in contents.floats_in(node).values())
        whole = {tensor.shape for tensor in tensors if not isinstance(tensor, Share)}
        shows_units = is_sharded and any(map(wrapped_layers, weights))
        return optimizers.Sharding(
            self.layout, shapes, whole, is_sharded, self.slices, self.is_proved, shows_units
        )


def _origin(name: str, saved_as: str) -> names.RankName | None:
    """The name that `torch.save` recorded, if that is of the same kind as the file's own."""
    stem, saved = names.stem_of(name), names.stem_of(saved_as)
    return names.parse(saved) if _DIGITS.sub("#", stem) == _DIGITS.sub("#", saved) else None


def _drop_views(root: Any) -> None:
    """With `use_orig_params`, FSDP saves the rank's slice of each flat parameter again under other names."""
    for _, node in find_parts(root).state_dicts:
        flat = {part.storage for share in contents.shares_in(node) for part in share.parts}
        for key, value in list(node.items()):
            if isinstance(value, StoredTensor) and (value.shape == (0,) or value.storage in flat):
                del node[key]


def _parameter_shapes(weights: dict[str, Any]) -> list[Shape]:
    tensors = {key: v for key, v in contents.floats_in(weights).items() if not likeness.is_statistic(key)}
    # FSDP shards every parameter, and no buffer.
    parameters = [v for v in tensors.values() if isinstance(v, Share)] or tensors.values()
    return list({tensor.identity: tensor.shape for tensor in parameters}.values())


def _remove(root: Any, path: TreePath) -> None:
    """Take an optimizer out. In a list it leaves an empty dict, so that the others keep their places."""
    holder = root
    for key in path[:-1]:
        holder = holder[key]
    if isinstance(holder, dict):
        del holder[path[-1]]
    else:
        holder[path[-1]].clear()

"""The files of a distributed checkpoint: which rank wrote each, and where in them a value lies."""

import os
import re
from typing import Any

from ckptcompat.core import limits
from ckptcompat.core.errors import JoinError, UnreadableError, errors_name_file
from ckptcompat.core.reports import Layout
from ckptcompat.files.byte_source import ByteSource
from ckptcompat.formats.candidate import Candidate
from ckptcompat.formats.multi.assembly import FileRange
from ckptcompat.formats.pickles.records import fields_of, pairs_of
from ckptcompat.formats.pickles.storages import checked_shape, is_size
from ckptcompat.formats.ranks import spell_ranks

INDEX = ".metadata"
_LAYOUT = "torch.distributed.checkpoint"


class RankFiles:
    def __init__(self, candidate: Candidate) -> None:
        self._candidate = candidate
        self._opened: dict[str, tuple[str, ByteSource]] = {}
        # Those that an index is known to come from, or to refer to.
        self._ranks: set[int] = set()

    def indexes(self) -> list[str]:
        """The one index, which torch prefers too; or else that of every rank up to the last with any file."""
        names = self._candidate.names
        if INDEX in names:
            return [INDEX]
        if not (present := set(filter(is_index, names))):
            next_step = (
                "Saving did not finish, or copying skipped that hidden file. Copy the whole folder again."
            )
            raise JoinError("this distributed checkpoint lacks its .metadata", next_step, Layout(_LAYOUT))
        indexes = [f"__{rank}{INDEX}" for rank in range(min(self._last_rank() + 1, limits.RANKS))]
        self._ranks.update(range(len(indexes)))
        if missing := tuple(rank for rank, name in enumerate(indexes) if name not in present):
            cause = f"this distributed checkpoint lacks {indexes[missing[0]]}, the index of rank {missing[0]}"
            raise missing_rank(cause, Layout(_LAYOUT, self.layout().world_size, missing))
        if self._last_rank() >= limits.RANKS:
            raise limits.exceeded("ranks", limits.RANKS)
        return indexes

    def ranges(self, storage_data: Any) -> dict[Any, FileRange]:
        """Where each value or chunk is stored, by its key and offsets."""
        entries = [(fields_of(index.state), fields_of(info.state)) for index, info in pairs_of(storage_data)]
        self._require({checked_text(info["relative_path"]) for _, info in entries})
        ranges = {}
        for index, info in entries:
            if info.get("transform_descriptors"):
                raise UnreadableError(
                    "its data is compressed by an extension", "Save it without `_extensions`."
                )
            path, file = self._opened[info["relative_path"]]
            where = FileRange(path, file, checked_size(info["offset"]), checked_size(info["length"]))
            with errors_name_file(path):
                file.window(where.start, where.length)
            offsets = index.get("offset")
            ranges[checked_text(index["fqn"]), None if offsets is None else checked_shape(offsets)] = where
        return ranges

    def layout(self) -> Layout:
        """A later file that no index names may be of a rank with nothing to save, or of an earlier run."""
        last = max(self._ranks, default=-1)
        return Layout(_LAYOUT, last + 1 if last >= max(self._last_rank(), 0) else None)

    def _last_rank(self) -> int:
        return max((rank_of(name) or 0 for name in self._candidate.names), default=0)

    def _require(self, names: set[str]) -> None:
        folder, ranks = self._candidate.folder, {name: rank_of(name) for name in sorted(names)}
        self._ranks.update(rank for rank in ranks.values() if rank is not None)
        lost = {n: r for n, r in ranks.items() if r is not None and not os.path.lexists(folder / n)}
        if missing := tuple(sorted(set(lost.values()))):
            cause = f"the shard {min(lost)!r} is missing, so it lacks data of {spell_ranks(missing)}"
            raise missing_rank(cause, Layout(_LAYOUT, self.layout().world_size, missing))
        for name in (name for name in ranks if name not in self._opened):
            with errors_name_file(path := str(folder / name)):
                self._opened[name] = path, self._candidate.files.open_inside(folder, name)


def is_index(name: str) -> bool:
    return name == INDEX or (name.endswith(INDEX) and name == f"__{rank_of(name)}{INDEX}")


def rank_of(name: str) -> int | None:
    """The rank that wrote a file, by its name."""
    found = re.fullmatch(r"__([0-9]{1,9})(_[0-9]{1,9}\.distcp|\.metadata(\.tmp)?)", name)
    return int(found[1]) if found else None


def missing_rank(cause: str, layout: Layout) -> JoinError:
    next_step = (
        "Copy the files of every rank into this folder. If one did not finish, use an earlier checkpoint."
    )
    return JoinError(cause, next_step, layout)


def checked_text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return str(value)


def checked_size(value: Any) -> int:
    if not is_size(value):
        raise ValueError
    return int(value)

"""Checks a source before ranks read their parts of it.

A CRC covers a whole record. So of the ranks that read from one, a single one checks it for all.
"""

import hashlib
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from ckptcompat.core.boxes import Box, cut, storages_in
from ckptcompat.core.errors import UsageError
from ckptcompat.core.tree import Storage, StoredTensor, Tensor
from ckptcompat.models.sharding.ranks import Ranks
from ckptcompat.tensors.blocks import bytes_of
from ckptcompat.tensors.bridge import BorrowedTensor
from ckptcompat.tensors.lazy import values

_SAMPLE = 256


class Share(NamedTuple):
    """A tensor of the source, this rank's box of it, and the ranks among which it is divided."""

    whole: Tensor
    box: Box
    members: tuple[int, ...]


def part_of(whole: Tensor, box: Box) -> Tensor:
    if isinstance(whole, StoredTensor):
        return cut(whole, box)
    assert isinstance(whole, BorrowedTensor)
    return BorrowedTensor.of(whole.value.detach()[tuple(slice(span.start, span.stop) for span in box)])


def check(ranks: Ranks, step: str, files: Hashable, shares: Mapping[str, Share]) -> None:
    """`files` is equal for ranks that read the very same ones. A copy on another disk has its own damage."""
    needed = dict(_sources(shares))
    told = ranks.exchange(step, (files, {name: source.nbytes for name, source in needed.items()}))
    alike = {rank: sizes for rank, (theirs, sizes) in told.items() if theirs == files}
    for name, rank in _checkers(alike).items():
        if rank == ranks.own:
            needed[name].check()
    ranks.exchange("checked")
    for source in needed.values():
        source.trust()
    if not ranks.is_alone:
        _compare(ranks, shares)


def _sources(shares: Mapping[str, Share]) -> Iterator[tuple[Hashable, Storage]]:
    """What this rank reads from, under names that mean the same to the others."""
    first: dict[Storage, Hashable] = {}
    for key, (whole, box, members) in shares.items():
        if not isinstance(whole, StoredTensor):
            continue
        for tile, storage in (storages_in(whole, box) | storages_in(whole, _sampled(whole))).items():
            for index, source in enumerate(storage.sources()):
                name = members[0], key, tile, index
                # Tensors may share a record. Ranks agree on the first to use it, unless they see other tiles.
                yield first.setdefault(source, name) if tile is None else name, source


def _checkers(needs: Mapping[int, Mapping[Hashable, int]]) -> dict[Hashable, int]:
    """Gives each source, the largest first, to that one of its readers which has the least to check."""
    readers: dict[tuple[Hashable, int], list[int]] = {}
    for rank, sizes in needs.items():
        for source in sizes.items():
            readers.setdefault(source, []).append(rank)
    load: Counter[int] = Counter()
    checkers = {}
    for (name, nbytes), ranks in sorted(readers.items(), key=lambda item: -item[0][1]):
        checkers[name] = rank = min(ranks, key=load.__getitem__)
        load[rank] += nbytes
    return checkers


def _sampled(whole: Tensor) -> Box:
    """The start of its middle row. The first is often padding, which no training changes."""
    box = [range(length)[length // 2 :][:1] for length in whole.shape[:-1]]
    return *box, *(range(length)[:_SAMPLE] for length in whole.shape[-1:])


def _compare(ranks: Ranks, shares: Mapping[str, Share]) -> None:
    """Refuse to put a model together from the shards of different checkpoints."""
    digests = {members: hashlib.sha256() for _, _, members in shares.values()}
    for key, (whole, _, members) in sorted(shares.items()):
        digests[members].update(repr((key, whole.dtype.name, whole.shape)).encode())
        digests[members].update(bytes_of(values(part_of(whole, _sampled(whole)))))
    told = ranks.exchange("samples", {members: digest.digest() for members, digest in digests.items()})
    for rank, theirs in told.items():
        for members, digest in theirs.items():
            for other in members:
                if other in told and told[other].get(members) != digest:
                    cause = f"ranks {rank} and {other} were given different checkpoints"
                    next_step = "Give every rank the same whole checkpoint, with the same options."
                    raise UsageError(cause, next_step)

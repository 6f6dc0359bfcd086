"""What all layouts share: reading one rank's file, and refusing a rank by its number."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from ckptcompat.core import limits
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.errors import JoinError, errors_name_file
from ckptcompat.core.reports import Layout
from ckptcompat.formats.candidate import Candidate

MIXED_SAVES = "The folder mixes files of different ranks or saves. Copy it again, or use another checkpoint."


class Digest(bytes):
    """Stands for a fact that is too long to keep for every rank, or to print."""


def digest(text: str) -> Digest:
    return Digest(hashlib.sha256(text.encode(errors="replace")).digest())


def read_file(candidate: Candidate, folder: Path, name: str) -> Checkpoint:
    """One file below `folder`, as it is."""
    source = candidate.files.open_inside(folder, name)
    with errors_name_file(str(folder / name)):
        return candidate.read_part(source)


def spell_ranks(ranks: Iterable[int]) -> str:
    """Such as `rank 3`, or `ranks 0, 8-15`."""
    ranks = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda x: x[1] - x[0])]
    spelled = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(spelled[:12])}{' and more' * (len(runs) > 12)}"


def require_all(layout: Layout, present: Collection[int], what: str) -> None:
    """Refuse unless `present` are exactly the layout's ranks. `what` is a kind of file."""
    assert layout.world_size is not None
    if layout.world_size > limits.RANKS:
        raise limits.exceeded("ranks", limits.RANKS)
    if missing := tuple(rank for rank in range(layout.world_size) if rank not in present):
        raise JoinError(
            f"it was saved by {layout.world_size} ranks, and lacks the {what} of {spell_ranks(missing)}",
            "Copy the files of every node into this folder. If saving did not finish, use an earlier one.",
            replace(layout, missing_ranks=missing),
        )
    if extra := [rank for rank in present if rank >= layout.world_size]:
        raise stranger(layout, extra, f"only {layout.world_size} ranks saved this checkpoint")


def require_alike(layout: Layout, facts: Sequence[Mapping[str, object]]) -> None:
    """Refuse the ranks that differ from most in a fact, such as their `step`. `facts` are in rank order."""
    for name in facts[0]:
        values = ["not recorded" if own[name] is None else repr(own[name]) for own in facts]
        usual = values.index(Counter(values).most_common(1)[0][0])
        if odd := [rank for rank, value in enumerate(values) if value != values[usual]]:
            reason = f"its {name} is {values[odd[0]][:80]}, but that of rank {usual} is {values[usual][:80]}"
            if isinstance(facts[usual][name], Digest):
                reason = f"its {name} is not that of rank {usual}"
            raise stranger(layout, odd, reason)


def stranger(layout: Layout, ranks: Iterable[int], reason: str) -> JoinError:
    """The refusal of a file that is doubled, stale, or of another run."""
    return JoinError(
        f"what it has for {spell_ranks(ranks)} does not belong with the rest: {reason}",
        MIXED_SAVES,
        layout,
    )

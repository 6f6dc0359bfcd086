"""Finds groups whose layers changed places. A script that loops over the layers now lists them otherwise."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

from ckptcompat.core.keys import layer_of
from ckptcompat.engine.optimizers.matching import GroupMatch, candidates_of
from ckptcompat.engine.optimizers.parameters import OldParameter

Places = Mapping[OldParameter, int]


class _Span(NamedTuple):
    old_first: int
    old_last: int
    new_first: int
    new_last: int
    group: GroupMatch
    first: OldParameter


def misplaced_groups(groups: list[GroupMatch], old: Places, new: Places) -> list[OldParameter]:
    """The first parameter of each group that the new optimizer may have in another place."""
    if len(groups) > 1 and not groups[0].live and any(group.resolved is None for group in groups):
        candidates = candidates_of(entry for group in groups for entry in group.entries)
        kept = sorted((parameter for parameter in candidates if parameter in new), key=old.__getitem__)
        moves = zip(kept, sorted(kept, key=new.__getitem__), strict=True)
        return [a for a, b in moves if layer_of(a.old_key) != layer_of(b.old_key)]
    spans = []
    for group in groups:
        if members := [parameter for parameter in group.resolved or () if parameter in new]:
            before, after = [old[p] for p in members], [new[p] for p in members]
            spans.append(_Span(min(before), max(before), min(after), max(after), group, members[0]))
    if not _has_crossing(spans):
        return []
    by_old, by_new = sorted(spans, key=lambda s: s.old_first), sorted(spans, key=lambda s: s.new_first)
    pairs = [(one, other) for one, other in zip(by_old, by_new, strict=True) if one is not other]
    # Live groups are checked by their names or their shapes, if these differ.
    is_told = all(group.is_named for group in groups) or not all(
        _could_be(b.group, a.group) for a, b in pairs
    )
    return [] if groups[0].live and is_told else [one.first for one, _ in pairs]


def _could_be(saved: GroupMatch, other: GroupMatch) -> bool:
    """Whether a saved group has the size and the shapes to be for another one's parameters."""
    shapes = Counter(parameter.old_shape for parameter in other.resolved or ())
    return (
        len(saved.entries) == shapes.total() and Counter(x for x in saved.shapes if x is not None) <= shapes
    )


def _has_crossing(spans: list[_Span]) -> bool:
    """Whether one group lay wholly before another, and now lies wholly behind it.

    Groups that interleave, as weights and biases do, were not made by a loop over the layers.
    """
    by_end = sorted(spans, key=lambda span: span.old_last)
    ends, latest = [span.old_last for span in by_end], [-1, *accumulate((s.new_first for s in by_end), max)]
    return any(latest[bisect_left(ends, span.old_first)] > span.new_last for span in spans)

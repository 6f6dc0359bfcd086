"""Narrows the report of a load to what the live objects receive."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ckptcompat.core import conversions
from ckptcompat.core.keys import EXTRA_STATE
from ckptcompat.core.reports import Change, Grade
from ckptcompat.core.text import is_within


def received(changes: Iterable[Change], weights: str, training: list[str]) -> Iterator[Change]:
    """`weights` is the path of the loaded state dict, and `training` has the other states' paths."""
    places = [weights, *training]
    for change in changes:
        if not change.rule.startswith("read/"):
            if not change.path or is_within(change.path, places):
                yield change
            continue
        if change.rule == conversions.CODE.id:  # It is never a weight.
            continue
        keys = [key for key in change.keys if is_within(key, places)]
        if change.rule in conversions.RETYPING and change.grade is not Grade.EXACT:
            # These are given back as they were saved. Whatever cannot be has a change of its own.
            keys = [key for key in keys if EXTRA_STATE not in key and not is_within(key, training)]
            if not change.keys and weights and change.rule != conversions.MODULE.id:
                continue  # An object around the state dict.
            if change.rule == conversions.PLAIN.id:  # An array makes as good a weight as a tensor.
                change = replace(change, grade=Grade.EXACT)
        if keys or not change.keys:
            yield replace(change, keys=tuple(keys))

"""What a merge does to tied tensors.

In training, a LoRA update or a saved module changes one name of a tied tensor and not the others. So to
compute what was trained, the merged weights must part there. PEFT's own merge adds an update to all of them.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from ckptcompat.core.tree import StoredTensor
from ckptcompat.pipeline.adapter.updates import Update, same_values


class Recipe(NamedTuple):
    """What one key of the result is made of."""

    start: StoredTensor
    update: Update | None = None

    def equals(self, other: "Recipe") -> bool:
        mine, theirs = self.update, other.update
        return (mine.equals(theirs) if mine and theirs else mine is theirs) and same_values(
            self.start, other.start
        )


def tied_groups(weights: Mapping[str, Any], model_ties: Mapping[str, Hashable]) -> list[list[str]]:
    """Each dense tensor's keys, by the model where it has them, and otherwise by the file."""
    groups: dict[Hashable, list[str]] = {}
    labels: dict[Hashable, Hashable] = {}
    for key, value in weights.items():
        if isinstance(value, StoredTensor):
            own = value.identity if value.numel else key
            groups.setdefault(labels.setdefault(own, model_ties.get(key, own)), []).append(key)
    return list(groups.values())


def alike(keys: Iterable[str], recipes: Mapping[str, Recipe]) -> list[list[str]]:
    """The keys in the sets that stay tied, since they are made of the same."""
    sets: list[list[str]] = []
    for key in keys:
        if found := next((each for each in sets if recipes[each[0]].equals(recipes[key])), None):
            found.append(key)
        else:
            sets.append([key])
    return sets

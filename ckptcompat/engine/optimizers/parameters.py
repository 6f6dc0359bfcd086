"""The parameters of a state dict before the rules, and what became of each."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ckptcompat.core.keys import layer_of, leaf_of
from ckptcompat.core.tree import Shape, Tensor
from ckptcompat.engine.draft import DictDraft
from ckptcompat.transforms.lineage import NEW, Lineage

T = TypeVar("T")

_BUFFERS = frozenset({"running_mean", "running_var", "_u", "_v"})


@dataclass(eq=False)
class OldParameter:
    """A parameter as the file has it."""

    draft: DictDraft
    old_key: str
    old_shape: Shape
    # None if a rule dropped it, or made other tensors of it.
    new_key: str | None
    new_shape: Shape
    # The rule that touched it.
    rule: str
    # All its names in the file, of which a tied one has several.
    old_keys: list[str] = field(default_factory=list)


@dataclass(eq=False)
class NewParameter:
    """A parameter after the rules."""

    key: str
    shape: Shape
    lineage: Lineage
    origins: list[OldParameter]


@dataclass(eq=False)
class ParameterMap:
    """The parameters of one state dict, before and after the rules."""

    draft: DictDraft
    # In the order of the file's keys.
    before: list[OldParameter]
    # In the order that a new optimizer will have them.
    after: list[NewParameter]
    # Where the model has each of its keys. Tied keys share one place.
    position: dict[str, int]
    # Those that the model's own hooks take under other names, and whether their places can be the same.
    unnamed: list[OldParameter] = field(default_factory=list)
    is_in_step: bool = True

    @classmethod
    def of(cls, draft: DictDraft) -> ParameterMap:
        expected = draft.model.entries if draft.model else {}
        by_key = _old_parameters(draft)
        before, after = list(dict.fromkeys(by_key.values())), _new_parameters(draft, by_key)
        first_of_tie = {e.tie: key for key, e in reversed(list(expected.items())) if e.is_parameter}
        order = {key: index for index, key in enumerate(expected)}
        position = {key: order[first_of_tie.get(entry.tie, key)] for key, entry in expected.items()}
        if unnamed := [p for p in before if p.new_key in draft.for_hooks and p.new_key not in expected]:
            keys = sorted(first_of_tie.values(), key=order.__getitem__)
            is_alike = (new.key == k or new.key not in expected for new, k in zip(after, keys, strict=True))
            return cls(draft, before, after, position, unnamed, len(keys) == len(after) and all(is_alike))
        if expected and all(new.key in expected for new in after):
            by_position = {position[s.key]: s for s in reversed(after)}  # A shared layer counts once.
            after = [s for s in after if by_position[position[s.key]] is s]
            used = {origin for new in after for origin in new.origins}
            gone = [parameter for parameter in before if parameter not in used]
            unfilled = (key for key in first_of_tie.values() if position[key] not in by_position)
            after += [_fresh(key, expected[key].shape or (), gone) for key in unfilled]
        return cls(draft, before, sorted_among(after, lambda new: position.get(new.key)), position)

    @property
    def shapes(self) -> list[Shape]:
        """Of every parameter that the old model may have had, whether or not it was saved."""
        return [p.old_shape for p in self.before] + [new.shape for new in self.after if not new.origins]

    @property
    def is_unchanged(self) -> bool:
        """Whether state that goes by position fits as it is."""
        kept = [new.origins[0] if new.lineage.is_direct else None for new in self.after]
        return (
            kept == self.before and not self.unnamed and all(p.new_shape == p.old_shape for p in self.before)
        )

    def added(self) -> list[NewParameter]:
        """The parameters that only the model has, and that an optimizer over all the others would get."""
        expected = self.draft.model.entries if self.draft.model else {}
        frozen = {key for key, entry in expected.items() if entry.is_frozen}
        # Adapters are saved without their frozen base, which was never in the optimizer.
        if any(new.origins and new.key in frozen for new in self.after):
            frozen = set()
        return [new for new in self.after if not new.origins and new.key not in frozen]


def sorted_among(
    items: list[T], rank: Callable[[T], int | None], scope: Callable[[T], Hashable] = lambda _: None
) -> list[T]:
    """Sort the items of each scope among their own places. An item without a rank stays put."""
    places: dict[Hashable, list[tuple[int, int]]] = {}
    for index, item in enumerate(items):
        if (found := rank(item)) is not None:
            places.setdefault(scope(item), []).append((found, index))
    result = list(items)
    for ranked in places.values():
        for (_, place), (_, index) in zip(ranked, sorted(ranked), strict=True):
            result[place] = items[index]
    return result


def _new_parameters(draft: DictDraft, by_key: dict[str, OldParameter]) -> list[NewParameter]:
    after = []
    for key, value in draft.entries.items():
        lineage = draft.lineage(key)
        origins = [by_key[origin] for origin in lineage.origins if origin in by_key]
        if origins and key not in draft.left_over and (origins[0].new_key == key or not lineage.is_direct):
            after.append(NewParameter(key, value.shape, lineage, origins))
    return after


def _fresh(key: str, shape: Shape, gone: list[OldParameter]) -> NewParameter:
    """A parameter that the file does not fill. It takes the place of a dropped one of its name."""
    end = f".{key}"
    namesakes = [p for p in gone if f".{p.old_key}".endswith(end) or end.endswith(f".{p.old_key}")]
    return NewParameter(key, shape, NEW, namesakes[:1] if len(namesakes) == 1 else [])


def _old_parameters(draft: DictDraft) -> dict[str, OldParameter]:
    """The entries that may be parameters, in their order in the file. Tied keys share one."""
    expected = draft.model.entries if draft.model else {}
    lineages = {key: draft.lineage(key) for key in draft.entries if key not in draft.left_over}
    new_keys = {lineage.origins[0]: key for key, lineage in lineages.items() if lineage.is_direct}
    rules = {key: change.rule for change in draft.changes if change.applied for key in change.keys}
    last_rule = next((change.rule for change in reversed(draft.changes) if change.applied), "")
    found: dict[Any, OldParameter] = {}
    by_key = {}
    for key, tensor in draft.node.items():
        if not isinstance(tensor, Tensor) or not (tensor.dtype.is_floating or tensor.dtype.is_complex):
            continue
        new_key = new_keys.get(key)
        entry = expected.get(new_key) if new_key else None
        if entry.is_parameter if entry else not _looks_like_a_buffer(key, draft.node):
            shape = getattr(draft.entries[new_key], "shape", tensor.shape) if new_key else tensor.shape
            rule = rules.get(new_key or key) or _rule_for_the_end_of(key, rules) or last_rule
            parameter = OldParameter(draft, key, tensor.shape, new_key, shape, rule)
            kept = by_key[key] = found.setdefault(tensor.identity, parameter)
            kept.old_keys.append(key)
            if kept.new_key is None and new_key:  # Dropping one name of a tied tensor leaves the parameter.
                kept.new_key, kept.new_shape = new_key, shape
    return by_key


def _rule_for_the_end_of(key: str, rules: dict[str, str]) -> str | None:
    """The rule that touched a key after the wrappers that it had in the file were removed."""
    segments = key.split(".")
    ends = (".".join(segments[start:]) for start in range(1, min(len(segments), 4)))
    return next((rules[end] for end in ends if end in rules), None)


def _looks_like_a_buffer(key: str, node: dict[str, Any]) -> bool:
    stem, _, suffix = key.rpartition("_")
    is_of_hook = f"{key}_orig" in node or (suffix in ("u", "v", "mask") and f"{stem}_orig" in node)
    is_of_1_9 = leaf_of(key) in ("u", "v") and f"{layer_of(layer_of(key))}.original" in node
    return leaf_of(key) in _BUFFERS or is_of_hook or is_of_1_9

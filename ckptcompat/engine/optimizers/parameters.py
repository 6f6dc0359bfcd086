"""The parameters of a state dict before the rules, and what became of each."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ckptcompat.core.keys import layer_of, leaf_of
from ckptcompat.core.tree import Shape, Tensor
from ckptcompat.engine.draft import DictDraft
from ckptcompat.transforms.lineage import NEW, Lineage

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


@dataclass(eq=False)
class NewParameter:
    """A parameter after the rules."""

    key: str
    shape: Shape
    lineage: Lineage
    origins: list[OldParameter]


@dataclass
class ParameterMap:
    """The parameters of one state dict, before and after the rules."""

    before: list[OldParameter]
    # In the order that a new optimizer will have them.
    after: list[NewParameter] = field(default_factory=list)
    # The model's order, where the file's may differ from it only because its keys were shuffled.
    doubtful_order: dict[str, int] = field(default_factory=dict)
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
            return cls(before, after, {}, unnamed, is_in_step=len(keys) == len(after) and all(is_alike))
        if not expected or not all(new.key in expected for new in after):
            return cls(before, after, position)

        by_position = {position[s.key]: s for s in reversed(after)}  # A shared layer counts once.
        after = [s for s in after if by_position[position[s.key]] is s]
        used = {origin for new in after for origin in new.origins}
        gone = [parameter for parameter in before if parameter not in used]
        unfilled = (key for key in first_of_tie.values() if position[key] not in by_position)
        added = [_fresh(key, expected[key].shape or (), gone) for key in unfilled]
        if _is_in_saved_order(draft.node):
            return cls(before, sorted(after + added, key=lambda s: position[s.key]))
        for new in added:
            later = (index for index, s in enumerate(after) if position[s.key] > position[new.key])
            after.insert(next(later, len(after)), new)
        return cls(before, after, position)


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


def _is_in_saved_order(node: dict[str, Any]) -> bool:
    """Whether `_metadata`, which lists the layers in the old model's order, vouches for that of the keys."""
    metadata = getattr(node, "_metadata", None)
    positions = {layer: index for index, layer in enumerate(metadata)} if isinstance(metadata, dict) else {}
    order = [positions.get(layer_of(key), -1) for key in node]
    return -1 not in order and order == sorted(order)

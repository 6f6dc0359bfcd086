"""The parameters of a state dict before the rules, and what became of each."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ckptcompat.core.keys import layer_of, leaf_of
from ckptcompat.core.tree import Shape, Tensor
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.weights.phases import MigratedDict
from ckptcompat.transforms.lineage import NEW, Lineage

_BUFFERS = frozenset({"running_mean", "running_var", "_u", "_v"})


@dataclass(eq=False)
class Parameter:
    section: DictDraft
    old_key: str
    old_shape: Shape
    # None if a rule dropped it, or made other tensors of it.
    new_key: str | None
    new_shape: Shape
    # The rule that touched it.
    rule: str


@dataclass(eq=False)
class Successor:
    """A parameter after the rules."""

    key: str
    shape: Shape
    lineage: Lineage
    origins: list[Parameter]


@dataclass
class Model:
    parameters: list[Parameter]
    # In the order that a new optimizer will have them.
    successors: list[Successor] = field(default_factory=list)
    # The model's order, where the file's may differ from it only because its keys were shuffled.
    doubtful_order: dict[str, int] = field(default_factory=dict)
    # Those that the model's own hooks take under other names, and whether their places can be the same.
    unnamed: list[Parameter] = field(default_factory=list)
    is_in_step: bool = True

    @classmethod
    def of(cls, done: MigratedDict) -> Model:
        slots = done.target.slots if done.target else {}
        by_key = _parameters(done)
        parameters, successors = list(dict.fromkeys(by_key.values())), _successors(done, by_key)
        first_of_tie = {slot.tie: key for key, slot in reversed(list(slots.items())) if slot.is_parameter}
        order = {key: index for index, key in enumerate(slots)}
        position = {key: order[first_of_tie.get(slot.tie, key)] for key, slot in slots.items()}
        if unnamed := [p for p in parameters if p.new_key in done.for_hooks and p.new_key not in slots]:
            keys = sorted(first_of_tie.values(), key=order.__getitem__)
            pairs = zip(successors, keys, strict=False)
            is_in_step = len(keys) == len(successors) and all(
                s.key == k or s.key not in slots for s, k in pairs
            )
            return cls(parameters, successors, {}, unnamed, is_in_step)
        if not slots or not all(successor.key in slots for successor in successors):
            return cls(parameters, successors, position)

        by_position = {position[s.key]: s for s in reversed(successors)}  # A shared layer counts once.
        successors = [s for s in successors if by_position[position[s.key]] is s]
        used = {origin for successor in successors for origin in successor.origins}
        gone = [parameter for parameter in parameters if parameter not in used]
        added = [
            _fresh(key, slots[key].shape or (), gone)
            for key in first_of_tie.values()
            if position[key] not in by_position
        ]
        if _is_in_saved_order(done.section.node):
            return cls(parameters, sorted(successors + added, key=lambda s: position[s.key]))
        for new in added:
            later = (index for index, s in enumerate(successors) if position[s.key] > position[new.key])
            successors.insert(next(later, len(successors)), new)
        return cls(parameters, successors, position)


def _successors(done: MigratedDict, by_key: dict[str, Parameter]) -> list[Successor]:
    successors = []
    for key, value in done.section.entries.items():
        lineage = done.section.lineage(key)
        origins = [by_key[origin] for origin in lineage.origins if origin in by_key]
        if origins and key not in done.left_over and (origins[0].new_key == key or not lineage.is_direct):
            successors.append(Successor(key, value.shape, lineage, origins))
    return successors


def _fresh(key: str, shape: Shape, gone: list[Parameter]) -> Successor:
    """A parameter that the file does not fill. It takes the place of a dropped one of its name."""
    namesakes = [
        p for p in gone if f".{p.old_key}".endswith(f".{key}") or f".{key}".endswith(f".{p.old_key}")
    ]
    return Successor(key, shape, NEW, namesakes[:1] if len(namesakes) == 1 else [])


def _parameters(done: MigratedDict) -> dict[str, Parameter]:
    """The entries that may be parameters, in their order in the file. Tied keys share one."""
    section, slots = done.section, done.target.slots if done.target else {}
    lineages = {key: section.lineage(key) for key in section.entries}
    new_keys = {
        lineage.origins[0]: key
        for key, lineage in lineages.items()
        if lineage.is_direct and key not in done.left_over
    }
    rules = {key: change.rule for change in done.changes if change.applied for key in change.keys}
    last_rule = next((change.rule for change in reversed(done.changes) if change.applied), "")
    found: dict[Any, Parameter] = {}
    by_key = {}
    for key, tensor in section.node.items():
        if not isinstance(tensor, Tensor) or not (tensor.dtype.is_floating or tensor.dtype.is_complex):
            continue
        new_key = new_keys.get(key)
        slot = slots.get(new_key) if new_key else None
        if slot.is_parameter if slot else not _looks_like_a_buffer(key, section.node):
            shape = getattr(section.entries[new_key], "shape", tensor.shape) if new_key else tensor.shape
            rule = rules.get(new_key or key) or _rule_for_the_end_of(key, rules) or last_rule
            parameter = Parameter(section, key, tensor.shape, new_key, shape, rule)
            kept = by_key[key] = found.setdefault(tensor.identity, parameter)
            if kept.new_key is None and new_key:  # Dropping one name of a tied tensor leaves the parameter.
                kept.new_key, kept.new_shape = new_key, shape
    return by_key


def _rule_for_the_end_of(key: str, rules: dict[str, str]) -> str | None:
    """Later rules know a key without the wrappers that it had in the file."""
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

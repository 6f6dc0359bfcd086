"""Guesses which left-over keys belong together. A guess is only ever shown, never applied."""

import json
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from ckptcompat.core.keys import join, layer_of, leaf_of
from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.text import count
from ckptcompat.core.tree import Shape, Tensor
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.fitting.fit import Fit


class Pair(NamedTuple):
    old: str
    new: str
    # For two layers, the names of their tensors. Empty for two keys.
    leaves: tuple[str, ...]
    # Several had the same shapes, so only their order paired them.
    is_by_order: bool


class Proposal(NamedTuple):
    # None if nothing can be paired.
    rule_file: str | None
    # Sentences for the refusal: what is proposed, and what stays open.
    advice: list[str]
    # The keys of the file and of the model that are paired, or have candidates. None is to be given up.
    homed: frozenset[str]


def propose(draft: DictDraft, fit: Fit) -> Proposal:
    assert draft.model is not None
    in_question = {key for change in draft.changes if not change.applied for key in change.keys}
    unexplained = {key: draft.entries[key] for key in fit.unexpected if key not in in_question}
    if not (pairs := _pairs(unexplained, fit.missing, draft.model)):
        return Proposal(None, [], frozenset())
    shown = ", ".join(f"{pair.old} to {pair.new}" for pair in pairs[:3]) + (", ..." if pairs[3:] else "")
    advice = [
        f"Going by shapes alone, {count(len(pairs), 'rename')} would pair up keys: {shown}.",
        "That is a guess.",
    ]
    homed = (join(name, leaf) for pair in pairs for name in pair[:2] for leaf in pair.leaves or ("",))
    return Proposal(rule_file(pairs), advice, frozenset(homed))


def _pairs(unexpected: Mapping[str, Any], missing: list[str], model: ModelSpec) -> list[Pair]:
    """Pair up whole layers with the same tensors first, and then single tensors of the same shape."""
    saved = {key: v.shape for key, v in unexpected.items() if isinstance(v, Tensor) and _is_literal(key)}
    built = {key: shape for key in missing if (shape := model.entries[key].shape) is not None}
    old_layers, new_layers = _layers(saved), _layers(built)
    pairs = [
        Pair(old, new, tuple(leaf for leaf in old_layers[old] if leaf in new_layers[new]), is_by_order)
        for old, new, is_by_order in _pair_up(*map(_signatures, (old_layers, new_layers)))
    ]
    for pair in pairs:
        for leaf in pair.leaves:
            del saved[join(pair.old, leaf)], built[join(pair.new, leaf)]
    return pairs + [Pair(old, new, (), is_by_order) for old, new, is_by_order in _pair_up(saved, built)]


def _is_literal(key: str) -> bool:
    """Whether a rule file can spell it."""
    return not set(key) & set("*{}") and "" not in key.split(".")


def _layers(shapes: Mapping[str, Shape]) -> dict[str, dict[str, Shape]]:
    layers: dict[str, dict[str, Shape]] = {}
    for key, shape in shapes.items():
        layers.setdefault(layer_of(key), {})[leaf_of(key)] = shape
    return layers


def _signatures(layers: Mapping[str, Mapping[str, Shape]]) -> dict[str, Hashable]:
    # A rule adds BatchNorm's counter once the layer has its name.
    return {
        layer: frozenset(item for item in leaves.items() if item[0] != "num_batches_tracked")
        for layer, leaves in layers.items()
    }


def _pair_up(old: Mapping[str, Hashable], new: Mapping[str, Hashable]) -> list[tuple[str, str, bool]]:
    groups: dict[Hashable, tuple[list[str], list[str]]] = {}
    for side, names in enumerate((old, new)):
        for name, likeness in names.items():
            groups.setdefault(likeness, ([], []))[side].append(name)
    paired = {
        one: (other, len(ones) > 1)
        for ones, others in groups.values()
        if len(ones) == len(others)
        for one, other in zip(ones, others, strict=True)
    }
    return [(name, *paired[name]) for name in old if name in paired]


def rule_file(pairs: list[Pair]) -> str:
    lines = [
        "# Proposed from shapes alone. Check each case against the model's code, and delete the wrong ones.",
        "format = 1",
    ]
    for pair in pairs:
        remark = "  # Others have the same shapes: paired by their order only." if pair.is_by_order else ""
        lines += ["", f"[[cases]]{remark}", "transforms = ["]
        for leaf in pair.leaves or ("",):
            old, new = (json.dumps(join(name, leaf), ensure_ascii=False) for name in (pair.old, pair.new))
            lines.append(f'    {{ verb = "rename", key = {old}, to = {new} }},')
        lines.append("]")
    return "\n".join(lines) + "\n"

"""Pairs the keys that a model lacks with those that the file lacks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from ckptcompat.core.keys import layer_of, leaf_of
from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.tree import Tensor
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.fitting.fit import Fit
from ckptcompat.engine.fitting.proposal import words
from ckptcompat.engine.fitting.proposal.axes import Pair, Shown, orient
from ckptcompat.engine.fitting.proposal.exchanges import exchanges, not_just_transposed
from ckptcompat.engine.fitting.proposal.groups import Group, grouped, refine
from ckptcompat.engine.fitting.proposal.items import (
    COUNTER,
    Entry,
    Item,
    is_part_of_a_form,
    items_of,
    keys_of,
    with_fusions,
)

BY_ORDER = "Others have the same shapes: paired by their order only."
BY_NUMBERS = "Paired by their numbers only, and a decoder's may run the other way."
ROTARY = "With rotary embeddings, the rows of each head may need another order."


@dataclass
class Matching:
    # What is proposed, with the keys that fit as they are.
    pairs: list[Pair]
    # Paired, but not proposed, since the order of their axes is in doubt.
    unoriented: list[Pair]
    # Those among which several pairings are equally good.
    open: list[Group]
    # Those that names, shapes, numbers and order would not all pair alike.
    contested: list[Group]
    # Those that may have taken each other's names.
    exchanged: list[Group]
    # The groups that were paired by their order.
    ordered: list[Group]
    homed: frozenset[str]


class Sides(NamedTuple):
    """The items of the file and of the model that need a partner, and those that keep their names."""

    old: list[Item]
    new: list[Item]
    fitting: list[Group]


def sides(draft: DictDraft, fit: Fit) -> Sides:
    model = draft.model
    assert model is not None
    old_keys, new_keys, kept = _keys(draft, fit, model)
    old = items_of({key: _saved(draft.entries[key]) for key in old_keys})
    new = items_of({key: _built(key, model) for key in new_keys})
    fitting = [
        Group((Item(key, *_saved(draft.entries[key]), [key]),), (Item(key, *_built(key, model), [key]),))
        for key in kept
    ]
    return Sides(*with_fusions(old, new), fitting)


def match(draft: DictDraft, fit: Fit, items: Sides) -> Matching:
    model, (old, new, fitting) = draft.model, items
    assert model is not None
    sizes = [_untied(x, model) for x in grouped(Group(tuple(old), tuple(new)), lambda item: item.likeness)]
    has_order = _keeps_order(draft.node)
    positions = _positions([*new, *(group.new[0] for group in fitting)], model.entries)
    if has_order:
        positions |= _positions([*old, *(group.old[0] for group in fitting)], draft.entries)
    paired, still_open, contested, counted = refine(sizes, fitting, positions)
    ordered = _in_order(still_open, [*paired, *fitting], positions) if has_order else []
    settled = set(ordered)
    still_open = [group for group in still_open if group not in settled]
    pairs = [Pair(x, y, remark=BY_NUMBERS if x in counted else "") for (x,), (y,) in (*paired, *fitting)]
    pairs += [Pair(*two, remark=BY_ORDER) for group in ordered for two in zip(*group, strict=True)]
    for pair in filter(is_rotary, pairs):
        pair.remark = ROTARY
    exchanged = not_just_transposed(exchanges(Group(tuple(old), tuple(new)), fitting), fitting, model)
    in_doubt = {item for group in exchanged for side in group for item in side}
    pairs = [pair for pair in pairs if in_doubt.isdisjoint((pair.old, pair.new))]
    # In a layer of another size, a shape that looks transposed is a coincidence.
    resized = {pair.new.layer for pair in pairs if not pair.ways and pair.new.name in fit.mismatched}
    pairs = [x for x in pairs if x.ways and not (x.new.layer in resized and x.new.name in fit.mismatched)]
    orient(pairs, model)

    moved = [item for x in pairs if x.changes for item in (x.old, x.new)]
    waiting = (item for group in (*still_open, *contested, *exchanged) for side in group for item in side)
    homed = {*keys_of(moved), *keys_of(waiting)}
    ties = {model.entries[key].tie for key in homed if key in model.entries} - {None}
    homed.update(key for key in fit.missing if model.entries[key].tie in ties)
    unoriented = [pair for pair in pairs if pair.shown is Shown.BOTH_WAYS]
    pairs = [pair for pair in pairs if pair.shown is not Shown.BOTH_WAYS]
    return Matching(pairs, unoriented, still_open, contested, exchanged, ordered, frozenset(homed))


def is_rotary(pair: Pair) -> bool:
    """Whether it goes between Meta's name for queries or keys and that of transformers."""
    old, new = ({leaf_of(part.layer) for part in item.parts or [item]} for item in (pair.old, pair.new))
    meta, transformers = {"wq", "wk", "wqkv"}, {"q_proj", "k_proj", "qkv_proj"}
    return bool((old & meta and new & transformers) or (new & meta and old & transformers))


def _positions(items: list[Item], keys: Iterable[object]) -> dict[Item, int]:
    indices = {key: index for index, key in enumerate(keys)}
    return {item: indices[item.keys[0]] for item in items}


def _keys(draft: DictDraft, fit: Fit, model: ModelSpec) -> tuple[list[str], list[str], list[str]]:
    """The keys of the file and of the model that need a partner, and those that keep their names."""
    in_question = {key for change in draft.changes if not change.applied for key in change.keys}
    old = {key for key in fit.unexpected if key not in in_question and draft.is_from_file(key)}
    new = set(fit.missing)
    # Where layers were numbered anew, a key that fits may do so by chance.
    renumbered = {*map(words.template, filter(_is_literal, old))} & {*map(words.template, new)}
    shared = [key for key in (*fit.matched, *fit.mismatched) if draft.is_from_file(key)]
    loose = {key for key in shared if words.template(key) in renumbered} if renumbered else set()
    kept = (key for key in shared if key not in loose and _is_literal(key))
    return (
        [key for key in draft.entries if (key in old or key in loose) and _is_literal(key)],
        [key for key in model.entries if (key in new or key in loose) and _is_literal(key)],
        [key for key in kept if leaf_of(key) != COUNTER and not is_part_of_a_form(key)],
    )


def _is_literal(key: object) -> bool:
    """Whether a rule file can spell it."""
    return isinstance(key, str) and key.isprintable() and all(key.split("."))


def _saved(value: Any) -> Entry:
    if isinstance(value, Tensor) and value.layout == "dense" and not value.dtype.is_quantized:
        return value.shape, value.dtype.is_floating
    return None, False


def _built(key: str, model: ModelSpec) -> Entry:
    entry = model.entries[key]
    if entry.dtype and entry.dtype.is_quantized:
        return None, False
    return entry.shape, entry.dtype is None or entry.dtype.is_floating


def _untied(group: Group, model: ModelSpec) -> Group:
    """A file may hold a tied tensor once, and one name is enough to fill it."""
    if len(group.old) >= len(group.new):
        return group
    first: dict[object, Item] = {}
    for item in group.new:
        first.setdefault(model.entries[item.keys[0]].tie or item, item)
    return Group(group.old, tuple(first.values()))


def _is_even(group: Group) -> bool:
    return len(group.old) == len(group.new) > 1


def _is_out_of_turn(items: Iterable[Item]) -> bool:
    """Some models list k, v and then q. That shows nothing of a side that does not name them."""
    named = "".join(dict.fromkeys(x for item in items for x in words.parts(item.name) if len(x) == 1))
    return named not in "qkv"


def _in_order(groups: list[Group], pairs: list[Group], positions: dict[Item, int]) -> list[Group]:
    """The groups that the order of the file pairs, if the other pairs follow it."""
    even = [group for group in groups if _is_even(group) and not any(map(_is_out_of_turn, group))]
    twos = (two for group in (*even, *pairs) for two in zip(*group, strict=True))
    places = sorted((positions[old], positions[new], new.layer) for old, new in twos)
    layers = [next(members)[1] for _, members in groupby(places, key=lambda place: place[2])]
    return even if 10 * _descents(layers, int) < len(layers) else []


def _keeps_order(node: dict[Any, Any]) -> bool:
    """Whether the keys are neither sorted, if only within each dtype or shard, nor shuffled."""
    keys = [key for key in node if isinstance(key, str)]
    layers = [layer for layer, _ in groupby(map(layer_of, keys))]
    if 10 * len(layers) > 11 * len(set(layers)) + 10:
        return False
    runs = [list(run) for _, run in groupby(keys, key=lambda key: getattr(node[key], "dtype", None))]
    if not any(_descents(run[::-1], str) for run in runs):
        return False
    orders: list[Callable[[str], Any]] = [str, words.natural, lambda key: key.split(".")]
    return all(5 * sum(_descents(run, order) for run in runs) >= len(keys) for order in orders)


def _descents(values: Iterable[Any], order: Callable[[Any], Any]) -> int:
    return sum(first > second for first, second in pairwise(map(order, values)))

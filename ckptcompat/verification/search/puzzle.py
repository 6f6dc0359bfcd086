"""What there is to decide: the model's open places, and the file's tensors that could fill them."""

import hashlib
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import permutations
from typing import NamedTuple

import torch

from ckptcompat.core.keys import leaf_of
from ckptcompat.core.reports import Origin
from ckptcompat.core.tree import Tensor
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.fitting.proposal import advice, matching, rule_text, words
from ckptcompat.engine.fitting.proposal.axes import Axes, Pair
from ckptcompat.engine.fitting.proposal.exchanges import exchanges
from ckptcompat.engine.fitting.proposal.groups import Group, grouped
from ckptcompat.engine.fitting.proposal.items import Item, with_unnamed_fusions
from ckptcompat.engine.fitting.search import FitAttempt
from ckptcompat.engine.rewriter import Rewriter
from ckptcompat.engine.rules.rule import Scope
from ckptcompat.tensors.blocks import bytes_of
from ckptcompat.tensors.bridge import BorrowedTensor, Materializer
from ckptcompat.verification.arguments import Tensors


@dataclass(eq=False)
class Source:
    """Items of the file that hold equal values, so that it makes no difference which is taken."""

    items: list[Item] = field(default_factory=list)


class Choice(NamedTuple):
    source: Source
    axes: Axes = ()
    order: tuple[int, ...] = ()


@dataclass(eq=False)
class Slot:
    """A place in the model."""

    item: Item
    # The file's items that could fill it, and those of them that names and structure suggest.
    candidates: list[Item]
    likely: list[Item]
    # The order of axes that siblings suggest.
    axes: Axes = ()
    # The model's other names for the same tensor.
    aliases: list[Item] = field(default_factory=list)

    @property
    def keeps_name(self) -> bool:
        return [item.name for item in self.candidates] == [self.item.name]


Assignment = dict[Slot, Choice]


class Puzzle:
    def __init__(self, attempt: FitAttempt, origin: Origin) -> None:
        self.draft, self.fit, self._settings = attempt.draft, attempt.fit, attempt.settings
        assert self.draft.model is not None
        self.model, self._origin, self._reader = self.draft.model, origin, Materializer()
        items = matching.sides(self.draft, self.fit)
        old, new = with_unnamed_fusions(items.old, items.new)
        found = matching.match(self.draft, self.fit, items._replace(old=old, new=new))
        pairs = {pair.new: pair for pair in (*found.pairs, *found.unoriented)}
        likely = {item: [pair.old] for item, pair in pairs.items()}
        unsure = *found.open, *found.contested, *found.ordered, *found.exchanged
        likely |= {item: list(group.old) for group in unsure for item in group.new}
        # Sentences on what is not tried.
        self.untried = list(advice.row_orders(found.pairs))
        loose = {x for group in exchanges(Group(tuple(old), tuple(new)), items.fitting) for x in group.old}
        freed = [group for group in items.fitting if group.old[0] in loose]
        pool = Group((*old, *(x.old[0] for x in freed)), (*new, *(x.new[0] for x in freed)))
        groups = [group for size in grouped(pool, lambda item: item.likeness) for group in _by_role(size)]
        groups += [group for group in items.fitting if group.old[0] not in loose]
        self._ways: dict[tuple[Item, Item], list[tuple[Axes, tuple[int, ...]]]] = {}
        self._sources: dict[Item, Source] = {}
        self._groups = {item: group for group in groups for item in group.old}
        self.slots: list[Slot] = []
        # Whether the file has a tensor for every place.
        self.is_complete = not any(map(self._add_slots, groups))
        for slot in self.slots:
            slot.likely = [
                item for item in likely.get(slot.item, ()) if item in slot.candidates
            ] or slot.likely
            slot.axes = pairs[slot.item].axes if slot.item in pairs else ()

    def _add_slots(self, group: Group) -> bool:
        """Add the group's slots, and return whether the file has too little for them."""
        ties: dict[Hashable, list[Item]] = {}
        for item in group.new:
            ties.setdefault(self.model.entries[item.keys[0]].tie or item, []).append(item)
        for item, *aliases in ties.values():
            if not (candidates := [old for old in group.old if self.ways(old, item)]):
                return True
            slot = Slot(item, candidates, candidates, aliases=aliases)
            is_given = slot.keeps_name and item.name in self.fit.matched
            if not is_given or len(self.ways(candidates[0], item)) > 1:
                self.slots.append(slot)
        return len(ties) > len(group.old)

    def ways(self, old: Item, new: Item) -> list[tuple[Axes, tuple[int, ...]]]:
        """The orders of axes, and of fused parts, in which one can become the other. Plainest first."""
        if (old, new) not in self._ways:
            distinct: dict[Axes, Axes] = {}
            for way in Pair(old, new).ways:  # Moving an axis of length 1 moves no value.
                shape = old.shape or ()
                distinct.setdefault(tuple(x for x in way or range(len(shape)) if shape[x] > 1), way)
            self._ways[old, new] = [(axes, x) for x in _orders(old, new) for axes in distinct.values()]
        return self._ways[old, new]

    def choices(self, slot: Slot, old: Item) -> list[Choice]:
        """The ways to put it there, the likeliest first."""
        ways = sorted(self.ways(old, slot.item), key=lambda way: way != (slot.axes, ()))
        return [Choice(self.source(old), *way) for way in ways]

    def source(self, old: Item) -> Source:
        if old not in self._sources:
            equal: dict[Hashable, Source] = {}
            rivals = self._groups[old].old
            for item in rivals:
                values = (self.read(key) for key in item.keys if rivals[1:] and item.shape is not None)
                source = equal.setdefault(item if item.shape is None else digest(values), Source())
                self._sources[item] = source
                source.items.append(item)
        return self._sources[old]

    def read(self, key: str) -> torch.Tensor:
        return self._reader.tensor(self.draft.entries[key]).detach()

    def given(self) -> Tensors:
        """The values of the keys that fit by name."""
        return {key: self.read(key) for key, value in self.fit.matched.items() if isinstance(value, Tensor)}

    def values(self, slot: Slot, choice: Choice) -> Tensors:
        """The model's tensors, if the slot is filled so."""
        pair = Pair(choice.source.items[0], slot.item, choice.axes, order=choice.order)
        old, new = pair.in_order
        if old.shape is None:
            return {}
        if not (old.is_plain and new.is_plain):
            return self._in_the_models_form(pair)
        parts = [self.read(part.name) for part in old.parts or [old]]
        parts = [part.permute(choice.axes) if choice.axes else part for part in parts]
        if choice.order and not (old.parts or new.parts):
            blocks = parts[0].chunk(len(choice.order))
            parts = [blocks[index] for index in choice.order]
        whole = (torch.cat(parts) if parts[1:] else parts[0]).reshape(new.shape or ())
        if not new.parts:
            return {new.name: whole}
        pieces = whole.split([part.shape[0] for part in new.parts if part.shape])
        return {part.name: piece for part, piece in zip(new.parts, pieces, strict=True)}

    def _in_the_models_form(self, pair: Pair) -> Tensors:
        """The keys of a weight norm and its like, renamed and then converted by the built-in rules."""
        moves = list(rule_text.moves_of(pair))
        node = {move.new[0]: BorrowedTensor.of(self.read(move.old[0])) for move in moves}
        draft = DictDraft(self.draft.path, node, self.model)
        if node.keys() != set(pair.new.keys):
            Rewriter(draft, Scope.WEIGHTS, self._origin, self._settings).upgrade()
        taken = {key: value for key, value in draft.entries.items() if self.model.takes(key, value)}
        return {key: Materializer().tensor(value) for key, value in taken.items()}

    def pairs(self, assignment: Assignment, remarks: Mapping[Slot, str]) -> list[Pair]:
        """Of equal tensors each place takes the one from the layer that its others come from."""
        layers = {
            (x.source.items[0].layer, s.item.layer) for s, x in assignment.items() if not x.source.items[1:]
        }
        left = {choice.source: list(choice.source.items) for choice in assignment.values()}
        places = [(slot, slot.item) for slot in assignment]
        places.sort(key=lambda place: len(place[0].likely))
        pairs = []
        for slot, new in (*places, *((x, alias) for x in assignment for alias in x.aliases)):
            source, axes, order = assignment[slot]
            ranks = {x: ((x.layer, new.layer) in layers, x in slot.likely) for x in left[source]}
            if ranks:
                left[source].remove(old := max(ranks, key=ranks.__getitem__))
                pairs.append(Pair(old, new, axes, remark=remarks.get(slot, ""), order=order))
        return pairs


def digest(tensors: Iterable[torch.Tensor]) -> Hashable:
    return tuple((x.shape, x.dtype, hashlib.sha256(bytes_of(x)).digest()) for x in tensors)


def _by_role(group: Group) -> list[Group]:
    """A bias is taken for no weight, if both sides name as many of each alike."""
    found = grouped(group, lambda item: item.role or leaf_of(item.name))
    is_numbered = any(leaf_of(item.name).isdecimal() for item in group.old)
    return found if not is_numbered and all(len(x.old) == len(x.new) for x in found) else [group]


def _orders(old: Item, new: Item) -> list[tuple[int, ...]]:
    """The orders in which the parts of a fused tensor may lie."""
    number = len(old.parts or new.parts)
    if not number and old.is_plain and new.is_plain and old.shape and new.shape:
        number = max(len(words.parts(item.name)) for item in (old, new))
        number *= len(old.shape) == len(new.shape) and not new.shape[0] % (number or 1)
    orders = list(permutations(range(number)))[1:]
    if old.parts and new.parts:
        shapes = [part.shape for part in new.parts]
        orders = [order for order in orders if [shapes[index] for index in order] == shapes]
    return [(), *orders]

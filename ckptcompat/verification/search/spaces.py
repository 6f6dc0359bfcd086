"""Sets of assignments to try. Each is None if it would hold more than `limit`."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import combinations, product
from math import prod

from ckptcompat.core.keys import layer_of, layers_above
from ckptcompat.engine.fitting.proposal import words
from ckptcompat.engine.fitting.proposal.items import Item
from ckptcompat.verification.search.puzzle import Assignment, Choice, Puzzle, Slot, Source

Domain = dict[Slot, list[Item]]
# Picks among the ways to put one tensor in one place.
Turns = Callable[[list[Choice]], list[Choice]]


def unturned(choices: list[Choice]) -> list[Choice]:
    return [choice for choice in choices if choice.axes == choices[0].axes]


def turned(choices: list[Choice]) -> list[Choice]:
    return [choice for choice in choices if choice.axes == (1, 0)] or unturned(choices)


def departures(assignment: Assignment, start: Assignment) -> tuple[int, int]:
    """How many of its choices go against what names suggest, and how many differ from the start."""
    unlikely = sum({*choice.source.items}.isdisjoint(slot.likely) for slot, choice in assignment.items())
    return unlikely, sum(choice != start[slot] for slot, choice in assignment.items())


@dataclass
class Spaces:
    puzzle: Puzzle
    slots: list[Slot]
    # What other slots have taken.
    taken: Counter[Source]

    def domain(self, items: Callable[[Slot], Iterable[Item]]) -> Domain:
        source = self.puzzle.source
        return {x: [old for old in items(x) if self._has_left(source(old), 0)] for x in self.slots}

    def _has_left(self, source: Source, used: int) -> bool:
        return self.taken[source] + used < len(source.items)

    def first(self, preferred: Assignment) -> Assignment | None:
        """One assignment: as preferred, or else as names suggest."""
        used, found = Counter[Source](), {}
        for slot in sorted(self.slots, key=lambda slot: (slot not in preferred, len(slot.likely))):
            rest = (x for old in (*slot.likely, *slot.candidates) for x in self.puzzle.choices(slot, old))
            choice = preferred.get(slot)
            if choice is None or not self._has_left(choice.source, used[choice.source]):
                choice = next((x for x in rest if self._has_left(x.source, used[x.source])), None)
            if choice is None:
                return None
            found[slot] = choice
            used[choice.source] += 1
        return found

    def options(self, slot: Slot, domain: Domain, turns: Turns = list) -> list[Choice]:
        return list(dict.fromkeys(x for old in domain[slot] for x in turns(self.puzzle.choices(slot, old))))

    def everything(self, domain: Domain, limit: int, turns: Turns = list) -> list[Assignment] | None:
        return self._product(
            [[{x: one} for one in self.options(x, domain, turns)] for x in self.slots], limit
        )

    def by_layers(self, domain: Domain, limit: int, turns: Turns = list) -> list[Assignment] | None:
        """Those in which the tensors of a layer come from one layer."""
        return self._alike(domain, limit, turns, str)

    def by_stacks(self, domain: Domain, limit: int, turns: Turns = list) -> list[Assignment] | None:
        """Those in which, besides, the same is done in every block of a stack."""
        return self._alike(domain, limit, turns, words.template)

    def _alike(
        self, domain: Domain, limit: int, turns: Turns, kind: Callable[[str], str]
    ) -> list[Assignment] | None:
        layers: dict[str, dict[str, list[Slot]]] = {}
        for slot in self.slots:
            name = kind(slot.item.name)
            layers.setdefault(layer_of(name), {}).setdefault(name, []).append(slot)
        units = []
        for leaves in layers.values():
            each = [self._by_origin(slots, domain, turns, kind) for slots in leaves.values()]
            origins = [origin for origin in each[0] if all(origin in other for other in each)]
            if sum(prod(len(x[origin]) for x in each) for origin in origins) > limit:
                return None
            joint = (_merged(parts) for origin in origins for parts in product(*(x[origin] for x in each)))
            distinct = {
                tuple(one.values()): one for one in joint if len({x.order for x in one.values()}) == 1
            }
            units.append(list(distinct.values()))
        return self._product(units, limit)

    def _by_origin(
        self, slots: list[Slot], domain: Domain, turns: Turns, kind: Callable[[str], str]
    ) -> dict[str, list[Assignment]]:
        """The ways to fill all the slots alike, by the file's layer that they draw on."""
        alike: dict[tuple[str, Hashable], list[tuple[Slot, Choice]]] = {}
        for slot in slots:
            for old in domain[slot]:
                for choice in turns(self.puzzle.choices(slot, old)):
                    alike.setdefault((kind(old.name), choice[1:]), []).append((slot, choice))
        found: dict[str, list[Assignment]] = {}
        for (name, _), members in alike.items():
            if len(members) == len(dict(members)) == len(slots):
                found.setdefault(layer_of(name), []).append(dict(members))
        return found

    def _product(self, units: list[list[Assignment]], limit: int) -> list[Assignment] | None:
        partial: list[tuple[tuple[Assignment, ...], tuple[Source, ...]]] = [((), ())]
        for unit in sorted(units, key=len):
            longer, sourced = [], [(x, tuple(choice.source for choice in x.values())) for x in unit]
            for chosen, used in partial:
                for option, sources in sourced:
                    if all(self._has_left(x, used.count(x) + sources.count(x) - 1) for x in sources):
                        longer.append(((*chosen, option), used + sources))
                if len(longer) > limit:
                    return None
            partial = longer
        return [_merged(chosen) for chosen, _ in partial]

    def neighbours(self, start: Assignment, domain: Domain) -> Iterator[Assignment]:
        """The changes of one slot, and the swaps of two slots or of two layers with all they hold."""
        used = Counter(choice.source for choice in start.values())
        options = {slot: self.options(slot, domain) for slot in self.slots}
        for slot, own in options.items():
            for choice in own:
                is_own = choice.source is start[slot].source
                if choice != start[slot] and (is_own or self._has_left(choice.source, used[choice.source])):
                    yield {slot: choice}
        allowed = {slot: set(own) for slot, own in options.items()}
        layers: dict[str, list[Slot]] = {}
        for slot in self.slots:
            for layer in layers_above(slot.item.name):
                layers.setdefault(layer, []).append(slot)
        for sets in ([[slot] for slot in self.slots], [slots for slots in layers.values() if slots[1:]]):
            for one, other in combinations(sets, 2):
                if len(one) == len(other) and one != other:
                    swap = {a: start[b] for a, b in zip(one + other, other + one, strict=True)}
                    if (
                        all(x in allowed[slot] for slot, x in swap.items())
                        and not swap.items() <= start.items()
                    ):
                        yield swap


def _merged(parts: Iterable[Assignment]) -> Assignment:
    return {slot: choice for part in parts for slot, choice in part.items()}

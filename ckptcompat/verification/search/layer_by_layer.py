"""Settles the slots in call order, by the tensors that `record` took down.

Layers that are given the same input, as q, k and v are, each match any of the others' outputs. So several
assignments are carried along, until a later tensor tells them apart.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from ckptcompat.core.keys import layers_above, without_segments
from ckptcompat.engine.fitting.proposal.items import Item
from ckptcompat.verification.arguments import tensors_in
from ckptcompat.verification.search.bench import Bench, attempt
from ckptcompat.verification.search.outline import Station, stations
from ckptcompat.verification.search.puzzle import Assignment, Slot, digest
from ckptcompat.verification.search.recorded import Recorded
from ckptcompat.verification.search.spaces import Domain, Spaces, departures, unturned

# For one tensor: the slots that are decided at once, and the assignments in one set.
_MOST_SLOTS = 24
_MOST_TRIALS = 2000
_MOST_CARRIED = 24
_DESCENTS = 6
_WRAPPERS = "module", "_orig_mod"
Compute = Callable[[Assignment], torch.Tensor | None]


class LayerByLayer:
    def __init__(self, bench: Bench, recorded: Recorded, start: Assignment) -> None:
        self.bench, self.recorded, self.puzzle = bench, recorded, bench.puzzle
        # What the slots hold while they are not settled.
        self.start = dict(start)
        # Those that follow the recorded order of calls come first.
        self.carried: list[Assignment] = [{}]
        # The slots for which there were too many assignments to carry all.
        self.cut_short: set[Slot] = set()
        # The first slots for which nothing matched, if nothing has settled them since.
        self.stuck: list[Slot] = []
        # Whether those had too many assignments to try.
        self.is_beyond_budget = False

    @property
    def _is_stuck(self) -> bool:
        return any(slot not in self.carried[0] for slot in self.stuck)

    def run(self) -> None:
        self.bench.install(self.start)
        for station in attempt(partial(stations, self.bench)) or ():
            if self.recorded.has_size(station.size):
                self._visit(station)
        self.stuck = [slot for slot in self.stuck if slot not in self.carried[0]]

    def _visit(self, station: Station) -> None:
        first, *others = self.carried
        common = {slot: x for slot, x in first.items() if all(other.get(slot) == x for other in others)}
        if station.slots <= common.keys():
            return
        outcomes: dict[frozenset[Any], list[Assignment]] = {}
        longer = []
        for known in self.carried:
            relevant = {slot: x for slot, x in known.items() if slot in station.slots or slot in common}
            if (key := frozenset(relevant.items())) not in outcomes:
                outcomes[key] = self._matches(station, relevant)
            for found in outcomes[key]:
                used = Counter(choice.source for choice in (known | found).values())
                if all(used[x.source] <= len(x.source.items) for x in found.values()):
                    longer.append(known | found)
        if not longer and not self._is_stuck:
            self.stuck = [slot for slot in self.puzzle.slots if slot in station.slots and slot not in first]
        # If nothing matches, the original may just have had no layer there.
        self.carried = longer[:_MOST_CARRIED] or self.carried
        for dropped in longer[_MOST_CARRIED:]:
            self.cut_short.update(slot for slot, x in dropped.items() if longer[0].get(slot) != x)

    def _matches(self, station: Station, known: Assignment) -> list[Assignment]:
        """The ways to go on from what is known, with which the station's tensor is a recorded one."""
        slots = [slot for slot in self.puzzle.slots if slot in station.slots and slot not in known]
        spaces = Spaces(self.puzzle, slots, Counter(choice.source for choice in known.values()))
        if len(slots) > _MOST_SLOTS or (start := spaces.first(self.start)) is None:
            return []
        self.bench.install(known | start)
        if not (replay := attempt(partial(self.bench.replay, station.call, station.is_output, slots))):
            return []
        arguments, run = replay

        def compute(assignment: Assignment) -> torch.Tensor | None:
            self.bench.install(assignment)
            return dict(tensors_in(attempt(run), "")).get(station.path)

        def target(assignment: Assignment) -> int | None:
            tensor = compute(assignment)
            return None if tensor is None else next(iter(self.recorded.positions(tensor)), None)

        if not slots:
            return [] if target({}) is None else [{}]
        for domain, space in self._spaces(spaces, start, arguments, compute):
            if hits := [(place, x) for x in space or () if (place := target(x)) is not None]:
                hits.sort(key=lambda hit: (hit[0], departures(hit[1], start)))
                return self._distinct(hits, spaces, domain, target)
        return []

    def _spaces(
        self, spaces: Spaces, start: Assignment, arguments: Any, compute: Compute
    ) -> Iterator[tuple[Domain, list[Assignment] | None]]:
        """Ever wider sets of assignments, each with the tensors that it draws on."""
        places = (place for _, x in tensors_in(arguments, "") for place in self.recorded.positions(x))
        callers = {event.layer for event in map(self.recorded.event, places) if not event.is_output} - {""}
        near = spaces.domain(
            lambda x: (old for old in x.candidates if x.keeps_name or self._is_in(old, callers))
        )
        wide = spaces.domain(lambda slot: slot.candidates)
        if all(near.values()) and near != wide:  # The original's layers that were given the same input.
            yield near, spaces.by_layers(near, _MOST_TRIALS)
        yield wide, (layers := spaces.by_layers(wide, _MOST_TRIALS))
        if layers is None:
            yield wide, spaces.by_layers(wide, _MOST_TRIALS, unturned)
        if not layers and len(spaces.slots) == 2:
            yield wide, self._sums(spaces, start, wide, compute)
        if not layers and 1 < len(spaces.slots) <= 4:
            yield wide, list(self._descents(spaces, start, wide, compute))
        rest = spaces.everything(wide, _MOST_TRIALS // (8 if layers else 1))
        yield wide, rest or [start]
        if not self._is_stuck:
            self.is_beyond_budget = rest is None and not layers

    def _sums(self, spaces: Spaces, start: Assignment, domain: Domain, compute: Compute) -> list[Assignment]:
        """What a weight and a bias do to an output adds up, so each needs trying only by itself."""
        base, sides = compute(start), []
        for slot in spaces.slots:
            outputs = {choice: compute(start | {slot: choice}) for choice in spaces.options(slot, domain)}
            sides.append({choice: output for choice, output in outputs.items() if output is not None})
        if base is None or not all(sides):
            return []
        nearest = self.recorded.nearest_sums([x - base for x in sides[0].values()], [*sides[1].values()])
        (one, other), (rows, columns) = spaces.slots, map(list, sides)
        return [{one: rows[row], other: columns[column]} for row, column in nearest]

    def _is_in(self, old: Item, layers: set[str]) -> bool:
        names = old.name, *self.puzzle.draft.lineage(old.keys[0]).origins
        return any(not layers.isdisjoint(layers_above(without_segments(name, _WRAPPERS))) for name in names)

    def _descents(
        self, spaces: Spaces, start: Assignment, domain: Domain, compute: Compute
    ) -> Iterator[Assignment]:
        """For names that do not even show which bias goes with which weight: improve one slot at a time."""

        def ranked(base: Assignment, slot: Slot) -> list[Assignment]:
            trials = [base | {slot: choice} for choice in spaces.options(slot, domain)]
            return sorted(
                trials, key=lambda x: torch.inf if (t := compute(x)) is None else self.recorded.distance(t)
            )

        def descended(base: Assignment) -> Assignment:
            for slot in (*rest, largest, *rest):
                base = ranked(base, slot)[0]
            return base

        largest, *rest = sorted(spaces.slots, key=lambda slot: -len(slot.item.shape or ()))
        for base in ranked(descended(start), largest)[:_DESCENTS]:
            for slot in rest:
                base = ranked(base, slot)[0]
            yield base

    def _distinct(
        self,
        hits: list[tuple[int, Assignment]],
        spaces: Spaces,
        domain: Domain,
        target: Callable[[Assignment], int | None],
    ) -> list[Assignment]:
        """The hits and their neighbours that match too, without the slots that make no difference here."""
        found: dict[Any, Assignment] = {}

        def add(hit: Assignment, seen: list[Slot]) -> bool:
            values = tuple((x, digest(self.puzzle.values(x, hit[x]).values())) for x in seen)
            return found.setdefault(values, kept := {slot: hit[slot] for slot in seen}) is kept

        for place, hit in hits:
            if any(known.items() <= hit.items() for known in found.values()):
                continue
            self.bench.install(hit)
            seen = []
            for slot in spaces.slots:
                with self.bench.disturbed(slot):
                    seen += [slot] if target({}) != place else []
            if add(hit, seen):
                for change in spaces.neighbours(hit, domain):
                    if not change.keys().isdisjoint(seen) and target(hit | change) == place:
                        add(hit | change, seen)
        return [other for hit in found.values() for other in self._in_each_order(hit)]

    def _in_each_order(self, hit: Assignment) -> Iterator[Assignment]:
        """A fused layer matches in the original's order of parts, which the model may read in another."""
        yield hit
        orders = {
            slot: {order for _, order in self.puzzle.ways(x.source.items[0], slot.item)}
            for slot, x in hit.items()
            if not (slot.item.parts or x.source.items[0].parts)
        }
        for order in sorted(set().union(*orders.values())):
            other = hit | {slot: hit[slot]._replace(order=order) for slot in orders if order in orders[slot]}
            if other != hit:
                yield other

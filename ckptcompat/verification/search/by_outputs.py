"""Decides by the model's outputs whatever the layers left open, and looks for a second answer."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from ckptcompat.verification.arguments import outputs_in
from ckptcompat.verification.search.bench import Bench, attempt
from ckptcompat.verification.search.puzzle import Assignment, Choice, Slot, digest
from ckptcompat.verification.search.recorded import Recorded
from ckptcompat.verification.search.spaces import Spaces, departures, turned, unturned

# Passes of the whole model.
BUDGET = 50_000
# Those that are spent on what the recorded layers could not settle, which is mostly a difference in code.
_AFTER_LAYERS = 2000
# So few assignments are all tried, whatever names suggest.
_FEW = 1000


@dataclass
class Answer:
    assignment: Assignment
    # What gives a slot other values in another assignment that matches.
    rivals: dict[Slot, set[Choice]] = field(default_factory=dict)
    # The slots on which nothing in the reference depends.
    unseen: set[Slot] = field(default_factory=set)


class ByOutputs:
    def __init__(self, bench: Bench, recorded: Recorded) -> None:
        self.bench, self.recorded, self.puzzle = bench, recorded, bench.puzzle
        self.passes, self._budget = 0, BUDGET
        # Whether there are more assignments than the budget allows.
        self.is_cut_short = False

    def matches(self, assignment: Assignment) -> bool:
        self.bench.install(assignment)
        self.passes += 1
        returned = attempt(lambda: self.bench.run(self.bench.model, self.bench.given))
        return self.recorded.has_outputs(outputs_in(returned))

    def answer(self, carried: list[Assignment], start: Assignment) -> Answer | None:
        self._budget = _AFTER_LAYERS if carried[0] else BUDGET
        answers = [found for known in carried if (found := self._completed(known, start))]
        if carried[0] and not answers:  # A layer may have matched in a way that the model does not mean.
            return self._completed({}, start)
        for other in answers[1:]:
            for rival in (other.assignment, *({slot: x} for slot, own in other.rivals.items() for x in own)):
                self._add_rival(answers[0], rival)
        return answers[0] if answers else None

    def _completed(self, known: Assignment, preferred: Assignment) -> Answer | None:
        slots = [slot for slot in self.puzzle.slots if slot not in known]
        spaces = Spaces(self.puzzle, slots, Counter(choice.source for choice in known.values()))
        if (start := spaces.first(preferred)) is None:
            return None
        self.bench.install(known)
        for space in self._spaces(spaces, start):
            if space and (hits := [trial for trial in space if self.matches(trial)]):
                break
        else:
            return None
        hit = min(hits, key=lambda trial: departures(trial, start))
        answer = Answer(known | hit)
        self.bench.install(hit)
        for slot in slots:
            with self.bench.disturbed(slot):
                answer.unseen.update([slot] if self.matches({}) else [])
        for other in hits:
            self._add_rival(answer, other)
        # Where names and outputs agree on a tensor, no other is tried in its place.
        agreed = {x for x in slots if [*map(self.puzzle.source, x.likely)] == [hit[x].source]} - answer.unseen
        for change in spaces.neighbours(
            hit, spaces.domain(lambda x: x.likely if x in agreed else x.candidates)
        ):
            is_known = all(choice in answer.rivals.get(slot, ()) for slot, choice in change.items())
            if not is_known and self.matches(hit | change):
                self._add_rival(answer, change)
        return answer

    def _spaces(self, spaces: Spaces, start: Assignment) -> Iterator[list[Assignment] | None]:
        """Ever wider sets of assignments. One that the budget cannot cover is not begun."""
        likely, wide = spaces.domain(lambda slot: slot.likely), spaces.domain(lambda slot: slot.candidates)
        if (few := spaces.everything(wide, _FEW)) is not None:
            yield few
            return
        yield [start]
        for turns in (unturned, turned, list):
            yield spaces.by_stacks(likely, self._left, turns)
        slips = [start | change for change in spaces.neighbours(start, likely)]
        yield slips if len(slips) <= self._left else None
        for turns in (unturned, turned):
            yield spaces.by_layers(likely, self._left, turns)
            yield spaces.by_layers(wide, self._left, turns) if wide != likely else None
        if (rest := spaces.everything(wide, self._left)) is None:
            self.is_cut_short = True
            yield spaces.by_layers(wide, self._left)
        yield rest

    @property
    def _left(self) -> int:
        return self._budget - self.passes

    def _add_rival(self, answer: Answer, other: Assignment) -> None:
        def values(slot: Slot, assignment: Assignment) -> object:
            return digest(self.puzzle.values(slot, assignment[slot]).values())

        for slot, choice in other.items():
            if choice != answer.assignment[slot] and values(slot, answer.assignment) != values(slot, other):
                answer.rivals.setdefault(slot, set()).add(choice)

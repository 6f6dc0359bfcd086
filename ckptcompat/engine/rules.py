"""A rule: one change between releases, as its file in `rules/` describes it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from packaging.version import Version

from ckptcompat.reports import Grade
from ckptcompat.transforms.base import Transform
from ckptcompat.transforms.edit import Edit
from ckptcompat.transforms.patterns import Pattern
from ckptcompat.transforms.verbs import Unwrap


class Scope(StrEnum):
    WEIGHTS = "weights"
    SCHEDULER = "scheduler"


class Age(StrEnum):
    """How a state dict stands to a rule's release."""

    OLDER = "older"
    UNDATED = "undated"
    NEWER = "newer"


class Action(StrEnum):
    APPLY = "apply"
    ASK = "ask"
    LEAVE = "leave"


@dataclass(frozen=True, eq=False)
class Rule:
    id: str
    title: str
    release: Version | None
    # Earlier releases that had the new form too, before it was taken back.
    also_in: tuple[Version, ...]
    grade: Grade
    reverse_grade: Grade
    explanation: str
    source: str
    # What the report says when the rule is left undecided.
    question: str
    without_model: Mapping[Age, Action]
    scope: Scope
    # Keys that are present both before and after the change.
    keys: tuple[Pattern, ...]
    # Layers of the model, and the classes one of which each must be for the rule to apply.
    layers: Mapping[Pattern, tuple[str, ...]]
    transforms: tuple[Transform, ...]
    example: Mapping[str, Mapping[str, Any]]

    @property
    def wrapper(self) -> str | None:
        return next((step.segment for step in self.transforms if isinstance(step, Unwrap)), None)

    @property
    def is_reversible(self) -> bool:
        return bool(self.steps(forward=False))

    def holds_in(self, release: Version) -> bool:
        """Whether that release has the new form."""
        return self.release is None or release >= self.release or release in self.also_in

    def steps(self, forward: bool) -> tuple[Transform, ...]:
        if forward:
            return self.transforms
        inverses = tuple(inverse for step in reversed(self.transforms) if (inverse := step.inverse()))
        return inverses if len(inverses) == len(self.transforms) else ()

    def anchor(self, forward: bool) -> Pattern | None:
        """The pattern whose matches are the places to try. It binds the rule's captures."""
        subjects = (step.subject for step in self.steps(forward) if step.subject)
        return next(subjects, self.keys[0] if self.keys else None)

    def edits(self, entries: Mapping[str, Any], forward: bool) -> Iterator[Edit]:
        """Every place in a dict where the rule recognises its case."""
        anchor, steps = self.anchor(forward), self.steps(forward)
        if anchor is None or not (forward or steps):
            return
        for key in entries:
            if isinstance(key, str) and (bindings := anchor.match(key)) is not None:
                edit = Edit(entries, bindings)
                if all(edit.key(needed) in edit for needed in self.keys) and all(
                    s.apply(edit) for s in steps
                ):
                    yield edit

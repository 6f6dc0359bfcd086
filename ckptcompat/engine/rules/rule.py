"""A rule: one change between releases, as its file in `rules/` describes it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any

from packaging.version import Version

from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.reports import Grade
from ckptcompat.engine.draft import DictDraft
from ckptcompat.transforms.base import Guard, Transform
from ckptcompat.transforms.edit import Edit
from ckptcompat.transforms.patterns import Pattern
from ckptcompat.transforms.torch_history.layers import Declaration, Unwrap


class Scope(StrEnum):
    WEIGHTS = "weights"
    SCHEDULER = "scheduler"
    OPTIMIZER = "optimizer"
    # Each parameter group, and the state of each parameter.
    GROUP = "optimizer-group"
    STATE = "optimizer-state"


class Age(StrEnum):
    """How a dict stands to a rule's release."""

    OLDER = "older"
    UNDATED = "undated"
    NEWER = "newer"


class Action(StrEnum):
    APPLY = "apply"
    ASK = "ask"
    LEAVE = "leave"


@dataclass(frozen=True, eq=False)
class Rule:
    """One case of a rule file. The cases of a file share its id and its texts."""

    id: str
    title: str
    # PyTorch's release, or else that of `library`, which `to` says nothing about.
    release: Version | None
    library: str | None
    # Earlier releases that had the new form too, before it was taken back.
    also_in: tuple[Version, ...]
    # The release that brought the old form. For earlier ones another rule knows better.
    old_form_since: Version | None
    grade: Grade
    reverse_grade: Grade
    explanation: str
    source: str
    # What the report says when the rule is left undecided.
    question: str
    without_model: Mapping[Age, Action]
    with_model: Mapping[Age, Action]
    # It applies even where the model lacks its result, which another rule may take further.
    is_eager: bool
    # Advice about what older releases cannot hold.
    is_for_downgrades: bool
    # The values of `form` that ask for it backwards and forwards.
    forms: tuple[str, ...]
    scope: Scope
    # Keys that are present both before and after the change, and keys that are absent before it.
    keys: tuple[Pattern, ...]
    without: tuple[Pattern, ...]
    # Layers of the model, and the classes one of which each must be for the rule to apply.
    layers: Mapping[Pattern, tuple[str, ...]]
    transforms: tuple[Transform, ...]
    example: Mapping[str, Mapping[str, Any]]

    @cached_property
    def declaration(self) -> Declaration | None:
        return next((step for step in self.transforms if isinstance(step, Declaration)), None)

    @property
    def wrapper(self) -> str | None:
        return self.declaration.segment if isinstance(self.declaration, Unwrap) else None

    @property
    def is_advice(self) -> bool:
        return all(isinstance(step, Guard) for step in self.transforms)

    @cached_property
    def inverses(self) -> tuple[Transform, ...]:
        """Empty unless the rule can run backwards."""
        inverses = tuple(inverse for step in reversed(self.transforms) if (inverse := step.inverse()))
        return inverses if len(inverses) == len(self.transforms) and not self.is_advice else ()

    def holds_in(self, release: Version) -> bool:
        """Whether that release of PyTorch has the new form."""
        if self.library or not self.release or release in self.also_in:
            return True
        return not (self.old_form_since or release) <= release < self.release

    def steps(self, forward: bool) -> tuple[Transform, ...]:
        return self.transforms if forward else self.inverses

    def anchor(self, forward: bool) -> Pattern | None:
        """The key whose matches are the places to try. Without one, the model's layers are."""
        return self._anchors[forward]

    @cached_property
    def _anchors(self) -> dict[bool, Pattern | None]:
        first, last = (
            [*(s.subject for s in steps if s.subject and not (is_back and isinstance(s, Guard))), *self.keys]
            for is_back, steps in enumerate((self.transforms, self.inverses))
        )
        # Backwards, only a pattern that gives every capture a value will do.
        complete = (
            pattern for pattern in last if not first or pattern.captures.keys() >= first[0].captures.keys()
        )
        return {True: next(iter(first), None), False: next(complete, None)}

    def edits(self, section: DictDraft, target: ModelSpec | None, forward: bool) -> Iterator[Edit]:
        """Every place in a dict where the rule recognises its case."""
        steps, scene = self.steps(forward), section.scene(target)
        if not (forward or steps):
            return
        for bindings in self.places(section, target, forward):
            edit = Edit(scene, bindings)
            is_excluded = forward and any(key in edit for key in self.without)
            if (
                not is_excluded
                and all(key in edit for key in self.keys)
                and all(s.apply(edit) for s in steps)
            ):
                yield edit

    def places(
        self, section: DictDraft, target: ModelSpec | None, forward: bool
    ) -> Iterator[Mapping[str, str]]:
        if anchor := self.anchor(forward):
            names = section.entries if all(section.mentions(p.literal) for p in (anchor, *self.keys)) else ()
        elif not self.layers:
            return
        else:
            anchor, classes = next(iter(self.layers.items()))
            names = (
                {path: None for path, x in target.layers.items() if x.classes & {*classes}} if target else ()
            )
        for name in names:
            if isinstance(name, str) and anchor.literal in name and (found := anchor.match(name)) is not None:
                yield found

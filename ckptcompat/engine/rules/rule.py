"""A rule: one change between releases, as its file in `rules/` describes it."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from functools import cached_property, partial
from typing import Any

from packaging.version import Version

from ckptcompat.core.keys import layer_of, leaf_of
from ckptcompat.core.reports import Grade
from ckptcompat.engine.draft import DictDraft
from ckptcompat.transforms.base import Expectation, Transform
from ckptcompat.transforms.edit import Edit
from ckptcompat.transforms.patterns import Bindings, Pattern
from ckptcompat.transforms.torch_history.layers import Declaration


class Policy(Enum):
    """When a rule that matches is applied."""

    # Built-in rules, and all wrappers: until nothing changes. With a model, only where that needs them,
    # which may be backwards.
    WHERE_NEEDED = auto()
    # Users' rules: once, in their order, unless a model would be worse off. One that is idle is flagged.
    WHEREVER_IT_MATCHES = auto()


class Scope(StrEnum):
    """The kind of dict that a rule works on."""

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
    ASSUME = "assume"
    ASK = "ask"
    LEAVE = "leave"


@dataclass(frozen=True, eq=False)
class Rule:
    """One case of a rule file. The cases of a file share its id and its texts."""

    id: str
    title: str
    policy: Policy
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
    def is_advice(self) -> bool:
        return all(isinstance(step, Expectation) for step in self.transforms)

    @cached_property
    def inverses(self) -> tuple[Transform, ...]:
        """The transforms that undo it. Empty unless it can run backwards."""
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
        first = [*(step.subject for step in self.transforms if step.subject), *self.keys]
        undoing = (step for step in self.inverses if not isinstance(step, Expectation))
        last = [*(step.subject for step in undoing if step.subject), *self.keys]
        # Backwards, only a pattern that gives every capture a value will do.
        complete = (key for key in last if not first or key.captures.keys() >= first[0].captures.keys())
        return {True: next(iter(first), None), False: next(complete, None)}

    def edits(self, draft: DictDraft, forward: bool, **facts: Any) -> Iterator[Edit]:
        """An edit for every place where the rule recognises its case. `facts` are fields of `DictView`."""
        steps = self.steps(forward)
        if not ((forward or steps) and (places := list(self.places(draft, forward)))):
            return
        view = draft.view()._replace(leaves=partial(_leaves, draft.entries, {}), **facts)
        for bindings in places:
            edit = Edit(view, bindings)
            if forward and any(key in edit for key in self.without):
                continue
            if all(key in edit for key in self.keys) and all(step.apply(edit) for step in steps):
                yield edit

    def places(self, draft: DictDraft, forward: bool) -> Iterator[Bindings]:
        """The captures of each key, or else each of the model's layers, that the rule's anchor matches."""
        anchor = self.anchor(forward)
        if anchor and all(draft.mentions(pattern.literal) for pattern in (anchor, *self.keys)):
            names = list(draft.entries)
        elif not anchor and self.layers and draft.model:
            anchor, classes = next(iter(self.layers.items()))
            names = [path for path, layer in draft.model.layers.items() if layer.classes & {*classes}]
        else:
            return
        for name in names:
            if isinstance(name, str) and anchor.literal in name and (found := anchor.match(name)) is not None:
                yield found


def _leaves(entries: Mapping[Any, Any], by_layer: dict[str, set[str]], layer: str) -> Set[str]:
    if not by_layer:  # Few rules ask, so it is filled for the first that does.
        for key in map(str, entries):
            by_layer.setdefault(layer_of(key), set()).add(leaf_of(key))
    return by_layer.get(layer, frozenset())

"""Decides, place by place, whether a rule applies to one dict, and in which direction."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import starmap
from typing import Any

from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.options import spell
from ckptcompat.core.reports import Change, Grade, Origin
from ckptcompat.engine.dating import age_of
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.rules.rule import Action, Age, Rule, Scope
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.transforms.edit import Edit


@dataclass
class Rewriter:
    section: DictDraft
    scope: Scope
    origin: Origin
    options: PlanSettings
    target: ModelSpec | None = None
    # An earlier migration fitted this dict to a model.
    is_settled: bool = False
    # What tells its age, if not the dict itself.
    dated_by: dict[Any, Any] | None = None
    # No rule is applied twice at one place, even if `apply` asks for it.
    _done: set[tuple[Rule, tuple[str, ...]]] = field(default_factory=set)
    # The entries that were last found to fit the model. Every change makes new ones.
    _fitting: dict[Any, Any] | None = None

    def upgrade(self) -> list[Change]:
        """Apply the built-in rules that hold in the release asked for."""
        rules = [
            rule for rule in self._rules if rule.holds_in(self.options.to) and not rule.is_for_downgrades
        ]
        changes: list[Change] = []
        while True:  # One rule can bring a key to the name under which another knows it.
            found = [change for rule in rules for change in self._bring_up_to_date(rule)]
            if not any(change.applied for change in found):
                return changes + found
            changes += [change for change in found if change.applied]

    def downgrade(self) -> list[Change]:
        """Undo the rules that the release asked for does not know, newest first."""
        rules = [rule for rule in reversed(self._rules) if not rule.holds_in(self.options.to)]
        changes = [change for rule in rules for change in self.undo(rule)]
        advice = (rule for rule in rules if rule.is_for_downgrades)
        return changes + merged(
            self._question(r, edit) for r in advice for edit in self._edits(r, forward=True)
        )

    def undo(self, rule: Rule) -> list[Change]:
        edits = self._edits(rule, forward=False)
        return self._carry_out(
            rule, [(edit, self._reverse_action(rule, edit)) for edit in edits], forward=False
        )

    def own_edits(self, rule: Rule) -> list[Edit]:
        return self._edits(rule, forward=rule.holds_in(self.options.to))

    def apply_own(self, rule: Rule, edits: list[Edit]) -> list[Change]:
        """A user's rule applies wherever it matches, unless the model is better off without it."""
        if not rule.holds_in(self.options.to):
            return self._carry_out(rule, [(e, self._reverse_action(rule, e)) for e in edits], forward=False)
        is_needless = self.target and any(_is_harmful(edit, self.target) for edit in edits)
        for edit in filter(_leaves_no_trace, edits):
            if rule.id in self.origin.rules:
                edit.doubt = "an earlier migration applied it already"
            elif is_needless:
                edit.doubt = "the other keys that it matches are as the model needs them already"
        age = self._age(rule)
        return self._carry_out(
            rule, [(e, self._decide(rule, e, age, is_eager=True)) for e in edits], forward=True
        )

    @cached_property
    def _rules(self) -> list[Rule]:
        return [rule for rule in self.options.rules if rule.scope is self.scope and not rule.declaration]

    def _edits(self, rule: Rule, forward: bool) -> list[Edit]:
        edits = rule.edits(self.section, self.target, forward)
        return [edit for edit in edits if _place(rule, edit) not in self._done]

    def _age(self, rule: Rule) -> Age:
        release = None if rule.library else rule.release
        return age_of(self.dated_by or self.section.node, self.origin, release)

    def _bring_up_to_date(self, rule: Rule) -> list[Change]:
        if rule.forms and self.options.form == rule.forms[0] and rule.forms[1] != "plain":
            return self.undo(rule)
        changes = []
        is_asked_for = self._is_form_chosen(rule) or bool(self.options.asking(rule.id))
        actions = rule.with_model if self.target else rule.without_model
        if (is_asked_for or {*actions.values()} != {Action.LEAVE}) and (
            edits := self._edits(rule, forward=True)
        ):
            age = self._age(rule)
            decided = [(edit, self._decide(rule, edit, age, rule.is_eager)) for edit in edits]
            is_guess = age is Age.NEWER and self.scope is Scope.WEIGHTS and not (is_asked_for or self.target)
            changes = self._carry_out(rule, decided, forward=True, is_guess=is_guess)
        if self.target and not self._fits(self.target):
            reverse = self._edits(rule, forward=False)
            needed = [edit for edit in reverse if edit.keys and _is_needed(rule, edit, self.target)]
            changes += self._carry_out(
                rule, [(e, self._unless_in_doubt(rule, e)) for e in needed], forward=False
            )
        return changes

    def _fits(self, target: ModelSpec) -> bool:
        """Then the model needs no rule undone, and the search for places to undo one can be spared."""
        entries = self.section.entries
        if entries is not self._fitting and entries.keys() == target.slots.keys():
            self._fitting = entries if all(starmap(target.takes, entries.items())) else None
        return entries is self._fitting

    def _is_form_chosen(self, rule: Rule) -> bool:
        return bool(rule.forms) and self.options.form == rule.forms[1]

    def _decide(self, rule: Rule, edit: Edit, age: Age, is_eager: bool) -> Action:
        if self.target:
            is_wanted = (
                not _is_harmful(edit, self.target) if is_eager else _is_needed(rule, edit, self.target)
            )
            if not (is_wanted and _has_layers(rule, edit, self.target)):
                return Action.LEAVE
            action = rule.with_model[age]
        elif self._is_form_chosen(rule):
            action = Action.APPLY
        else:
            action = Action.LEAVE if self.is_settled and rule in self._rules else rule.without_model[age]
        if action is Action.APPLY and not rule.is_advice:
            return self._unless_in_doubt(rule, edit)
        if self.options.covers(rule.id, _keys(rule, edit), self.section):
            return Action.APPLY
        return Action.LEAVE if action is Action.LEAVE else Action.ASK

    def _unless_in_doubt(self, rule: Rule, edit: Edit) -> Action:
        is_forced = self.options.covers(rule.id, _keys(rule, edit), self.section)
        return Action.ASK if edit.doubt and not is_forced else Action.APPLY

    def _reverse_action(self, rule: Rule, edit: Edit) -> Action:
        """The model is today's, so its layers say whether this really is the rule's new form."""
        is_other_layer = self.target and not _has_layers(rule, edit, self.target)
        return Action.LEAVE if is_other_layer else self._unless_in_doubt(rule, edit)

    def _carry_out(
        self, rule: Rule, decided: list[tuple[Edit, Action]], forward: bool, is_guess: bool = False
    ) -> list[Change]:
        grade = rule.grade if forward else rule.reverse_grade
        if is_guess and grade is Grade.EXACT:
            grade = Grade.ASSUMED
        elif not forward and self.target and rule.layers and grade is Grade.ASSUMED:
            grade = rule.grade
        if accepted := [edit for edit, action in decided if action is Action.APPLY]:
            self.section.accept(accepted)
            self._done.update(_place(rule, edit) for edit in accepted)
        return merged(
            self._question(rule, edit) if action is Action.ASK else self._change(rule, edit, grade, forward)
            for edit, action in decided
            if action is not Action.LEAVE
        )

    def _change(self, rule: Rule, edit: Edit, grade: Grade, forward: bool) -> Change:
        phrases = *(step.describe(edit.bindings) for step in rule.steps(forward)), edit.loss
        message = ", ".join(filter(None, phrases)) or "noted the layer's layout in _metadata"
        grade = Grade.LOSSY if edit.is_lossy else grade
        hint = f"{spell(skip_rules=[rule.id])} turns this off." if grade is Grade.ASSUMED else ""
        return Change(rule.id, grade, message, self.section.name, tuple(_keys(rule, edit)), hint)

    def _question(self, rule: Rule, edit: Edit) -> Change:
        message = f"{rule.question}; {edit.doubt}" if edit.doubt else rule.question
        if rule.is_advice:
            hint = f"`ckptcompat rules {rule.id}` explains."
        elif self.target and not edit.doubt:
            message = f"the model has no place for these, but they date from PyTorch {rule.release} or later"
            hint = f"Giving them up may change the output; {spell(apply=[rule.id])} does it anyway."
        elif self.scope is Scope.WEIGHTS and not self.target:
            hint = f"{spell('model')} decides it; {spell(apply=[rule.id])} applies it (:LAYER limits it)."
        else:
            hint = f"{spell(apply=[rule.id])} applies it."
        return Change(rule.id, Grade.UNDECIDED, message, self.section.name, tuple(_keys(rule, edit)), hint)


def _place(rule: Rule, edit: Edit) -> tuple[Rule, tuple[str, ...]]:
    return rule, tuple(edit.bindings.values())


def _keys(rule: Rule, edit: Edit) -> list[str]:
    anchor = rule.anchor(forward=True)
    return edit.keys or [edit.key(pattern) for pattern in rule.keys or ([anchor] if anchor else rule.layers)]


def _is_needed(rule: Rule, edit: Edit, target: ModelSpec) -> bool:
    """Whether the model has what the edit makes, and lacks what it takes away."""
    gone = [key for key in edit.removed if key not in edit.written]
    if any(key in target.slots for key in gone):
        return False
    if not all(key in target.slots for key in (*map(edit.key, rule.keys), *edit.written)):
        return False
    if gone or not edit.written or any(key not in edit.entries for key in edit.written):
        return True
    is_mended = any(not target.takes(key, edit.entries[key]) for key in edit.written)
    return is_mended and all(target.takes(key, value) for key, value in edit.written.items())


def _is_harmful(edit: Edit, target: ModelSpec) -> bool:
    """Whether the model takes what the edit replaces, but not what it makes."""
    replaced = {key for key in (*edit.removed, *edit.written) if key in edit.entries}
    takes_old = bool(replaced) and all(
        target.takes(key, edit.entries[key]) if key in edit.written else key in target.slots
        for key in replaced
    )
    return takes_old and not all(target.takes(key, value) for key, value in edit.written.items())


def _leaves_no_trace(edit: Edit) -> bool:
    """Whether the result looks like what it was made from, as a square matrix does when it is transposed."""
    return bool(edit.written) and edit.written.keys() == edit.removed.keys()


def _has_layers(rule: Rule, edit: Edit, target: ModelSpec) -> bool:
    return all(target.layer(edit.key(layer)).classes & {*classes} for layer, classes in rule.layers.items())


def merged(changes: Iterable[Change]) -> list[Change]:
    keys: dict[tuple[str, Grade, str, str, str], list[str]] = {}
    for change in changes:
        keys.setdefault((change.rule, change.grade, change.message, change.path, change.hint), []).extend(
            change.keys
        )
    return [
        Change(rule, grade, message, path, tuple(dict.fromkeys(names)), hint)
        for (rule, grade, message, path, hint), names in keys.items()
    ]

"""Decides, place by place, which rules apply to one dict and in which direction."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ckptcompat.engine import wrappers
from ckptcompat.engine.dating import age_of
from ckptcompat.engine.options import Options
from ckptcompat.engine.rules import Action, Age, Rule, Scope
from ckptcompat.engine.section import Section
from ckptcompat.engine.target import Target
from ckptcompat.reports import Change, Grade, Origin
from ckptcompat.transforms.edit import Edit


@dataclass
class Rewriter:
    section: Section
    scope: Scope
    origin: Origin
    options: Options
    target: Target | None = None
    # An earlier migration fitted this dict to a model.
    is_settled: bool = False

    def run(self) -> list[Change]:
        changes = self._wrappers() if self.scope is Scope.WEIGHTS else []
        rules = [rule for rule in self.options.rules if rule.scope is self.scope and not rule.wrapper]
        current = [rule for rule in rules if rule.holds_in(self.options.to)]
        # One rule can bring a key to the name under which the model asks for another, so repeat.
        for _ in range(len(current)):
            found = [change for rule in current for change in self._bring_up_to_date(rule)]
            changes += [change for change in found if change.applied]
            if not (self.target and any(change.applied for change in found)):
                changes += [change for change in found if not change.applied]
                break
        for rule in reversed(rules):
            if rule not in current:
                changes += self._undo(rule, list(rule.edits(self.section.entries, forward=False)))
        return changes

    def _wrappers(self) -> list[Change]:
        if self.target:
            return wrappers.fit_wrappers(self.section, self.target, self.options)
        if self.is_settled and not any(decision.rule.wrapper for decision in self.options.decisions):
            return []
        return wrappers.strip_wrappers(self.section, self.options)

    def _bring_up_to_date(self, rule: Rule) -> list[Change]:
        edits = list(rule.edits(self.section.entries, forward=True))
        age = age_of(self.section.node, self.origin, rule.release) if edits else Age.UNDATED
        accepted, changes = [], []
        for edit in edits:
            is_forced = self.options.forces(rule, edit.keys)
            action = Action.APPLY if is_forced else self._decide(rule, edit, age)
            if action is Action.ASK:
                changes.append(self._question(rule, edit))
            elif action is Action.APPLY:
                accepted.append(edit)
                is_guess = age is Age.NEWER and not (is_forced or self.target) and rule.grade is Grade.EXACT
                changes.append(
                    self._change(rule, edit, Grade.ASSUMED if is_guess else rule.grade, forward=True)
                )
        if accepted:
            self.section.accept(accepted)
        if self.target and not self.options.mentions(rule):
            reverse = rule.edits(self.section.entries, forward=False)
            changes += self._undo(rule, [edit for edit in reverse if _is_needed(rule, edit, self.target)])
        return _merged(changes)

    def _decide(self, rule: Rule, edit: Edit, age: Age) -> Action:
        if self.target is None:
            action = Action.LEAVE if self.is_settled else rule.without_model[age]
            return Action.ASK if edit.doubt and action is Action.APPLY else action
        if not (_is_needed(rule, edit, self.target) and _has_layers(rule, edit, self.target)):
            return Action.LEAVE
        if not rule.transforms:
            return Action.ASK if age is Age.OLDER else Action.LEAVE
        # The release that would excuse the loss did not write this dict.
        return Action.ASK if rule.grade is Grade.LOSSY and age is Age.NEWER else Action.APPLY

    def _undo(self, rule: Rule, edits: list[Edit]) -> list[Change]:
        if edits:
            self.section.accept(edits)
        is_checked = self.target is not None and rule.reverse_grade is Grade.ASSUMED
        grade = rule.grade if is_checked else rule.reverse_grade
        return _merged(self._change(rule, edit, grade, forward=False) for edit in edits)

    def _change(self, rule: Rule, edit: Edit, grade: Grade, forward: bool) -> Change:
        message = ", ".join(filter(None, (step.describe(edit.bindings) for step in rule.steps(forward))))
        grade = Grade.LOSSY if edit.dropped else grade
        hint = f"--skip-rule {rule.id} turns this off." if grade is Grade.ASSUMED else ""
        return Change(rule.id, grade, message, self.section.name, tuple(edit.keys), hint)

    def _question(self, rule: Rule, edit: Edit) -> Change:
        keys = edit.keys or [edit.key(pattern) for pattern in rule.keys]
        message = f"{rule.question}; {edit.doubt}" if edit.doubt else rule.question
        if not rule.transforms:
            hint = f"`ckptcompat rules {rule.id}` explains."
        elif self.target:
            message = f"the model has no place for these, but they date from PyTorch {rule.release} or later"
            hint = f"Giving them up may change the output; --apply {rule.id} does it anyway."
        elif self.scope is Scope.WEIGHTS:
            hint = f"--model decides it; --apply {rule.id}[:LAYER] applies it."
        else:
            hint = f"--apply {rule.id} applies it."
        return Change(rule.id, Grade.UNDECIDED, message, self.section.name, tuple(keys), hint)


def _is_needed(rule: Rule, edit: Edit, target: Target) -> bool:
    """Whether the model has what the edit makes, and lacks what it takes away."""
    if not all(edit.key(pattern) in target.slots for pattern in rule.keys):
        return False
    if any(key in target.slots for key in edit.removed if key not in edit.written):
        return False
    return all(
        key in target.slots
        and (
            edit.sources[key] != key
            or (target.takes(key, value) and not target.takes(key, edit.entries[key]))
        )
        for key, value in edit.written.items()
    )


def _has_layers(rule: Rule, edit: Edit, target: Target) -> bool:
    return all(
        not target.layers.get(edit.key(layer), frozenset()).isdisjoint(classes)
        for layer, classes in rule.layers.items()
    )


def _merged(changes: Iterable[Change]) -> list[Change]:
    keys: dict[Change, list[str]] = {}
    for change in changes:
        keys.setdefault(replace(change, keys=()), []).extend(change.keys)
    return [replace(change, keys=tuple(names)) for change, names in keys.items()]

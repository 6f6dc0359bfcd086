"""Decides, place by place, whether a rule applies to one dict, and in which direction."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import starmap
from typing import Any

from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.options import spell
from ckptcompat.core.reports import Change, Grade, Origin
from ckptcompat.engine.dating import age_of, reaches, training_age_of
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.rules.rule import Action, Age, Policy, Rule, Scope
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.transforms.edit import Edit


@dataclass
class Rewriter:
    """Applies rules to a draft, and reports in it what they did and what they left undecided."""

    draft: DictDraft
    scope: Scope
    origin: Origin
    settings: PlanSettings
    # An earlier migration fitted this dict to a model.
    is_settled: bool = False
    # What tells its age, if not the dict itself.
    dated_by: dict[Any, Any] | None = None
    # What the verbs may know of its optimizer or scheduler, as fields of `DictView`.
    facts: dict[str, Any] = field(default_factory=dict)
    # No rule is applied twice at one place, even if `apply` asks for it.
    _done: set[tuple[Rule, tuple[str, ...]]] = field(default_factory=set)
    # The entries that were last found to fit the model. Every change makes new ones.
    _fitting: dict[Any, Any] | None = None

    def __post_init__(self) -> None:
        self.model = self.draft.model
        self._rules = self.settings.rules.under(Policy.WHERE_NEEDED, self.scope)

    def upgrade(self) -> None:
        """Apply the rules that hold in the release asked for, where they are needed."""
        rules = [r for r in self._rules if r.holds_in(self.settings.to) and not r.is_for_downgrades]
        while True:  # One rule can bring a key to the name under which another knows it.
            found = [change for rule in rules for change in self._bring_up_to_date(rule)]
            applied = [change for change in found if change.applied]
            self.draft.changes += applied or found  # Only the questions of the last round remain.
            if not applied:
                return

    def downgrade(self) -> None:
        """Undo the rules that the release asked for does not know, newest first."""
        rules = [rule for rule in reversed(self._rules) if not rule.holds_in(self.settings.to)]
        for rule in rules:
            self.draft.changes += self._undo(rule, self._edits(rule, forward=False))
        for rule in rules:
            if rule.is_for_downgrades:
                self.draft.changes += (self._question(rule, e) for e in self._edits(rule, forward=True))

    def edits(self, rule: Rule) -> list[Edit]:
        """What a rule would do for the release asked for, which may be to run backwards."""
        return self._edits(rule, forward=rule.holds_in(self.settings.to))

    def apply_wherever(self, rule: Rule, edits: list[Edit]) -> bool:
        """Carry out such edits unless the model is better off without. Return whether any is reported."""
        forward = rule.holds_in(self.settings.to)
        if forward and (reason := self._sign_of_being_done(rule, edits)):
            for edit in filter(_leaves_no_trace, edits):
                edit.undecided_because = reason
        changes = self._apply(rule, edits) if forward else self._undo(rule, edits)
        self.draft.changes += changes
        return bool(changes)

    def _sign_of_being_done(self, rule: Rule, edits: list[Edit]) -> str:
        if rule.id in self.origin.rules:
            return "an earlier migration applied it already"
        is_needless = self.model and any(_is_harmful(edit, self.model) for edit in edits)
        return "the other keys that it matches are as the model needs them already" if is_needless else ""

    def _edits(self, rule: Rule, forward: bool) -> list[Edit]:
        edits = rule.edits(self.draft, forward, **self.facts)
        return [edit for edit in edits if _place(rule, edit) not in self._done]

    def _bring_up_to_date(self, rule: Rule) -> list[Change]:
        if rule.forms and self.settings.form == rule.forms[0] and rule.forms[1] != "plain":
            return self._undo(rule, self._edits(rule, forward=False))
        changes = []
        is_asked_for = self._is_form_chosen(rule) or bool(self.settings.options_for(rule.id))
        actions = rule.with_model if self.model else rule.without_model
        if is_asked_for or {*actions.values()} != {Action.LEAVE}:
            changes = self._apply(rule, self._edits(rule, forward=True), is_asked_for)
        if self.model and not self._fits(self.model):
            reverse = self._edits(rule, forward=False)
            needed = [edit for edit in reverse if edit.keys and _is_needed(rule, edit, self.model)]
            changes += self._carry_out_backwards(rule, needed)
        return changes

    def _apply(self, rule: Rule, edits: list[Edit], is_asked_for: bool = True) -> list[Change]:
        if not edits:
            return []
        age = self._age(rule)
        is_guess = age is Age.NEWER and self.scope is Scope.WEIGHTS and not (is_asked_for or self.model)
        grade = Grade.ASSUMED if is_guess and rule.grade is Grade.EXACT else rule.grade
        return self._carry_out(rule, [(e, self._decide(rule, e, age)) for e in edits], grade, forward=True)

    def _age(self, rule: Rule) -> Age:
        node, release = self.dated_by or self.draft.node, None if rule.library else rule.release
        if self.scope is Scope.WEIGHTS:
            return age_of(node, self.origin, release)
        was_undone = rule.id in self.origin.rules or rule.policy is Policy.WHEREVER_IT_MATCHES
        return training_age_of(node, self.origin, release, was_undone)

    def _undo(self, rule: Rule, edits: list[Edit]) -> list[Change]:
        # The model is today's, so its layers say whether this really is the rule's new form.
        edits = [edit for edit in edits if edit.is_torchs is not False]
        edits = [edit for edit in edits if not self.model or _has_layers(rule, edit, self.model)]
        return self._carry_out_backwards(rule, edits)

    def _carry_out_backwards(self, rule: Rule, edits: list[Edit]) -> list[Change]:
        is_confirmed = self.model and rule.layers and rule.reverse_grade is Grade.ASSUMED
        grade = rule.grade if is_confirmed else rule.reverse_grade
        decided = [(edit, self._unless_in_doubt(rule, edit)) for edit in edits]
        return self._carry_out(rule, decided, grade, forward=False)

    def _fits(self, model: ModelSpec) -> bool:
        """Whether the draft fits the model as it is, which spares the search for rules to undo."""
        entries = self.draft.entries
        if entries is not self._fitting and entries.keys() == model.entries.keys():
            self._fitting = entries if all(starmap(model.takes, entries.items())) else None
        return entries is self._fitting

    def _is_form_chosen(self, rule: Rule) -> bool:
        return bool(rule.forms) and self.settings.form == rule.forms[1]

    def _decide(self, rule: Rule, edit: Edit, age: Age) -> Action:
        is_optional = rule.policy is Policy.WHERE_NEEDED
        if self.model:
            if is_optional and not rule.is_eager:
                is_wanted = _is_needed(rule, edit, self.model)
            elif is_optional:
                is_wanted = not _is_taken_as_it_is(rule, edit, self.model)
            else:
                is_wanted = not _is_harmful(edit, self.model)
            if not (is_wanted and _has_layers(rule, edit, self.model)):
                return Action.LEAVE
            action = rule.with_model[age]
        elif self._is_form_chosen(rule):
            action = Action.APPLY
        else:
            action = Action.LEAVE if self.is_settled and is_optional else rule.without_model[age]
            if action is Action.APPLY and is_optional and self._is_out_of_its_time(rule, edit, age):
                action = Action.ASK if edit.assumed_because() else Action.ASSUME
        action = self._by_live_class(edit, action)
        if action is Action.ASSUME:
            edit.assume(f"the file is not known to be older than {rule.release}")
            action = Action.APPLY
        if action is Action.APPLY and not rule.is_advice:
            return self._unless_in_doubt(rule, edit)
        if self.settings.mark_used(rule.id, _keys(rule, edit), self.draft):
            return Action.APPLY
        return Action.LEAVE if action is Action.LEAVE else Action.ASK

    def _is_out_of_its_time(self, rule: Rule, edit: Edit, age: Age) -> bool:
        """Whether a newer file holds the old form: it was saved again, or an author's own code wrote it."""
        if self.scope is not Scope.WEIGHTS or age is Age.OLDER or rule.library or not rule.release:
            return False
        return bool(edit.keys) and reaches([self.origin.earliest], rule.release)

    def _by_live_class(self, edit: Edit, action: Action) -> Action:
        """The class that is to load it settles what the file's age and fields leave open."""
        if edit.is_torchs is False and (action is Action.ASK or edit.foreign_because):
            return Action.LEAVE
        if edit.is_torchs and self.scope is not Scope.WEIGHTS and not edit.undecided_because:
            return Action.APPLY
        return action

    def _unless_in_doubt(self, rule: Rule, edit: Edit) -> Action:
        is_forced = self.settings.mark_used(rule.id, _keys(rule, edit), self.draft)
        return Action.ASK if edit.doubt and not is_forced else Action.APPLY

    def _carry_out(
        self, rule: Rule, decided: list[tuple[Edit, Action]], grade: Grade, forward: bool
    ) -> list[Change]:
        if accepted := [edit for edit, action in decided if action is Action.APPLY]:
            self.draft.accept(accepted)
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
        hint = f"{spell(skip_rules=[rule.id])} turns this off."
        if grade is not Grade.LOSSY and (reason := edit.assumed_because()):
            if self.settings.mark_used(rule.id, _keys(rule, edit), self.draft):
                grade = Grade.EXACT
            else:
                grade, message = Grade.ASSUMED, f"{message}; {reason}"
                if rule.holds_in(self.settings.to):
                    limit = " (:LAYER limits it)" if self.scope is Scope.WEIGHTS else ""
                    hint = f"{spell(apply=[rule.id])} confirms it{limit}; {hint}"
        hint = hint if grade is Grade.ASSUMED else ""
        return Change(rule.id, grade, message, self.draft.name, tuple(_keys(rule, edit)), hint)

    def _question(self, rule: Rule, edit: Edit) -> Change:
        message = f"{rule.question}; {edit.doubt}" if edit.doubt else rule.question
        if rule.is_advice:
            hint = f"`ckptcompat rules {rule.id}` explains."
        elif not rule.holds_in(self.settings.to):  # `apply` does not reach a downgrade.
            is_open = self.scope is Scope.WEIGHTS and not self.model
            hint = f"{spell('model')} decides it." if is_open else "A rule file of your own can change it."
        elif self.model and not edit.doubt:
            message = f"the model has no place for these, but they date from PyTorch {rule.release} or later"
            hint = f"Giving them up may change the output; {spell(apply=[rule.id])} does it anyway."
        elif self.scope is Scope.WEIGHTS and not self.model:
            hint = f"{spell('model')} decides it; {spell(apply=[rule.id])} applies it (:LAYER limits it)."
        else:
            hint = f"{spell(apply=[rule.id])} applies it."
        return Change(rule.id, Grade.UNDECIDED, message, self.draft.name, tuple(_keys(rule, edit)), hint)


def _place(rule: Rule, edit: Edit) -> tuple[Rule, tuple[str, ...]]:
    return rule, tuple(edit.bindings.values())


def _keys(rule: Rule, edit: Edit) -> list[str]:
    anchor = rule.anchor(forward=True)
    return edit.keys or [edit.key(pattern) for pattern in rule.keys or ([anchor] if anchor else rule.layers)]


def _is_needed(rule: Rule, edit: Edit, model: ModelSpec) -> bool:
    """Whether the model has what the edit makes, and lacks what it takes away."""
    gone = [key for key in edit.removed if key not in edit.written]
    if any(key in model.entries for key in gone):
        return False
    if not all(key in model.entries for key in (*map(edit.key, rule.keys), *edit.written)):
        return False
    if gone or not edit.written or any(key not in edit.entries for key in edit.written):
        return True
    is_mended = any(not model.takes(key, edit.entries[key]) for key in edit.written)
    return is_mended and all(model.takes(key, value) for key, value in edit.written.items())


def _is_harmful(edit: Edit, model: ModelSpec) -> bool:
    """Whether the model takes what the edit replaces, but not what it makes."""
    replaced = {key for key in (*edit.removed, *edit.written) if key in edit.entries}
    takes_old = bool(replaced) and _takes_all(replaced, edit, model)
    return takes_old and not all(model.takes(key, value) for key, value in edit.written.items())


def _is_taken_as_it_is(rule: Rule, edit: Edit, model: ModelSpec) -> bool:
    """Whether the model takes the place as the file has it, so that no later rule is waiting for the edit."""
    if replaced := [key for key in (*edit.removed, *edit.written) if key in edit.entries]:
        return _takes_all(replaced, edit, model)
    is_foreign_addition = any(key not in model.entries for key in edit.written)
    return is_foreign_addition and all(edit.key(key) in model.entries for key in rule.keys)


def _takes_all(keys: Iterable[str], edit: Edit, model: ModelSpec) -> bool:
    return all(
        model.takes(key, edit.entries[key]) if key in edit.written else key in model.entries for key in keys
    )


def _leaves_no_trace(edit: Edit) -> bool:
    """Whether the result looks like what it was made from, as a square matrix does when it is transposed."""
    return bool(edit.written) and edit.written.keys() == edit.removed.keys()


def _has_layers(rule: Rule, edit: Edit, model: ModelSpec) -> bool:
    return all(model.layer(edit.key(layer)).classes & {*classes} for layer, classes in rule.layers.items())


def merged(changes: Iterable[Change]) -> list[Change]:
    """One change for all those that differ only in their keys."""
    keys: dict[tuple[str, Grade, str, str, str], list[str]] = {}
    for one in changes:
        keys.setdefault((one.rule, one.grade, one.message, one.path, one.hint), []).extend(one.keys)
    return [
        Change(rule, grade, message, path, tuple(dict.fromkeys(names)), hint)
        for (rule, grade, message, path, hint), names in keys.items()
    ]

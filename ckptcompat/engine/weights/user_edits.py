"""Carries out the user's own drops, renames and rules on one state dict.

Each is tried on the file's names, and if it finds none, later on the names that a refusal would show.
"""

from collections.abc import Iterable, Iterator

from ckptcompat.core.reports import Change, Grade, Origin
from ckptcompat.engine import steps
from ckptcompat.engine.rewriter import Rewriter
from ckptcompat.engine.rules.rule import Policy, Rule, Scope
from ckptcompat.engine.settings import KeyOption, PlanSettings
from ckptcompat.transforms.edit import Edit
from ckptcompat.transforms.general.entries import Add, Drop, RenameKey, Tie
from ckptcompat.transforms.general.tensors import Concatenate, Split

_CHANGES_KEYS = Add, Concatenate, Drop, RenameKey, Split, Tie


class UserEdits:
    def __init__(self, rewriter: Rewriter) -> None:
        self.rewriter, self.draft, self.settings = rewriter, rewriter.draft, rewriter.settings
        self._rules = self.settings.rules.under(Policy.WHEREVER_IT_MATCHES, Scope.WEIGHTS)
        # A second try must not find what a rename, or a rule that comes later, made in the first.
        self._renamed: set[str] = set()
        self._last_rule: dict[str, int] = {}

    def apply_unmatched(self) -> None:
        """Try the drops, renames and rules that have found nothing so far."""
        self._drop(self._unmatched(steps.DROP.id))
        if renames := self._unmatched(steps.RENAME.id):
            self._rename(renames)
        for number, rule in enumerate(self._rules):
            if rule not in self.draft.used:
                self._apply(number, rule)

    def report_misfires(self) -> None:
        """Flag the rules that found their first key, but could not be applied."""
        for number, rule in enumerate(self._rules):
            anchor, is_conditional = rule.anchor(forward=True), rule.keys or rule.without or rule.layers
            if not anchor or rule in self.draft.used:
                continue
            matches = map(anchor.fill, rule.places(self.draft, forward=True))
            if keys := [key for key in matches if self._is_open(number, [key])]:
                self.draft.used.add(rule)
                is_excused = is_conditional or self.draft.model or rule.id in self.rewriter.origin.rules
                if not (is_excused or any(rule.edits(self.draft, forward=True))):
                    message = "its first key matches, but its transforms do not fit the keys or shapes there"
                    self.draft.report(rule.id, Grade.UNDECIDED, message, keys)

    def _unmatched(self, id: str) -> list[KeyOption]:
        return [option for option in self.settings.options_for(id) if option not in self.draft.used]

    def _origins(self, keys: Iterable[str]) -> set[str]:
        return {origin for key in keys for origin in self.draft.lineage(key).origins}

    def _is_open(self, number: int, keys: list[str]) -> bool:
        return all(self._last_rule.get(origin, -1) < number for origin in self._origins(keys))

    def _apply(self, number: int, rule: Rule) -> None:
        edits = [edit for edit in self.rewriter.edits(rule) if self._is_open(number, edit.keys)]
        touched = self._origins(key for edit in edits for key in edit.keys)
        if self.rewriter.apply_wherever(rule, edits):
            self.draft.used.add(rule)
            self._last_rule |= dict.fromkeys(touched, number)

    def _drop(self, options: list[KeyOption]) -> None:
        edit = Edit(self.draft.view(), {})
        for option in options:
            for key in filter(option.where.covers, self.draft.entries):
                self.draft.used.add(option)
                edit.remove(key)
        if edit.removed:
            self.draft.accept([edit])
            self.draft.report(steps.DROP.id, Grade.LOSSY, "dropped, as asked", edit.keys)

    def _rename(self, options: list[KeyOption]) -> None:
        """Rename all at once, so that two layers can swap names. The first option that covers a key wins."""
        view, edits = self.draft.view(), []
        for key in [key for key in self.draft.entries if not self._origins([key]) & self._renamed]:
            for option in options:
                if option.to and (new := option.where.replace_start(key, option.to)):
                    self.draft.used.add(option)
                    self._renamed |= self._origins([key])
                    edits.append(Edit(view, {}))
                    edits[-1].move(key, new)
                    message = f"renamed, as {option.spelling} asks"
                    self.draft.report(steps.RENAME.id, Grade.EXACT, message, [key])
                    break
        if edits:
            self.draft.accept(edits)


def unused(settings: PlanSettings, used: set[object], origin: Origin, has_model: bool) -> Iterator[Change]:
    """Flag the user's options and rules that matched nothing in the whole file, as typos do."""
    for option in settings.key_options:
        if option not in used:
            message = f"{option.spelling} matched nothing"
            yield Change(option.id, Grade.UNDECIDED, message, hint="Check the pattern.")
    for rule in settings.rules.under(Policy.WHEREVER_IT_MATCHES, Scope.WEIGHTS):
        model_would_tell = has_model and any(isinstance(step, _CHANGES_KEYS) for step in rule.transforms)
        is_excused = rule in used or rule.id in origin.rules or rule.is_advice or model_would_tell
        if not is_excused and (anchor := rule.anchor(forward=True)):
            hint = "Check the pattern: it must match whole keys."
            yield Change(rule.id, Grade.UNDECIDED, f"{anchor.text} matched nothing", hint=hint)

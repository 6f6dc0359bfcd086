"""Carries out the user's own drops, renames and rules on one state dict.

Each is tried on the file's names, and if it finds none, later on the names that a refusal would show.
"""

from collections.abc import Iterable

from ckptcompat.core.reports import Change, Grade
from ckptcompat.engine.rewriter import Rewriter
from ckptcompat.engine.rules.rule import Rule, Scope
from ckptcompat.engine.settings import DROP, RENAME, KeyOption
from ckptcompat.transforms.edit import Edit
from ckptcompat.transforms.general.entries import Add, Drop, Rename, Tie
from ckptcompat.transforms.general.tensors import Concatenate, Split


class UserEdits:
    def __init__(self, rewriter: Rewriter) -> None:
        self.rewriter, self.section, self.options = rewriter, rewriter.section, rewriter.options
        # A second try must not find what a rename, or a rule that comes later, made in the first.
        self._renamed: set[str] = set()
        self._last_rule: dict[str, int] = {}

    def carry_out_pending(self) -> list[Change]:
        changes = self._drop(self._pending(DROP)) + self._rename(self._pending(RENAME))
        for number, rule in enumerate(self.options.own_rules):
            if rule.scope is Scope.WEIGHTS and rule not in self.section.requests_met:
                changes += self._apply(number, rule)
        return changes

    def misfires(self) -> list[Change]:
        """The rules that found their first key, but could not be applied."""
        changes = []
        for number, rule in enumerate(self.options.own_rules):
            anchor, is_conditional = rule.anchor(forward=True), rule.keys or rule.without or rule.layers
            if not anchor or rule.scope is not Scope.WEIGHTS or rule in self.section.requests_met:
                continue
            matches = map(anchor.fill, rule.places(self.section, None, forward=True))
            if keys := tuple(key for key in matches if self._is_open(number, [key])):
                self.section.requests_met.add(rule)
                is_excused = is_conditional or self.rewriter.target or rule.id in self.rewriter.origin.rules
                if not (is_excused or any(rule.edits(self.section, None, forward=True))):
                    message = "its first key matches, but its transforms do not fit the keys or shapes there"
                    changes.append(Change(rule.id, Grade.UNDECIDED, message, self.section.name, keys))
        return changes

    def _pending(self, id: str) -> list[KeyOption]:
        return [request for request in self.options.asking(id) if request not in self.section.requests_met]

    def _origins(self, keys: Iterable[str]) -> set[str]:
        return {origin for key in keys for origin in self.section.lineage(key).origins}

    def _is_open(self, number: int, keys: list[str]) -> bool:
        return all(self._last_rule.get(origin, -1) < number for origin in self._origins(keys))

    def _apply(self, number: int, rule: Rule) -> list[Change]:
        edits = [edit for edit in self.rewriter.own_edits(rule) if self._is_open(number, edit.keys)]
        touched = self._origins(key for edit in edits for key in edit.keys)
        if changes := self.rewriter.apply_own(rule, edits):
            self.section.requests_met.add(rule)
            self._last_rule |= dict.fromkeys(touched, number)
        return changes

    def _drop(self, requests: list[KeyOption]) -> list[Change]:
        edit = Edit(self.section.scene(None), {})
        for request in requests:
            for key in filter(request.where.covers, self.section.entries):
                self.section.requests_met.add(request)
                edit.remove(key)
        if not edit.removed:
            return []
        self.section.accept([edit])
        return [Change(DROP, Grade.LOSSY, "dropped, as asked", self.section.name, tuple(edit.keys))]

    def _rename(self, requests: list[KeyOption]) -> list[Change]:
        """All at once, so that two layers can swap names. The first request that covers a key takes it."""
        scene, edits, changes = self.section.scene(None), [], []
        for key in (
            [k for k in self.section.entries if not self._origins([k]) & self._renamed] if requests else ()
        ):
            for request in requests:
                if request.to and (new := request.where.replace_start(key, request.to)):
                    self.section.requests_met.add(request)
                    self._renamed |= self._origins([key])
                    edits.append(Edit(scene, {}))
                    edits[-1].move(key, new)
                    message = f"renamed, as {request.spelling} asks"
                    changes.append(Change(RENAME, Grade.EXACT, message, self.section.name, (key,)))
                    break
        if edits:
            self.section.accept(edits)
        return changes


def idle_rule(rule: Rule, has_model: bool) -> list[Change]:
    """A typo would otherwise pass in silence, unless the model would miss the keys that the rule changes."""
    shows_in_keys = any(
        isinstance(s, Add | Concatenate | Drop | Rename | Split | Tie) for s in rule.transforms
    )
    anchor = rule.anchor(forward=True)
    if not anchor or rule.is_advice or rule.scope is not Scope.WEIGHTS or (has_model and shows_in_keys):
        return []
    hint = "Check the pattern: it must match whole keys."
    return [Change(rule.id, Grade.UNDECIDED, f"{anchor.text} matched nothing", hint=hint)]

"""Applies the rules to a whole checkpoint."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from packaging.version import Version

from ckptcompat.core import releases
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.errors import UsageError
from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.options import spell
from ckptcompat.core.parts import CheckpointParts, DictAt, find_parts
from ckptcompat.core.reports import Change, Grade, Origin
from ckptcompat.core.selection import locate, only
from ckptcompat.core.tree import Select, TreePath
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.optimizers.rules import rewrite_training
from ckptcompat.engine.provenance import Provenance
from ckptcompat.engine.settings import ALLOW_MISSING, DROP, RENAME, PlanSettings
from ckptcompat.engine.weights.phases import MigratedDict, rewrite_weights
from ckptcompat.engine.weights.prefixes import Shift
from ckptcompat.engine.weights.user_edits import idle_rule
from ckptcompat.engine.weights.wrappers import AVERAGED, seen_through_wrappers

if TYPE_CHECKING:
    from ckptcompat.engine.fitting.fit import Fit


@dataclass
class Plan:
    root: Any
    to: Version
    origin: Origin
    changes: list[Change]
    # What to store in the output.
    provenance: Provenance
    contents: CheckpointParts
    weights_only: bool
    # The state dict that was selected or fitted, and how well it fits the model, if there is one.
    selected: DictDraft | None = None
    fit: Fit | None = None
    target: ModelSpec | None = None


def plan(
    checkpoint: Checkpoint,
    options: PlanSettings,
    target: ModelSpec | None,
    select: Select | None,
    *,
    strict: bool,
    weights_only: bool,
) -> Plan:
    """Rewrite the checkpoint's tree in place. It is the reader's own copy, never the caller's data."""
    return _Planner(checkpoint, options).plan(target, select, strict, weights_only)


class _Planner:
    def __init__(self, checkpoint: Checkpoint, options: PlanSettings) -> None:
        self.root, self.options = checkpoint.root, options
        self.contents = find_parts(checkpoint.root)
        self.is_migrated = checkpoint.origin_record is not None
        self.provenance = Provenance.of(checkpoint, self.contents)

    def plan(
        self, target: ModelSpec | None, select: Select | None, strict: bool, weights_only: bool = False
    ) -> Plan:
        """With `weights_only`, everything but one state dict is ignored."""
        candidates = (
            self.contents.state_dicts if select is None else [locate(self.root, select, self.contents)]
        )
        if not candidates and isinstance(self.root, dict) and not self.root:
            candidates = [((), self.root)]  # The state dict of a model that has no tensors.
        if target is not None:
            return self._fit(candidates, seen_through_wrappers(target, self.options), strict, weights_only)
        if self.options.asking(ALLOW_MISSING):
            raise UsageError(f"{spell('allow_missing')} names keys of a model", f"Add {spell('model')}.")
        chosen = [only(candidates)] if weights_only else candidates
        state_dicts = [self._rewrite(located, self.options) for located in chosen]
        plan = self._finish(state_dicts, weights_only)
        return replace(plan, selected=state_dicts[0].section) if weights_only or select is not None else plan

    def _fit(self, candidates: list[DictAt], target: ModelSpec, strict: bool, weights_only: bool) -> Plan:
        from ckptcompat.engine.fitting.search import Fitter, target_for_copy

        if self.options.form:
            raise UsageError(
                "the model decides the form of each layer",
                f"Give either {spell('form')} or {spell('model')}.",
            )
        # The model is today's, so the fit is judged before any downgrade.
        today = replace(self.options, to=max(self.options.to, releases.NEWEST))
        trial = Fitter(self.provenance.age, today, target).choose(candidates, strict)
        chosen = trial.rewritten
        options = replace(trial.options, to=self.options.to)
        if not all(rule.holds_in(options.to) for rule in (*options.rules, *options.own_rules)):
            met = chosen.section.requests_met
            chosen = self._rewrite((chosen.section.path, chosen.section.node), options, target, trial.shift)
            chosen.section.requests_met |= met
        chosen.left_over, chosen.for_hooks = set(trial.fit.unexpected), set(trial.fit.for_hooks)
        state_dicts = [chosen]
        # What the user says about the model's keys is not meant for another model in the file.
        requests = tuple(request for request in self.options.requests if request.id not in (DROP, RENAME))
        for_others = replace(self.options, own_rules=(), requests=requests)
        for located in () if weights_only else self.contents.state_dicts:
            if located[1] is not chosen.section.node:
                alike = target_for_copy(located[1], chosen.section.node, target, self.options)
                shift = trial.shift if alike and AVERAGED not in located[1] else None
                state_dicts.append(self._rewrite(located, options if alike else for_others, alike, shift))
        plan = self._finish(state_dicts, weights_only)
        return replace(plan, selected=chosen.section, fit=trial.fit, target=target)

    def _rewrite(
        self,
        located: DictAt,
        options: PlanSettings,
        target: ModelSpec | None = None,
        shift: Shift | None = None,
    ) -> MigratedDict:
        section = DictDraft(*located)
        is_settled = section.name in self.provenance.fitted
        return rewrite_weights(section, self.provenance.age, options, target, shift, is_settled)

    def _finish(self, state_dicts: list[MigratedDict], weights_only: bool) -> Plan:
        origin = self.provenance.origin
        changes = [change for done in state_dicts for change in done.changes]
        met = {request for done in state_dicts for request in done.section.requests_met}
        if not weights_only:
            changes += self._follow_parameters(state_dicts)
            changes += rewrite_training(self.contents, self.provenance.age, self.options, met)
        for section in (done.section for done in state_dicts):
            if (node := section.commit()) is not section.node:
                self.root, section.node = _replaced(self.root, section.path, node), node
        changes += [
            Change(
                request.id, Grade.UNDECIDED, f"{request.spelling} matched nothing", hint="Check the pattern."
            )
            for request in self.options.requests
            if request not in met
        ]
        has_model = any(done.target for done in state_dicts)
        for rule in self.options.own_rules:
            if rule not in met and rule.id not in origin.rules:
                changes += idle_rule(rule, has_model)
        provenance = self._provenance_after(changes, state_dicts)
        return Plan(self.root, self.options.to, origin, changes, provenance, self.contents, weights_only)

    def _follow_parameters(self, state_dicts: list[MigratedDict]) -> list[Change]:
        is_affected = any(done.changes or done.target for done in state_dicts)
        if not (is_affected and (self.contents.optimizers or self.contents.shadows)):
            return []
        from ckptcompat.engine.optimizers.remap import follow_parameters

        # Untouched state dicts count too: an optimizer may be theirs.
        rewritten = {id(done.section.node): done for done in state_dicts}
        everything = [
            rewritten.pop(id(node)) if id(node) in rewritten else MigratedDict(DictDraft(path, node))
            for path, node in self.contents.state_dicts
        ]
        return follow_parameters(self.contents, [*everything, *rewritten.values()], self.options)

    def _provenance_after(self, changes: list[Change], state_dicts: list[MigratedDict]) -> Provenance:
        applied = [change.rule for change in changes if change.applied]
        if self.is_migrated and not applied:
            return self.provenance  # So that migrating again gives the same bytes.
        fitted = [done.section.name for done in state_dicts if done.target]
        return self.provenance.after(
            applied, fitted, self.options.to if self.options.to < releases.NEWEST else None
        )


def _replaced(holder: Any, path: TreePath, node: Any) -> Any:
    if not path:
        return node
    child = _replaced(holder[path[0]], path[1:], node)
    if isinstance(holder, tuple):
        return tuple(child if index == path[0] else item for index, item in enumerate(holder))
    holder[path[0]] = child
    return holder

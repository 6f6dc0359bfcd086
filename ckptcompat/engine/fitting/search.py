"""Finds the state dict that fits a model, moving it to another place in that model if only that fits."""

from dataclasses import dataclass, replace
from typing import Any

from ckptcompat.core.errors import IncompatibleError, UsageError
from ckptcompat.core.keys import join, without_segments
from ckptcompat.core.model_spec import ExpectedEntry, ModelSpec
from ckptcompat.core.parts import DictAt
from ckptcompat.core.reports import Change, Grade, Origin
from ckptcompat.core.selection import how_to_select, require_any
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.fitting.fit import Fit
from ckptcompat.engine.fitting.mismatch import misfit
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.engine.weights import prefixes
from ckptcompat.engine.weights.phases import MigratedDict, rewrite_weights
from ckptcompat.engine.weights.prefixes import Shift
from ckptcompat.engine.weights.wrappers import AVERAGED


@dataclass
class Trial:
    rewritten: MigratedDict
    fit: Fit
    options: PlanSettings
    shift: Shift | None = None


@dataclass
class Fitter:
    origin: Origin
    options: PlanSettings
    target: ModelSpec

    def choose(self, candidates: list[DictAt], strict: bool) -> Trial:
        """The only candidate that fits."""
        require_any(candidates)
        trials, collisions = [], []
        for candidate in candidates:
            try:
                trials.append(self._attempt(candidate))
            except IncompatibleError as error:
                collisions.append(error)
        fitting = [trial for trial in trials if trial.fit.is_exact]
        if not fitting and collisions:
            raise collisions[0]
        if not (fitting or strict):
            # One that shares a key or two by chance must not stand in for the intended one.
            most = max(trial.fit.overlap for trial in trials)
            close = [trial for trial in trials if 2 * trial.fit.overlap > most]
            fitting = close if any(trial.fit.is_loadable for trial in close) else []
        if len(fitting) > 1:
            sections = [trial.rewritten.section for trial in fitting]
            raise UsageError(
                "several state dicts fit the model", how_to_select([(s.path, s.node) for s in sections])
            )
        if not fitting:
            closest = max(trials, key=lambda trial: (trial.fit.overlap, len(trial.rewritten.changes)))
            raise misfit(closest.rewritten, closest.fit, len(trials))
        return fitting[0]

    def _attempt(self, located: DictAt) -> Trial:
        trial = self._placed(located)
        drift = {rule.id for rule in self.options.rules if rule.library}
        if self.target.hooked and any(change.rule in drift for change in trial.rewritten.changes):
            # A library's own hook knows its drift better than a rule does, and may convert values too.
            rules = tuple(rule for rule in self.options.rules if not rule.library)
            unaided = replace(self, options=replace(self.options, rules=rules))._placed(located)
            return unaided if unaided.fit.is_exact and unaided.fit.by_hooks else trial
        return trial

    def _placed(self, located: DictAt) -> Trial:
        trial = self._through_hooks(self._try(located, None))
        if trial.fit.is_exact or 2 * trial.fit.filled >= len(self.target.slots):
            return trial
        shifted = sorted(
            self._shifted(located, trial), key=lambda other: (-other.fit.filled, not other.fit.is_exact)
        )
        if not shifted:
            return trial
        best = shifted[0]
        rivals = [
            t for t in shifted if 2 * t.fit.filled > best.fit.filled and t.fit.is_exact >= best.fit.is_exact
        ]
        if len(rivals) == 1:
            return self._through_hooks(best)
        rule = prefixes.rule_of(self.options)
        assert rule is not None
        hint = f"Choose one with {' or '.join(rival.shift.option for rival in rivals[:4] if rival.shift)}."
        trial.rewritten.changes.append(Change(rule.id, Grade.UNDECIDED, rule.question, hint=hint))
        return trial

    def _try(self, located: DictAt, shift: Shift | None) -> Trial:
        rewritten = rewrite_weights(DictDraft(*located), self.origin, self.options, self.target, shift)
        return Trial(rewritten, Fit.of(rewritten.section, self.target, self.options), self.options, shift)

    def _through_hooks(self, trial: Trial) -> Trial:
        return replace(trial, fit=trial.fit.through_hooks(trial.rewritten.section, self.target))

    def _shifted(self, located: DictAt, unshifted: Trial) -> list[Trial]:
        """Those under which most of the smaller side finds its place, by name and by shape."""
        own_keys, trials = unshifted.rewritten.own_keys, []
        for shift in prefixes.candidates(own_keys, list(self.target.slots), self.options):
            # Keys that fit where they are would be mixed with those taken out of a child.
            if shift.is_removal and unshifted.fit.overlap:
                continue
            try:
                trial = self._try(located, shift)
            except IncompatibleError:
                continue
            fit = trial.fit
            smaller = len(self.target.slots) if shift.is_removal else fit.overlap + len(fit.unexpected)
            if 2 * fit.filled >= smaller and fit.filled > 2 * unshifted.fit.filled:
                trials.append(trial)
        return trials


def target_for_copy(
    copy: dict[str, Any], original: dict[str, Any], target: ModelSpec, options: PlanSettings
) -> ModelSpec | None:
    """The model for an average or a best-so-far copy of the fitted weights. None if it is no such copy."""
    wrappers = {rule.wrapper for rule in options.rules}
    shapes, original_shapes = (
        {without_segments(k, wrappers): getattr(v, "shape", None) for k, v in node.items() if k != AVERAGED}
        for node in (copy, original)
    )
    if not shapes.items() <= original_shapes.items() or 2 * len(shapes) < len(original_shapes):
        return None
    if shapes != original_shapes:  # Of the parameters only, each under one name.
        target = replace(target, slots={key: replace(slot, tie=key) for key, slot in target.slots.items()})
    if AVERAGED not in copy or AVERAGED in target.slots:
        return target
    # It stays the state of an AveragedModel, around today's model.
    return ModelSpec(
        {AVERAGED: ExpectedEntry(is_tensor=False)}
        | {join("module", key): slot for key, slot in target.slots.items()},
        {join("module", path): layer for path, layer in target.layers.items()},
        {join("module", key): form for key, form in target.reparametrizations.items()},
    )

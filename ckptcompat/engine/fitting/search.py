"""Finds the state dict that fits a model, moving it to another place in that model if only that fits."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ckptcompat.core import releases
from ckptcompat.core.errors import IncompatibleError, UsageError
from ckptcompat.core.keys import join, without_segments
from ckptcompat.core.model_spec import ExpectedEntry, ModelSpec
from ckptcompat.core.options import spell
from ckptcompat.core.parts import DictAt
from ckptcompat.core.reports import Change, Grade
from ckptcompat.core.selection import how_to_select, require_any
from ckptcompat.engine import steps
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.fitting.fit import Fit
from ckptcompat.engine.fitting.mismatch import flag_left_out, mismatch_error
from ckptcompat.engine.fitting.strangers import Strangers
from ckptcompat.engine.provenance import Provenance
from ckptcompat.engine.rules.rule import Policy, Rule
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.engine.weights import prefixes
from ckptcompat.engine.weights.phases import rewrite_weights
from ckptcompat.engine.weights.prefixes import PrefixChange
from ckptcompat.engine.weights.wrappers import AVERAGED


@dataclass
class FitAttempt:
    """A state dict as it was rewritten for the model, and how well it fits."""

    draft: DictDraft
    fit: Fit
    settings: PlanSettings
    prefix: PrefixChange | None = None

    @property
    def origins(self) -> dict[str, tuple[str, ...]]:
        """For each key that fits, the file's keys that it comes from."""
        return {key: self.draft.lineage(key).origins for key in self.fit.matched}


@dataclass
class Fitter:
    """Tries state dicts on one model."""

    provenance: Provenance
    settings: PlanSettings
    model: ModelSpec

    def fit(
        self, candidates: list[DictAt], others: list[DictAt], strict: bool
    ) -> tuple[list[DictDraft], Fit]:
        """The drafts of the candidate that fits and then of the others, and how well that one fits."""
        settings = self.settings
        if settings.form:
            next_step = f"Give either {spell('form')} or {spell('model')}."
            raise UsageError("the model decides the form of each layer", next_step)
        # The model is today's, so the fit is judged before any downgrade.
        today = settings._replace(to=max(settings.to, releases.NEWEST))
        best = replace(self, settings=today)._choose(candidates, strict)
        chosen, as_fitted = best.draft, best.settings._replace(to=settings.to)
        if not all(rule.holds_in(settings.to) for rule in as_fitted.rules):
            chosen = DictDraft(chosen.path, chosen.node, self.model)
            rewrite_weights(chosen, self.provenance, as_fitted, best.prefix)
            chosen.used |= best.draft.used
        chosen.left_over, chosen.for_hooks = set(best.fit.unexpected), set(best.fit.for_hooks)
        if best.fit.unexpected:
            flag_left_out(chosen, best.fit)

        # What the user says about the model's keys is not meant for another model in the file.
        rules = settings.rules.without(lambda rule: rule.policy is Policy.WHEREVER_IT_MATCHES)
        options = tuple(x for x in settings.key_options if x.id not in (steps.DROP.id, steps.RENAME.id))
        for_others = settings._replace(rules=rules, key_options=options)
        drafts = [DictDraft(path, node) for path, node in others if node is not chosen.node]
        original = self._shapes(chosen.node) if drafts else {}
        for draft in drafts:
            draft.model = self._model_for_copy(draft.node, original)
            prefix = best.prefix if draft.model and AVERAGED not in draft.node else None
            rewrite_weights(draft, self.provenance, as_fitted if draft.model else for_others, prefix)
        return [chosen, *drafts], best.fit

    def closest(self, candidates: list[DictAt]) -> list[FitAttempt]:
        """The candidates that fit, or else all that could be tried, the closest first."""
        require_any(candidates)
        today = self.settings._replace(to=max(self.settings.to, releases.NEWEST))
        attempts, collisions = replace(self, settings=today)._attempts(candidates)
        if not attempts:
            raise collisions[0]
        fitting = [attempt for attempt in attempts if attempt.fit.is_exact]
        return fitting or sorted(attempts, key=lambda attempt: -attempt.fit.overlap)

    def _choose(self, candidates: list[DictAt], strict: bool) -> FitAttempt:
        """The only candidate that fits."""
        require_any(candidates)
        attempts, collisions = self._attempts(candidates)
        fitting = [attempt for attempt in attempts if attempt.fit.is_exact]
        # An adapter that was saved beside the whole model is no rival to it.
        fitting = [attempt for attempt in fitting if not attempt.draft.excused] or fitting
        if not fitting and collisions:
            raise collisions[0]
        if not (fitting or strict):
            # One that shares a key or two by chance must not stand in for the intended one.
            most = max(attempt.fit.overlap for attempt in attempts)
            close = [attempt for attempt in attempts if 2 * attempt.fit.overlap > most]
            fitting = close if any(attempt.fit.is_loadable for attempt in close) else []
        if len(fitting) > 1:
            choices = how_to_select([(attempt.draft.path, attempt.draft.node) for attempt in fitting])
            raise UsageError("several state dicts fit the model", choices)
        if not fitting:
            closest = max(attempts, key=lambda attempt: (attempt.fit.overlap, len(attempt.draft.changes)))
            raise mismatch_error(closest.draft, closest.fit, len(candidates))
        return fitting[0]

    def _attempts(self, candidates: list[DictAt]) -> tuple[list[FitAttempt], list[IncompatibleError]]:
        """Try the candidates. A try costs the model's size, so only a few of many like strangers get one."""
        outcomes: dict[int, FitAttempt | IncompatibleError] = {}

        def try_each(indices: Iterable[int], strangers: Strangers) -> None:
            for index in indices:
                kind = strangers.kind_of(candidates[index][1]) if len(candidates) > 1 else None
                if not strangers.includes(kind):
                    try:
                        outcomes[index] = attempt = self._attempt(candidates[index])
                        strangers.note(kind, is_stranger=self._is_stranger(attempt))
                    except IncompatibleError as error:
                        outcomes[index] = error

        try_each(range(len(candidates)), Strangers(self.model, is_rough=True))
        fits = [outcome.fit for outcome in outcomes.values() if isinstance(outcome, FitAttempt)]
        if not any(fit.is_exact for fit in fits):  # Look closer at those that are large enough to do better.
            most = max((fit.overlap for fit in fits), default=0)
            rest = [i for i, (_, node) in enumerate(candidates) if i not in outcomes and 4 * len(node) > most]
            try_each(rest, Strangers(self.model, is_rough=False))
        in_order = [outcomes[index] for index in sorted(outcomes)]
        attempts = [outcome for outcome in in_order if isinstance(outcome, FitAttempt)]
        return attempts, [outcome for outcome in in_order if isinstance(outcome, IncompatibleError)]

    def _is_stranger(self, attempt: FitAttempt) -> bool:
        """Whether no key has a place in the model, and no rule is in a doubt that other values may settle."""
        reroot = self.settings.rules.reroot
        questions = (change.rule for change in attempt.draft.changes if not change.applied)
        settled = {*steps.LIBRARY_IDS, reroot and reroot.id}
        return not attempt.fit.overlap and settled.issuperset(questions)

    def _attempt(self, saved: DictAt) -> FitAttempt:
        """A state dict that fits without the model's libraries is not shown to them."""
        if not (self.model.owners and self.settings.libraries):
            return self._with_or_without_drift(saved)
        unasked = replace(self, settings=self.settings._replace(libraries=frozenset()))
        plain = unasked._with_or_without_drift(saved)
        if plain.fit.is_exact:
            return plain
        asked = self._with_or_without_drift(saved)
        return asked if asked.fit.is_exact or asked.fit.overlap >= plain.fit.overlap else plain

    def _with_or_without_drift(self, saved: DictAt) -> FitAttempt:
        attempt = self._placed(saved)
        drift = {rule.id for rule in self.settings.rules if _is_drift(rule)}
        if self.model.hooked and any(change.rule in drift for change in attempt.draft.changes):
            # A library's own hook knows its drift better than a rule does, and may convert values too.
            settings = self.settings._replace(rules=self.settings.rules.without(_is_drift))
            unaided = replace(self, settings=settings)._placed(saved)
            return unaided if unaided.fit.is_exact and unaided.fit.by_hooks else attempt
        return attempt

    def _placed(self, saved: DictAt) -> FitAttempt:
        attempt = self._through_hooks(self._try(saved, None))
        rule = self.settings.rules.reroot
        if not rule or attempt.fit.is_exact:
            return attempt
        is_far = 2 * attempt.fit.filled < len(self.model.entries)
        moved = self._with_other_prefixes(saved, attempt) if is_far else []
        if self.model.owners and self.settings.libraries and not any(other.fit.is_exact for other in moved):
            tried = self._try_each(saved, prefixes.around_owners(attempt.draft.own_keys, self.model))
            moved = [other for other in tried if other.fit.is_exact] or moved
        if not moved:
            return attempt
        moved.sort(key=lambda other: (-other.fit.filled, not other.fit.is_exact))
        best = moved[0]
        close = (other for other in moved if 2 * other.fit.filled > best.fit.filled)
        rivals = [other for other in close if other.fit.is_exact >= best.fit.is_exact]
        # A library adds or removes its own prefix, so two prefixes may come to the same.
        if all(rival.origins == best.origins for rival in rivals[1:]):
            return self._through_hooks(best)
        hint = f"Choose one with {' or '.join(rival.prefix.option for rival in rivals[:4] if rival.prefix)}."
        attempt.draft.changes.append(Change(rule.id, Grade.UNDECIDED, rule.question, hint=hint))
        return attempt

    def _try(self, saved: DictAt, prefix: PrefixChange | None) -> FitAttempt:
        draft = rewrite_weights(DictDraft(*saved, self.model), self.provenance, self.settings, prefix)
        return FitAttempt(draft, Fit.of(draft, self.model, self.settings), self.settings, prefix)

    def _try_each(self, saved: DictAt, changes: Iterable[PrefixChange]) -> Iterator[FitAttempt]:
        for prefix in changes:
            with suppress(IncompatibleError):
                yield self._try(saved, prefix)

    def _through_hooks(self, attempt: FitAttempt) -> FitAttempt:
        return replace(attempt, fit=attempt.fit.through_hooks(attempt.draft, self.model))

    def _with_other_prefixes(self, saved: DictAt, plain: FitAttempt) -> list[FitAttempt]:
        """The attempts in which most of the smaller side finds its place, by name and by shape."""
        changes = prefixes.candidates(plain.draft.own_keys, list(self.model.entries), self.settings)
        attempts = []
        # Keys that fit where they are would be mixed with those taken out of a child.
        changes = [prefix for prefix in changes if not (prefix.is_removal and plain.fit.overlap)]
        for attempt in self._try_each(saved, changes):
            fit, is_removal = attempt.fit, attempt.prefix and attempt.prefix.is_removal
            smaller = len(self.model.entries) if is_removal else fit.overlap + len(fit.unexpected)
            if 2 * fit.filled >= smaller and fit.filled > 2 * plain.fit.filled:
                attempts.append(attempt)
        return attempts

    def _shapes(self, node: dict[str, Any]) -> dict[str, Any]:
        wrappers = self.settings.rules.wrappers
        return {
            without_segments(k, wrappers): getattr(v, "shape", None) for k, v in node.items() if k != AVERAGED
        }

    def _model_for_copy(self, copy: dict[str, Any], original_shapes: dict[str, Any]) -> ModelSpec | None:
        """The model for an average or a best-so-far copy of the fitted weights. None for anything else."""
        model, shapes = self.model, self._shapes(copy)
        if not shapes.items() <= original_shapes.items() or 2 * len(shapes) < len(original_shapes):
            return None
        if shapes != original_shapes:  # Of the parameters only, each under one name.
            model = replace(model, entries={key: x._replace(tie=key) for key, x in model.entries.items()})
        if AVERAGED not in copy or AVERAGED in model.entries:
            return model
        # It stays the state of an AveragedModel, around today's model.
        return ModelSpec(
            {AVERAGED: ExpectedEntry(is_tensor=False)}
            | {join("module", key): expected for key, expected in model.entries.items()},
            {join("module", path): layer for path, layer in model.layers.items()},
            {join("module", key): form for key, form in model.reparametrizations.items()},
            owners=tuple(owner._replace(path=join("module", owner.path)) for owner in model.owners),
        )


def _is_drift(rule: Rule) -> bool:
    return bool(rule.library) and rule.policy is Policy.WHERE_NEEDED

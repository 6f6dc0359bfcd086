"""Applies the rules to a whole checkpoint."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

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
from ckptcompat.engine import steps
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.fitting.fit import Fit
from ckptcompat.engine.fitting.search import Fitter, model_for_copy
from ckptcompat.engine.optimizers.remap import follow_parameters
from ckptcompat.engine.optimizers.rules import rewrite_training
from ckptcompat.engine.provenance import Provenance
from ckptcompat.engine.rules.rule import Policy, Scope
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.engine.weights.phases import rewrite_weights
from ckptcompat.engine.weights.prefixes import PrefixChange
from ckptcompat.engine.weights.user_edits import idle_rules
from ckptcompat.engine.weights.wrappers import AVERAGED, seen_through_wrappers


@dataclass
class Plan:
    """The migrated tree, whose bytes have not moved yet, and what was done to it."""

    root: Any
    to: Version
    origin: Origin
    changes: list[Change]
    # What to store in the output.
    provenance: Provenance
    parts: CheckpointParts
    weights_only: bool
    # The state dict that was selected or fitted, and how well it fits the model, if there is one.
    selected: DictDraft | None = None
    fit: Fit | None = None


def plan(
    checkpoint: Checkpoint,
    settings: PlanSettings,
    model: ModelSpec | None,
    select: Select | None,
    *,
    strict: bool,
    weights_only: bool,
) -> Plan:
    """Rewrite the checkpoint's tree in place. It is the reader's own copy, never the caller's data.

    With `weights_only`, everything but one state dict is ignored.
    """
    root, parts = checkpoint.root, find_parts(checkpoint.root)
    before = Provenance.of(checkpoint, parts)
    candidates = parts.state_dicts if select is None else [locate(root, select, parts)]
    if not candidates and isinstance(root, dict) and not root:
        candidates = [((), root)]  # The state dict of a model that has no tensors.

    if model:
        others = [] if weights_only else parts.state_dicts
        drafts, fit = _fit(
            candidates, others, seen_through_wrappers(model, settings), before, settings, strict
        )
    elif settings.options_for(steps.ALLOW_MISSING.id):
        raise UsageError(f"{spell('allow_missing')} names keys of a model", f"Add {spell('model')}.")
    else:
        chosen = [only(candidates)] if weights_only else candidates
        drafts, fit = [_rewrite(DictDraft(*saved), before, settings) for saved in chosen], None
    changes = [change for draft in drafts for change in draft.changes]
    used = {option for draft in drafts for option in draft.used}
    if not weights_only:
        changes += follow_parameters(parts, drafts, settings)
        changes += rewrite_training(parts, before.age, settings, used)
    for draft in drafts:  # Not earlier, since moments are matched to the keys that the file had.
        if (node := draft.commit()) is not draft.node:
            root, draft.node = _replaced(root, draft.path, node), node
    changes += _unused(settings, used, before.origin, has_model=model is not None)

    applied, after = [change.rule for change in changes if change.applied], before
    if applied or checkpoint.origin_record is None:  # Otherwise, migrating again gives the same bytes.
        fitted = [draft.name for draft in drafts if draft.model]
        after = before.after(applied, fitted, settings.to if settings.to < releases.NEWEST else None)
    selected = drafts[0] if model or weights_only or select is not None else None
    return Plan(root, settings.to, before.origin, changes, after, parts, weights_only, selected, fit)


def _fit(
    candidates: list[DictAt],
    others: list[DictAt],
    model: ModelSpec,
    provenance: Provenance,
    settings: PlanSettings,
    strict: bool,
) -> tuple[list[DictDraft], Fit]:
    """The drafts of the candidate that fits the model and then of the others, and how well that one fits."""
    if settings.form:
        next_step = f"Give either {spell('form')} or {spell('model')}."
        raise UsageError("the model decides the form of each layer", next_step)
    # The model is today's, so the fit is judged before any downgrade.
    today = replace(settings, to=max(settings.to, releases.NEWEST))
    best = Fitter(provenance.age, today, model).choose(candidates, strict)
    chosen, as_fitted = best.draft, replace(best.settings, to=settings.to)
    if not all(rule.holds_in(settings.to) for rule in as_fitted.rules):
        chosen = _rewrite(DictDraft(chosen.path, chosen.node, model), provenance, as_fitted, best.prefix)
        chosen.used |= best.draft.used
    chosen.left_over, chosen.for_hooks = set(best.fit.unexpected), set(best.fit.for_hooks)

    # What the user says about the model's keys is not meant for another model in the file.
    for_others = replace(
        settings,
        rules=settings.rules.without(lambda rule: rule.policy is Policy.WHEREVER_IT_MATCHES),
        key_options=tuple(x for x in settings.key_options if x.id not in (steps.DROP.id, steps.RENAME.id)),
    )
    drafts = [chosen]
    for path, node in others:
        if node is not chosen.node:
            copy = DictDraft(path, node, model_for_copy(node, chosen.node, model, settings))
            prefix = best.prefix if copy.model and AVERAGED not in node else None
            drafts.append(_rewrite(copy, provenance, as_fitted if copy.model else for_others, prefix))
    return drafts, best.fit


def _rewrite(
    draft: DictDraft, provenance: Provenance, settings: PlanSettings, prefix: PrefixChange | None = None
) -> DictDraft:
    return rewrite_weights(draft, provenance.age, settings, prefix, draft.name in provenance.fitted)


def _unused(settings: PlanSettings, used: set[object], origin: Origin, has_model: bool) -> Iterator[Change]:
    """Flag the user's options and rules that matched nothing."""
    for option in settings.key_options:
        if option not in used:
            yield Change(
                option.id, Grade.UNDECIDED, f"{option.spelling} matched nothing", hint="Check the pattern."
            )
    rules = settings.rules.under(Policy.WHEREVER_IT_MATCHES, Scope.WEIGHTS)
    yield from idle_rules(
        (rule for rule in rules if rule not in used and rule.id not in origin.rules), has_model
    )


def _replaced(holder: Any, path: TreePath, node: Any) -> Any:
    if not path:
        return node
    child = _replaced(holder[path[0]], path[1:], node)
    if isinstance(holder, tuple):
        return tuple(child if index == path[0] else item for index, item in enumerate(holder))
    holder[path[0]] = child
    return holder

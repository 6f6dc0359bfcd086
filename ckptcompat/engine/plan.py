"""Applies the rules to a whole checkpoint."""

from dataclasses import dataclass
from typing import Any

from packaging.version import Version

from ckptcompat.core import releases
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.errors import UsageError
from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.options import spell
from ckptcompat.core.parts import CheckpointParts, find_parts
from ckptcompat.core.reports import Change, Origin
from ckptcompat.core.selection import locate, only
from ckptcompat.core.training_spec import TrainingSpec
from ckptcompat.core.tree import Select, Tensor, TreePath
from ckptcompat.engine import steps
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.fitting.fit import Fit
from ckptcompat.engine.mixed_dicts import MixedDicts
from ckptcompat.engine.optimizers.parameters import ParameterMap
from ckptcompat.engine.optimizers.rules import rewrite_training
from ckptcompat.engine.provenance import Provenance
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.engine.weights.phases import rewrite_weights
from ckptcompat.engine.weights.user_edits import unused
from ckptcompat.engine.weights.wrappers import seen_through_wrappers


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
    selected: DictDraft | None
    fit: Fit | None
    # For a live optimizer: that state dict has the parameters that it had, in their shapes and order.
    keeps_parameters: bool


def plan(
    checkpoint: Checkpoint,
    settings: PlanSettings,
    model: ModelSpec | None,
    select: Select | None,
    *,
    strict: bool,
    weights_only: bool,
    live: TrainingSpec,
) -> Plan:
    """Rewrite the checkpoint's tree in place. It is the reader's own copy, never the caller's data.

    With `weights_only`, everything but one state dict is ignored.
    """
    root, parts = checkpoint.root, find_parts(checkpoint.root)
    if checkpoint.layout:
        from ckptcompat.engine.unflattening import unflatten  # Only what ranks saved can be flat.

        wanted = [locate(root, select, parts)] if weights_only and select is not None else parts.state_dicts
        optimizers = [] if weights_only else parts.optimizers
        unflatten(checkpoint, wanted, optimizers, model, live.optimizer, settings.rules.wrappers)
    before = Provenance.of(checkpoint, parts)
    # Otherwise nothing has to tell weights from the rest, and the rules see each dict as it was saved.
    mixed = MixedDicts(parts, model, settings) if model or weights_only else None
    apart = mixed.parts if mixed else parts
    candidates = apart.state_dicts
    if select is not None:
        named = locate(root, select, parts)
        candidates = [mixed.weights_of(named) if mixed else named]
    if not candidates and isinstance(root, dict) and not root:
        candidates = [((), root)]  # The state dict of a model that has no tensors.

    if model:
        from ckptcompat.engine.fitting.search import Fitter  # Not at the start of a plain `migrate`.

        fitter = Fitter(before, settings, seen_through_wrappers(model, settings))
        drafts, fit = fitter.fit(candidates, [] if weights_only else apart.state_dicts, strict)
    elif settings.options_for(steps.ALLOW_MISSING.id):
        raise UsageError(f"{spell('allow_missing')} names keys of a model", f"Add {spell('model')}.")
    else:
        chosen = [only(candidates)] if weights_only else candidates
        drafts, fit = [rewrite_weights(DictDraft(*saved), before, settings) for saved in chosen], None
    for draft in drafts:
        _require_scales(root, draft, fit if draft is drafts[0] else None)
    changes = [change for draft in drafts for change in draft.changes]
    used = {option for draft in drafts for option in draft.used}
    keeps_parameters = bool(live.optimizer) and ParameterMap.of(drafts[0]).is_unchanged
    if not weights_only and (parts.optimizers or parts.shadows):
        from ckptcompat.engine.optimizers.following import follow_parameters  # Weights alone do not need it.

        changes += follow_parameters(apart, drafts, settings.rules.wrappers, live.optimizer)
    if not weights_only:
        changes += rewrite_training(parts, before.age, settings, used, live)
    if live.scheduler:
        from ckptcompat.engine.optimizers.lambda_schedulers import complete_schedulers

        changes += complete_schedulers(root, parts, live.scheduler)
    for draft in drafts:  # Not earlier, since moments are matched to the keys that the file had.
        if mixed:
            mixed.rejoin(draft)
        if (node := draft.commit()) is not draft.node:
            root, draft.node = _replaced(root, draft.path, node), node
    changes += unused(settings, used, before.origin, has_model=model is not None)

    applied, after = [change.rule for change in changes if change.applied], before
    if applied or checkpoint.origin_record is None:  # Otherwise, migrating again gives the same bytes.
        fitted = [draft.name for draft in drafts if draft.model]
        after = before.after(applied, fitted, settings.to if settings.to < releases.NEWEST else None)
    selected = drafts[0] if model or weights_only or select is not None else None
    return Plan(
        root, settings.to, before.origin, changes, after, parts, weights_only, selected, fit, keeps_parameters
    )


def _require_scales(root: Any, draft: DictDraft, fit: Fit | None) -> None:
    """Refuse float8 weights whose scales are dropped, are not applied, or have no place in the model."""
    dtypes = (value.dtype for value in draft.node.values() if isinstance(value, Tensor))
    if (fit or draft.changes) and any(dtype.is_floating and dtype.itemsize == 1 for dtype in dtypes):
        from ckptcompat.engine.fitting.advice.quantized import require_scales  # Few files need it.

        require_scales(root, draft, fit)


def _replaced(holder: Any, path: TreePath, node: Any) -> Any:
    if not path:
        return node
    child = _replaced(holder[path[0]], path[1:], node)
    if isinstance(holder, tuple):
        return tuple(child if index == path[0] else item for index, item in enumerate(holder))
    holder[path[0]] = child
    return holder

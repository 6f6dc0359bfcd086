"""Applies the rules for optimizers and schedulers."""

from collections.abc import Iterator
from typing import Any

from ckptcompat.core.parts import CheckpointParts
from ckptcompat.core.reports import Change, Origin
from ckptcompat.core.training_spec import TrainingSpec
from ckptcompat.core.tree import TreePath
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.rewriter import Rewriter, merged
from ckptcompat.engine.rules.rule import Policy, Scope
from ckptcompat.engine.settings import PlanSettings


def rewrite_training(
    parts: CheckpointParts, origin: Origin, settings: PlanSettings, used: set[object], live: TrainingSpec
) -> list[Change]:
    """Rewrite them in place, and add to `used` the options that found something to do."""
    changes = []
    for scope, path, node, whole in _dicts(parts):
        draft = DictDraft(path, node)
        rewriter = Rewriter(draft, scope, origin, settings, dated_by=whole)
        for rule in settings.rules.under(Policy.WHEREVER_IT_MATCHES, scope):
            rewriter.apply_wherever(rule, rewriter.edits(rule))
        rewriter.upgrade()
        rewriter.downgrade()
        if draft.changes:
            draft.commit()
        changes += draft.changes
        used |= draft.used
    return merged(changes)


def _dicts(parts: CheckpointParts) -> Iterator[tuple[Scope, TreePath, dict[Any, Any], dict[Any, Any]]]:
    """Each dict, with the path that it is reported under, and the state that it is a part of."""
    for path, node in parts.optimizers:
        yield Scope.OPTIMIZER, path, node, node
        yield from ((Scope.GROUP, path, group, node) for group in node["param_groups"])
        yield from ((Scope.STATE, path, x, node) for x in node["state"].values() if isinstance(x, dict))
    for path, node in (*parts.schedulers, *parts.inner_schedulers):
        yield Scope.SCHEDULER, path, node, node

"""Applies the rules for optimizers and schedulers."""

from collections.abc import Iterator
from typing import Any

from ckptcompat.core.optimizer_kinds import state_names
from ckptcompat.core.parts import CheckpointParts
from ckptcompat.core.reports import Change, Origin
from ckptcompat.core.training_spec import SchedulerSpec, TrainingSpec
from ckptcompat.core.tree import TreePath
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.rewriter import Rewriter, merged
from ckptcompat.engine.rules.rule import Policy, Scope
from ckptcompat.engine.settings import PlanSettings

_Dict = dict[Any, Any]


def rewrite_training(
    parts: CheckpointParts, origin: Origin, settings: PlanSettings, used: set[object], live: TrainingSpec
) -> list[Change]:
    """Rewrite them in place, and add to `used` the options that found something to do."""
    changes = []
    for scope, path, node, whole, facts in _dicts(parts, live):
        draft = DictDraft(path, node)
        rewriter = Rewriter(draft, scope, origin, settings, dated_by=whole, facts=facts)
        for rule in settings.rules.under(Policy.WHEREVER_IT_MATCHES, scope):
            rewriter.apply_wherever(rule, rewriter.edits(rule))
        rewriter.upgrade()
        rewriter.downgrade()
        if draft.changes:
            draft.commit()
        changes += draft.changes
        used |= draft.used
    return merged(changes)


def _dicts(
    parts: CheckpointParts, live: TrainingSpec
) -> Iterator[tuple[Scope, TreePath, _Dict, _Dict, _Dict]]:
    """Each dict, with the path that it is reported under, the state that it is a part of, and its facts."""
    for path, node in parts.optimizers:
        groups, classes = node["param_groups"], live.optimizer.classes if live.optimizer else ()
        facts = {"fields": set(groups[0] if groups else ()), "kept": state_names(node), "live": classes}
        yield Scope.OPTIMIZER, path, node, node, facts
        yield from ((Scope.GROUP, path, group, node, facts | {"fields": set(group)}) for group in groups)
        yield from (
            (Scope.STATE, path, x, node, facts) for x in node["state"].values() if isinstance(x, dict)
        )
    paths = {path for path, _ in parts.schedulers}
    by_id: dict[int, tuple[str, ...]] = {}
    for path, node in parts.schedulers:
        # One that lies within another is that one's attribute, and no candidate for the live scheduler.
        if live.scheduler and paths.isdisjoint(path[:depth] for depth in range(len(path))):
            by_id |= dict(_paired(node, live.scheduler))
    for path, node in (*parts.schedulers, *parts.inner_schedulers):
        yield Scope.SCHEDULER, path, node, node, {"fields": set(node), "live": by_id.get(id(node), ())}


def _paired(saved: Any, live: SchedulerSpec) -> Iterator[tuple[int, tuple[str, ...]]]:
    """The identity of a saved scheduler and of each of its members, with the classes that would load it."""
    yield id(saved), live.classes
    if isinstance(saved, dict) and isinstance(members := saved.get("_schedulers"), list):
        for pair in zip(members, live.members, strict=False):
            yield from _paired(*pair)

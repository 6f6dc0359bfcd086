"""Applies the rules for optimizers and schedulers."""

from collections.abc import Iterator
from typing import Any

from ckptcompat.core.parts import CheckpointParts
from ckptcompat.core.reports import Change, Origin
from ckptcompat.core.tree import TreePath
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.rewriter import Rewriter, merged
from ckptcompat.engine.rules.rule import Scope
from ckptcompat.engine.settings import PlanSettings


def rewrite_training(
    contents: CheckpointParts, origin: Origin, options: PlanSettings, requests_met: set[object]
) -> list[Change]:
    changes = []
    for scope, path, node, whole in _dicts(contents):
        section = DictDraft(path, node)
        rewriter = Rewriter(section, scope, origin, options, dated_by=whole)
        found = [
            change
            for rule in options.own_rules
            if rule.scope is scope
            for change in rewriter.apply_own(rule, rewriter.own_edits(rule))
        ]
        found += rewriter.upgrade() + rewriter.downgrade()
        if found:
            section.commit()
        changes += found
        requests_met |= section.requests_met
    return merged(changes)


def _dicts(contents: CheckpointParts) -> Iterator[tuple[Scope, TreePath, dict[Any, Any], dict[Any, Any]]]:
    """Each with the path that it is reported under, and the state that it is a part of."""
    for path, node in contents.optimizers:
        yield Scope.OPTIMIZER, path, node, node
        yield from ((Scope.GROUP, path, group, node) for group in node["param_groups"])
        yield from (
            (Scope.STATE, path, state, node) for state in node["state"].values() if isinstance(state, dict)
        )
    for path, node in (*contents.schedulers, *contents.inner_schedulers):
        yield Scope.SCHEDULER, path, node, node

"""Gives a state that lists its parameters by name the groups of the live optimizer.

A flattened state does not record its groups, so equal ones have run together. torch's own loader also takes
each live group's settings from its parameters' names.
"""

from collections.abc import Container
from typing import Any

from ckptcompat.core.parts import CheckpointParts
from ckptcompat.core.reports import Change, Grade
from ckptcompat.core.text import dotted
from ckptcompat.core.training_spec import OptimizerSpec
from ckptcompat.core.tree import TreePath
from ckptcompat.engine.optimizers import matching
from ckptcompat.engine.optimizers.live import live_groups
from ckptcompat.engine.optimizers.parameters import ParameterMap
from ckptcompat.engine.steps import ORDER

_MEMBERS = "params", "param_names"
# The lists in which torch's schedulers have an entry for each group.
_BY_GROUP = "base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums"

# For each live group: the saved groups that have its parameters, and their places in those.
_Sources = list[dict[int, list[int]]]


def group_as_live(
    path: TreePath,
    optimizer: dict[Any, Any],
    live: OptimizerSpec,
    fitted: ParameterMap,
    parts: CheckpointParts,
    wrappers: Container[str],
) -> list[Change]:
    """Regroup in place, if every parameter keeps its saved settings and the schedulers can follow."""
    saved = optimizer["param_groups"]
    if not all(isinstance(name, str) for group in saved for name in group["params"]):
        return []
    sources = _sources(optimizer, live, fitted, wrappers)
    if not sources or [list(x) for x in sources] == [[index] for index in range(len(saved))]:
        return []
    settings = [{k: v for k, v in group.items() if k not in _MEMBERS} for group in saved]
    if (merged := _followed(settings, sources)) is None:
        return []
    updates = []
    for _, scheduler in (*parts.schedulers, *parts.inner_schedulers):
        for name in (name for name in _BY_GROUP if isinstance(scheduler.get(name), list)):
            entries = scheduler[name]
            if len(entries) == len(saved) and len(parts.optimizers) == 1:
                updates.append((scheduler, name, _followed(entries, sources)))
            elif not (len(entries) == len(sources) and _is_in_order(sources)):
                return []
    if any(entries is None for *_, entries in updates):
        return []

    for scheduler, name, followed in updates:
        scheduler[name] = followed
    lists = [name for name in _MEMBERS if all(name in group for group in saved)]
    optimizer["param_groups"] = [
        options | {n: [saved[i][n][place] for i, places in source.items() for place in places] for n in lists}
        for options, source in zip(merged, sources, strict=True)
    ]
    message = "grouped the parameters as the optimizer does, each with the settings that it was saved with"
    if updates:
        message += ", and the scheduler's rates with them"
    return [Change(ORDER.id, Grade.ASSUMED, message, dotted(path))]


def _sources(
    optimizer: dict[Any, Any], live: OptimizerSpec, fitted: ParameterMap, wrappers: Container[str]
) -> _Sources | None:
    """None unless the names show which parameter each entry is for, and every live group has some."""
    groups = matching.unmatched_groups(optimizer, [fitted])
    matching.match_by_name(groups, [fitted], wrappers)
    targets = live_groups(live, fitted, wrappers)
    homes = {origin: index for index, target in enumerate(targets) for origin in target.origins}
    sources: _Sources = [{} for _ in targets]
    for index, group in enumerate(groups):
        parameters = group.resolved if group.is_named else None
        if not parameters or (usual := next((homes[p] for p in parameters if p in homes), None)) is None:
            return None
        for place, parameter in enumerate(parameters):
            # One that was dropped stays with its group, where that is reported.
            sources[homes.get(parameter, usual)].setdefault(index, []).append(place)
    return sources if all(sources) else None


def _followed(entries: list[Any], sources: _Sources) -> list[Any] | None:
    """The entry for each live group. None if its parameters had different ones."""
    firsts = [entries[min(source)] for source in sources]
    pairs = zip(firsts, sources, strict=True)
    return firsts if all(entries[i] is x or entries[i] == x for x, source in pairs for i in source) else None


def _is_in_order(sources: _Sources) -> bool:
    """Whether the live groups start in the order in which their parameters were saved."""
    starts = [(min(source), source[min(source)][0]) for source in sources]
    return starts == sorted(starts)

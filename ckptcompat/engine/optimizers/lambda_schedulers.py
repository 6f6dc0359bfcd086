"""Completes the saved state of a live LambdaLR, whose schedule is code and so is never in the file.

A distributed checkpoint drops the empty dict that stands for a `functools.partial`, and torchtitan has come
to save nothing but the step.
"""

from collections.abc import Iterator
from typing import Any

from ckptcompat.core.parts import CheckpointParts
from ckptcompat.core.reports import Change, Grade
from ckptcompat.core.text import dotted
from ckptcompat.core.training_spec import SchedulerSpec
from ckptcompat.core.tree import TreePath, containers
from ckptcompat.engine.steps import CLASS

_LAMBDA = "torch.optim.lr_scheduler.LambdaLR"
_WITH_FUNCTIONS = _LAMBDA, "torch.optim.lr_scheduler.MultiplicativeLR"
_COMMON_FIELDS = frozenset({"base_lrs", "last_epoch", "verbose"})


def complete_schedulers(root: Any, parts: CheckpointParts, live: SchedulerSpec) -> list[Change]:
    """In place, and after the optimizer has got the live one's groups."""
    changes = [change for path, node in parts.schedulers for change in _add_functions(path, node, live)]
    if live.classes[0] == _LAMBDA and not parts.schedulers and len(parts.optimizers) == 1:
        changes += _from_the_step(root, parts)
    return changes


def _add_functions(path: TreePath, saved: Any, live: SchedulerSpec) -> Iterator[Change]:
    match saved:
        case {"_schedulers": list(members)}:
            for index, pair in enumerate(zip(members, live.members, strict=False)):
                yield from _add_functions((*path, "_schedulers", index), *pair)
        case {"base_lrs": list(rates)} if live.classes[0] in _WITH_FUNCTIONS:
            if all(key in _COMMON_FIELDS or str(key).startswith("_") for key in saved):
                saved["lr_lambdas"] = [None] * len(rates)
                yield _assumed(path, live.classes[0], "it lacks lr_lambdas")


def _from_the_step(root: Any, parts: CheckpointParts) -> Iterator[Change]:
    groups = parts.optimizers[0][1]["param_groups"]
    if not all("lr" in group and "initial_lr" in group for group in groups):
        return
    for path, node in list(containers(root)):
        is_bare = isinstance(node, dict) and len(node) == 1 and type(node.get("last_epoch")) is int
        if is_bare and isinstance(node, dict) and "sched" in dotted(path[-1:]).lower():
            node.update(
                base_lrs=[group["initial_lr"] for group in groups],
                lr_lambdas=[None] * len(groups),
                _step_count=node["last_epoch"] + 1,
                _last_lr=[group["lr"] for group in groups],
            )
            parts.schedulers.append((path, node))
            yield _assumed(path, _LAMBDA, "it has only last_epoch; its rates are the saved optimizer's")


def _assumed(path: TreePath, name: str, doubt: str) -> Change:
    message = f"took it for the state of {name.rpartition('.')[2]}, though {doubt}"
    return Change(CLASS.id, Grade.ASSUMED, message, dotted(path), hint="Give it the functions of the run.")

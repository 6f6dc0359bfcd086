"""Resumes from groups as DeepSpeed saves them: without frozen parameters, empty groups or settings."""

import copy
from collections.abc import Iterator
from itertools import count
from typing import Any

import torch

from ckptcompat.core.parts import DictAt
from ckptcompat.core.reports import Change, Grade
from ckptcompat.core.text import dotted
from ckptcompat.engine import steps

_MEMBERS = {"params", "param_names"}


def as_saved(optimizer: Any, saved: list[DictAt]) -> Any:
    """The optimizer, or a view of it without its frozen parameters if only that fits a state with names."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        return optimizer
    groups = [group for group in map(_trained, optimizer.param_groups) if group["params"]]
    fitting = [state for _, state in saved if _sizes(state["param_groups"]) == _sizes(groups)]
    is_named = any(all("param_names" in group for group in state["param_groups"]) for state in fitting)
    if not is_named or any(_sizes(x["param_groups"]) == _sizes(optimizer.param_groups) for _, x in saved):
        return optimizer
    view = copy.copy(optimizer)
    view.param_groups = groups
    return view


def with_frozen(optimizer: Any, state: dict[Any, Any]) -> dict[Any, Any]:
    """The state that was made for the view, with a place for each frozen parameter and each empty group."""
    taken = {param for group in state["param_groups"] for param in group["params"]}
    unused, groups = (number for number in count() if number not in taken), []
    remaining = iter(state["param_groups"])
    for live in optimizer.param_groups:
        saved = next(remaining) if _trained(live)["params"] else live
        ids = iter(saved["params"])
        params = [next(ids if parameter.requires_grad else unused) for parameter in live["params"]]
        # Without saved names, torch keeps the live ones.
        groups.append(
            {key: value for key, value in saved.items() if key not in _MEMBERS} | {"params": params}
        )
    return state | {"param_groups": groups}


def fill_settings(optimizer: Any, saved: list[DictAt]) -> Iterator[Change]:
    """Give groups that have at most a rate the other settings of the live ones, in place."""
    for path, state in saved:
        groups = state["param_groups"]
        is_bare = all(_MEMBERS <= group.keys() <= {*_MEMBERS, "lr"} for group in groups)
        if is_bare and len(groups) == len(optimizer.param_groups):
            names: dict[str, None] = {}
            for group, live in zip(groups, optimizer.param_groups, strict=True):
                group.update(lacking := {k: v for k, v in live.items() if k not in group})
                names |= dict.fromkeys(lacking)
            if names:
                message = "the file lacks these settings, so the optimizer keeps its own"
                yield Change(steps.SETTINGS.id, Grade.ASSUMED, message, dotted(path), tuple(names))


def _trained(group: dict[str, Any]) -> dict[str, Any]:
    kept = [parameter.requires_grad for parameter in group["params"]]
    lists = {
        key: [x for x, is_kept in zip(group[key], kept, strict=True) if is_kept]
        for key in _MEMBERS & {*group}
    }
    return group | lists


def _sizes(groups: list[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]

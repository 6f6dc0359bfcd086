"""Brings a pickled optimizer or scheduler up to today's torch, by the rules for their state dicts."""

import inspect
from collections import defaultdict
from functools import cache
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer, lr_scheduler

from ckptcompat.core import releases
from ckptcompat.core.optimizer_kinds import KINDS
from ckptcompat.core.options.groups import RuleOptions
from ckptcompat.core.parts import find_parts
from ckptcompat.core.reports import Change, Grade, Origin
from ckptcompat.core.training_spec import OptimizerSpec, SchedulerSpec, TrainingSpec
from ckptcompat.engine import steps
from ckptcompat.engine.optimizers.rules import rewrite_training
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.formats.pickles.records import full_name
from ckptcompat.models.rebuilding import instances, known
from ckptcompat.models.training import class_names
from ckptcompat.tensors.bridge import Materializer, borrow

SCHEDULERS = lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau
_MOMENTS = {name for kind in KINDS for name in kind.moments}


def restore_optimizer(optimizer: Optimizer, fields: dict[str, Any], origin: Origin) -> list[Change]:
    groups, state = fields.get("param_groups"), fields.get("state")
    if not (isinstance(groups, list) and groups and isinstance(state, dict)):  # It saves itself otherwise.
        instances.set_state(optimizer, fields)
        return []
    parameters = [parameter for group in groups for parameter in group["params"]]
    numbers = {id(parameter): number for number, parameter in enumerate(parameters)}
    packed = {
        "state": {numbers.get(id(key), key): entry for key, entry in state.items()},
        "param_groups": [group | {"params": [numbers[id(p)] for p in group["params"]]} for group in groups],
    }
    live = TrainingSpec(optimizer=OptimizerSpec(class_names(optimizer), [], [], None))
    migrated, changes = _migrated(packed, origin, live)
    if migrated is not packed:
        by_number = dict(enumerate(parameters))
        state = {by_number.get(key, key): entry for key, entry in migrated["state"].items()}
        for group, new in zip(groups, migrated["param_groups"], strict=True):
            group.update(new, params=group["params"])
    if any(isinstance(key, int) for key in state):
        message = "its state names parameters by memory address, so it starts anew"
        changes.append(Change(steps.RESET.id, Grade.LOSSY, message))

    for parameter, entry in state.items():
        if isinstance(parameter, torch.Tensor) and isinstance(entry, dict):
            _fit_moments(entry, parameter)
    # Before 1.0 only the groups were saved.
    defaults = fields.setdefault("defaults", {k: v for k, v in groups[0].items() if k != "params"})
    for name, default in _options_of(type(optimizer)).items():
        for options in (defaults, *groups):
            options.setdefault(name, default)
    fields["state"] = state if isinstance(state, defaultdict) else defaultdict(dict, state)
    instances.set_state(optimizer, fields)
    if isinstance(optimizer, LBFGS):  # torch leaves these out of the pickle.
        vars(optimizer).update(_params=groups[0]["params"], _numel_cache=None)
    return changes


def _fit_moments(entry: dict[Any, Any], parameter: torch.Tensor) -> None:
    """Before 0.4 a moment had the gradient's shape, which could lack the parameter's axes of length 1."""
    for name in _MOMENTS & entry.keys():
        moment = entry[name]
        is_other = isinstance(moment, torch.Tensor) and moment.shape != parameter.shape
        if is_other and moment.squeeze().shape == parameter.squeeze().shape:
            entry[name] = moment.reshape(parameter.shape)


def _options_of(cls: type) -> dict[str, Any]:
    """The options of the torch optimizer that it is or derives from. A new one is off by default."""
    base = next((x for x in cls.__mro__ if known.training_class(f"{x.__module__}.{x.__name__}")), None)
    arguments = inspect.signature(base).parameters.values() if base else ()
    return {x.name: x.default for x in arguments if x.default is not x.empty}


def current_fields(cls: type, records: dict[str, Any]) -> dict[str, Any]:
    """The records of its fields, without the functions that were fields once and are methods today."""
    if issubclass(cls, lr_scheduler.ReduceLROnPlateau):
        records.pop("is_better", None)
    function = records.pop("scale_fn", None) if issubclass(cls, lr_scheduler.CyclicLR) else None
    if function is not None and full_name(function).rpartition(".")[2] not in known.SCHEDULER_METHODS:
        records["_scale_fn_custom"] = function
    return records


def restore_scheduler(scheduler: Any, fields: dict[str, Any], origin: Origin) -> list[Change]:
    # Members restore themselves, and rules must not take the optimizer for a field.
    held = {name: fields.pop(name) for name in ("optimizer", "_schedulers") if name in fields}
    fields, changes = _migrated(
        fields, origin, TrainingSpec(scheduler=SchedulerSpec(class_names(scheduler), ()))
    )
    if "base_lrs" in fields and isinstance(epoch := fields.get("last_epoch"), int):
        fields.setdefault("_step_count", epoch + 1)
        if groups := getattr(held.get("optimizer"), "param_groups", None):
            fields.setdefault("_last_lr", [group["lr"] for group in groups])
    instances.set_state(scheduler, held | fields)
    if isinstance(scheduler, lr_scheduler.CyclicLR):
        vars(scheduler).setdefault("_scale_fn_custom", None)
        vars(scheduler).setdefault("use_beta1", False)
        lr_scheduler.CyclicLR._init_scale_fn(scheduler)
    return changes


def _migrated(
    state: dict[str, Any], origin: Origin, live: TrainingSpec
) -> tuple[dict[str, Any], list[Change]]:
    """The state after the rules. It is the very same one if they had nothing to do."""
    tree = borrow(state).root
    changes = rewrite_training(find_parts(tree), origin, _settings(), set(), live)
    return Materializer().tree(tree) if any(change.applied for change in changes) else state, changes


@cache
def _settings() -> PlanSettings:
    # That rule takes functions out for a constructor to make them anew, and none runs here.
    options = RuleOptions(skip_rules=["scheduler-function"])
    return PlanSettings.parse(releases.of_version(torch.__version__), options)

"""Finds and checks the saved state for a live optimizer, scheduler and gradient scaler."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ckptcompat.core.errors import IncompatibleError, UsageError
from ckptcompat.core.parts import DictAt
from ckptcompat.core.reports import Change, Finding, Grade
from ckptcompat.core.text import dotted
from ckptcompat.core.training_spec import OptimizerSpec, SchedulerSpec, TrainingSpec
from ckptcompat.core.tree import Select, TreeCopier, containers
from ckptcompat.engine import steps
from ckptcompat.engine.plan import Plan
from ckptcompat.models.optimizer_fit import OptimizerFit
from ckptcompat.tensors.bridge import Materializer

# Fields that some releases of a scheduler have and others lack. Its constructor sets them.
_PASSING_FIELDS = frozenset(
    {"verbose", "default_min_lr", "use_beta1", "mode_worse", "is_better", "anneal_func", "scale_fn"}
)


@dataclass(frozen=True)
class Training:
    """The live objects to load into besides the model, and the saved states meant for them."""

    optimizer: torch.optim.Optimizer | None = None
    scheduler: Any = None
    select_optimizer: Select | None = None
    select_scheduler: Select | None = None
    scaler: Any = None

    def check(self) -> None:
        for name in ("optimizer", "scheduler", "scaler"):
            holder, needed = getattr(self, name), "param_groups" if name == "optimizer" else "state_dict"
            is_usable = hasattr(holder, needed) and hasattr(holder, "load_state_dict")
            if holder is not None and (isinstance(holder, type) or not is_usable):
                cause = f"{name}= cannot take a {type(holder).__name__}"
                raise UsageError(cause, f"Pass one {name} that is built.")
            if holder is None and getattr(self, f"select_{name}", None) is not None:
                raise UsageError(f"select_{name}= has nothing to load into", f"Add {name}=.")

    def describe(self, model: nn.Module) -> TrainingSpec:
        optimizer = None
        if self.optimizer is not None:
            keys = {id(parameter): key for key, parameter in model.named_parameters()}
            groups = [[keys.get(id(p), "") for p in group["params"]] for group in self.optimizer.param_groups]
            optimizer = OptimizerSpec(_classes(self.optimizer), groups, self.select_optimizer)
        return TrainingSpec(optimizer, None if self.scheduler is None else _scheduler_spec(self.scheduler))


def _scheduler_spec(scheduler: object) -> SchedulerSpec:
    return SchedulerSpec(
        _classes(scheduler), tuple(map(_scheduler_spec, getattr(scheduler, "_schedulers", ())))
    )


def _classes(value: object) -> tuple[str, ...]:
    return tuple(f"{cls.__module__}.{cls.__qualname__}" for cls in type(value).__mro__)


def training_states(
    model: nn.Module, plan: Plan, training: Training, reader: Materializer
) -> tuple[list[tuple[Any, dict[str, Any]]], list[Change]]:
    """Each live object with the state that it is to load, and what was assumed in choosing those."""

    def read(candidate: DictAt) -> Any:
        # An optimizer adopts the tensors that it is given, and would go on to write to the caller's.
        state = reader.tree(candidate[1])
        return TreeCopier(lambda x, _: x.clone() if reader.is_borrowed(x) else x).copy(state)

    states: list[tuple[Any, dict[str, Any]]] = []
    changes: list[Change] = []
    if training.optimizer is not None:
        fit = OptimizerFit(training.optimizer, model, plan)
        candidates = _selected(plan.parts.optimizers, training.select_optimizer)
        found = _pick("optimizer", candidates, fit.objection)
        states.append((training.optimizer, fit.arrange(read(found))))
        changes += fit.assumptions(found)
    if training.scheduler is not None:
        candidates = _selected(plan.parts.schedulers, training.select_scheduler)
        name, live = type(training.scheduler).__name__, training.scheduler.state_dict()
        path, saved = found = _pick("scheduler", candidates, lambda x: _scheduler_objection(name, live, x[1]))
        states.append((training.scheduler, read(found)))
        if training.optimizer is None and _is_elsewhere(training.scheduler, saved):
            message = (
                "the scheduler has moved the learning rate, but the rate itself is the optimizer's state"
            )
            hint = "Pass optimizer= too, or load it yourself."
            changes.append(Change(steps.RATE.id, Grade.UNDECIDED, message, dotted(path), hint=hint))
    if training.scaler is not None and training.scaler.state_dict():  # A disabled one takes nothing.
        empty = [
            path
            for path, node in containers(plan.root)
            if isinstance(node, dict) and not node and "scaler" in dotted(path[-1:]).lower()
        ]
        if empty and not plan.parts.scalers:
            message = "the saved scaler was disabled, so this one starts from its initial scale"
            changes.append(Change(steps.SCALER.id, Grade.ASSUMED, message, dotted(empty[0])))
        else:
            states.append((training.scaler, read(_pick("scaler", plan.parts.scalers, lambda _: ""))))
    return states, changes


def _is_elsewhere(scheduler: Any, saved: dict[Any, Any]) -> bool:
    """Whether the live optimizer has other rates than the saved scheduler had reached."""
    rates = [group["lr"] for group in getattr(getattr(scheduler, "optimizer", None), "param_groups", ())]
    reached = saved.get("_last_lr")
    if isinstance(reached, list) and all(type(rate) is float for rate in rates):
        return reached != rates
    return bool(saved.get("last_epoch"))


def _selected(candidates: list[DictAt], select: Select | None) -> list[DictAt]:
    chosen = [(path, node) for path, node in candidates if select in (None, path, dotted(path))]
    if select is not None and not chosen:
        names = ", ".join(repr(dotted(path)) for path, _ in candidates) or "none"
        raise UsageError(f"there is no such saved state as {select!r}", f"The choices are: {names}.")
    return chosen


def _pick(kind: str, candidates: list[DictAt], objection: Callable[[DictAt], str]) -> DictAt:
    """The only candidate without an objection."""
    objections = {dotted(candidate[0]): objection(candidate) for candidate in candidates}
    fitting = [candidate for candidate in candidates if not objections[dotted(candidate[0])]]
    if len(fitting) > 1:
        names = ", ".join(repr(dotted(path)) for path, _ in fitting)
        how = (
            "Load one yourself from ckptcompat.load" if kind == "scaler" else f"Name one with select_{kind}="
        )
        raise UsageError(f"several saved states fit the {kind}", f"{how}: {names}.")
    if not fitting:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in objections.items())
        cause = f"no saved state fits the {kind} ({reasons})" if reasons else f"it holds no {kind} state"
        next_step = f"Build the {kind} as the training run did, or load the weights alone."
        raise IncompatibleError(cause, next_step, [Finding(f"{kind}-mismatch", (*objections,), cause)])
    return fitting[0]


def _scheduler_objection(name: str, live: dict[Any, Any], saved: Any) -> str:
    if not isinstance(saved, dict):
        return "it is malformed"
    fields = {str(key) for key in saved} ^ {str(key) for key in live}
    if differing := {key for key in fields - _PASSING_FIELDS if key[:1] != "_" or key == "_schedulers"}:
        return f"it differs from {name} in having or lacking {', '.join(sorted(differing))}"
    for field in ("_schedulers", "base_lrs", "min_lrs"):
        if field in live and not (isinstance(saved[field], list) and len(saved[field]) == len(live[field])):
            return f"it has another number of {field.strip('_')} than {name}"
    members = zip(live.get("_schedulers", ()), saved.get("_schedulers", ()), strict=True)
    return next(filter(None, (_scheduler_objection(f"a member of {name}", *pair) for pair in members)), "")

"""Finds and checks the saved state for a live optimizer, scheduler and gradient scaler."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ckptcompat.core.errors import IncompatibleError, UsageError
from ckptcompat.core.parts import DictAt
from ckptcompat.core.reports import Change, Finding, Grade
from ckptcompat.core.text import dotted
from ckptcompat.core.tree import Select, TreeCopier, containers
from ckptcompat.engine.plan import Plan
from ckptcompat.models.optimizer_fit import OptimizerFit
from ckptcompat.tensors.bridge import Materializer

RATE_STEP = "optimizer/rate"
SCALER_STEP = "optimizer/scaler"

# Fields that some releases of a scheduler have and others lack. Its constructor sets them.
_PASSING_FIELDS = frozenset(
    {"verbose", "default_min_lr", "use_beta1", "mode_worse", "is_better", "anneal_func", "scale_fn"}
)


@dataclass(frozen=True)
class Training:
    optimizer: torch.optim.Optimizer | None = None
    scheduler: Any = None
    select_optimizer: Select | None = None
    select_scheduler: Select | None = None
    scaler: Any = None

    def check(self) -> None:
        for name in ("optimizer", "scheduler", "scaler"):
            holder, needed = getattr(self, name), "param_groups" if name == "optimizer" else "state_dict"
            is_usable = (
                not isinstance(holder, type)
                and hasattr(holder, needed)
                and hasattr(holder, "load_state_dict")
            )
            if holder is not None and not is_usable:
                raise UsageError(
                    f"{name}= cannot take a {type(holder).__name__}", f"Pass one {name} that is built."
                )
            if holder is None and getattr(self, f"select_{name}", None) is not None:
                raise UsageError(f"select_{name}= has nothing to load into", f"Add {name}=.")


def training_states(
    model: nn.Module, plan: Plan, training: Training, reader: Materializer
) -> tuple[list[tuple[Any, dict[str, Any]]], list[Change]]:
    def read(located: DictAt) -> Any:
        # An optimizer adopts the tensors that it is given, and would go on to write to the caller's.
        state = reader.tree(located[1])
        return TreeCopier(lambda x, _: x.clone() if reader.is_borrowed(x) else x).copy(state)

    states: list[tuple[Any, dict[str, Any]]] = []
    changes: list[Change] = []
    if training.optimizer is not None:
        fit = OptimizerFit(training.optimizer, model, plan)
        found = _pick(
            "optimizer", _selected(plan.contents.optimizers, training.select_optimizer), fit.objection
        )
        states.append((training.optimizer, fit.arrange(read(found))))
        changes += fit.assumptions(found)
    if training.scheduler is not None:
        candidates = _selected(plan.contents.schedulers, training.select_scheduler)
        objection = partial(
            _scheduler_objection, type(training.scheduler).__name__, training.scheduler.state_dict()
        )
        path, saved = found = _pick("scheduler", candidates, lambda located: objection(located[1]))
        states.append((training.scheduler, read(found)))
        if training.optimizer is None and _is_elsewhere(training.scheduler, saved):
            message = (
                "the scheduler has moved the learning rate, but the rate itself is the optimizer's state"
            )
            hint = "Pass optimizer= too, or load it yourself."
            changes.append(Change(RATE_STEP, Grade.UNDECIDED, message, dotted(path), hint=hint))
    if training.scaler is not None and training.scaler.state_dict():  # A disabled one takes nothing.
        empty = [
            path
            for path, node in containers(plan.root)
            if isinstance(node, dict) and not node and "scaler" in dotted(path[-1:]).lower()
        ]
        if empty and not plan.contents.scalers:
            message = "the saved scaler was disabled, so this one starts from its initial scale"
            changes.append(Change(SCALER_STEP, Grade.ASSUMED, message, dotted(empty[0])))
        else:
            states.append((training.scaler, read(_pick("scaler", plan.contents.scalers, lambda _: ""))))
    return states, changes


def _is_elsewhere(scheduler: Any, saved: dict[Any, Any]) -> bool:
    """Whether the live optimizer has other rates than the saved scheduler had reached."""
    rates = [group["lr"] for group in getattr(getattr(scheduler, "optimizer", None), "param_groups", ())]
    reached = saved.get("_last_lr")
    return (
        reached != rates
        if isinstance(reached, list) and all(type(r) is float for r in rates)
        else bool(saved.get("last_epoch"))
    )


def _selected(candidates: list[DictAt], select: Select | None) -> list[DictAt]:
    chosen = [(path, node) for path, node in candidates if select in (None, path, dotted(path))]
    if select is not None and not chosen:
        names = ", ".join(repr(dotted(path)) for path, _ in candidates) or "none"
        raise UsageError(f"there is no such saved state as {select!r}", f"The choices are: {names}.")
    return chosen


def _pick(kind: str, candidates: list[DictAt], objection: Callable[[DictAt], str]) -> DictAt:
    """The only candidate without an objection."""
    objections = {dotted(located[0]): objection(located) for located in candidates}
    fitting = [located for located in candidates if not objections[dotted(located[0])]]
    if len(fitting) > 1:
        names = ", ".join(repr(dotted(path)) for path, _ in fitting)
        choose = (
            "Load one yourself from ckptcompat.load" if kind == "scaler" else f"Name one with select_{kind}="
        )
        raise UsageError(f"several saved states fit the {kind}", f"{choose}: {names}.")
    if not fitting:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in objections.items())
        cause = f"no saved state fits the {kind} ({reasons})" if reasons else f"it holds no {kind} state"
        next_step = f"Build the {kind} as the training run did, or load the weights alone."
        raise IncompatibleError(cause, next_step, [Finding(f"{kind}-mismatch", (*objections,), cause)])
    return fitting[0]


def _scheduler_objection(name: str, live: dict[Any, Any], saved: Any) -> str:
    if not isinstance(saved, dict):
        return "it is malformed"
    fields = [
        {str(key) for key in state if str(key)[:1] != "_" or key == "_schedulers"} for state in (saved, live)
    ]
    differing = fields[0] ^ fields[1]
    if differing := differing - _PASSING_FIELDS:
        return f"it differs from {name} in having or lacking {', '.join(sorted(differing))}"
    for field in ("_schedulers", "base_lrs", "min_lrs"):
        if field in live and not (isinstance(saved[field], list) and len(saved[field]) == len(live[field])):
            return f"it has another number of {field.strip('_')} than {name}"
    members = zip(live.get("_schedulers", ()), saved.get("_schedulers", ()), strict=True)
    return next(filter(None, (_scheduler_objection(f"a member of {name}", *pair) for pair in members)), "")

"""Loads into live objects in two steps: read and check everything, then copy."""

from collections import OrderedDict
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from ckptcompat.engine.contents import Located
from ckptcompat.engine.options import Options
from ckptcompat.engine.plan import Plan
from ckptcompat.engine.selection import Select
from ckptcompat.errors import IncompatibleError, PartialLoadError, UsageError
from ckptcompat.live.models import state_of
from ckptcompat.live.resume import OptimizerFit, pick, scheduler_objection
from ckptcompat.live.tensors import Materializer
from ckptcompat.live.values import check_values
from ckptcompat.pipeline import Source, open_source
from ckptcompat.reports import Change, Finding, LoadReport
from ckptcompat.text import describe_exception, dotted, summarize_keys

_installing: ContextVar[nn.Module | None] = ContextVar("installing", default=None)


@dataclass(frozen=True)
class Training:
    optimizer: torch.optim.Optimizer | None = None
    scheduler: Any = None
    select_optimizer: Select | None = None
    select_scheduler: Select | None = None


@dataclass
class PreparedLoad:
    model: nn.Module
    state: OrderedDict[str, Any]
    # The optimizer and the scheduler, each with its state.
    training: list[tuple[Any, dict[str, Any]]]
    report: LoadReport

    def install(self) -> None:
        # An override of `load_state_dict` may itself call ckptcompat, which must not call it back forever.
        is_reentry = _installing.get() is self.model
        load = partial(nn.Module.load_state_dict, self.model) if is_reentry else self.model.load_state_dict
        token = _installing.set(self.model)
        try:
            load(self.state, **({"strict": False} if self.report.missing_keys else {}))
            for holder, state in self.training:
                holder.load_state_dict(state)
        except PartialLoadError:
            raise
        except Exception as error:
            raise PartialLoadError(
                f"the load was partial, because load_state_dict raised {describe_exception(error)}",
                "The model may now hold both old and new weights. Build it again before you use it.",
                file=self.report.migration.source,
            ) from error
        finally:
            _installing.reset(token)


def prepare_load(
    model: nn.Module,
    source: Source,
    select: Select | None,
    strict: bool,
    options: Options,
    training: Training,
) -> PreparedLoad:
    if model is None:
        raise UsageError("the model is None", "Pass an instance of torch.nn.Module.")
    weights_only = training.optimizer is None and training.scheduler is None
    with open_source(source) as opened:
        plan = opened.plan(options, model, select, strict=strict, weights_only=weights_only)
        report = opened.report(plan)
        assert plan.fit is not None
        assert plan.selected is not None
        _require_memory(model, list(plan.fit.matched))
        reader = Materializer()
        casts = check_values(plan.fit.matched, model, reader.tensor, plan.selected.name)
        states, assumptions = _training_states(model, plan, training, reader)
        state = OrderedDict(reader.tree(plan.fit.matched))
        if plan.selected.metadata is not None:
            vars(state)["_metadata"] = _loadable_metadata(reader.tree(plan.selected.metadata))
    report = replace(report, changes=(*report.changes, *casts, *assumptions))
    return PreparedLoad(model, state, states, LoadReport(plan.fit.missing, plan.fit.unexpected, report))


def _training_states(
    model: nn.Module, plan: Plan, training: Training, reader: Materializer
) -> tuple[list[tuple[Any, dict[str, Any]]], list[Change]]:
    states: list[tuple[Any, dict[str, Any]]] = []
    assumptions = []
    if training.optimizer is not None:
        fit = OptimizerFit(training.optimizer, model, plan.changes)
        found = pick(
            "optimizer", _selected(plan.contents.optimizers, training.select_optimizer), fit.objection
        )
        states.append((training.optimizer, fit.arrange(reader.tree(found[1]))))
        assumptions = fit.assumptions(found)
    if training.scheduler is not None:
        candidates = _selected(plan.contents.schedulers, training.select_scheduler)
        found = pick("scheduler", candidates, partial(scheduler_objection, training.scheduler))
        states.append((training.scheduler, reader.tree(found[1])))
    return states, assumptions


def _selected(candidates: list[Located], select: Select | None) -> list[Located]:
    chosen = [(path, node) for path, node in candidates if select in (None, path, dotted(path))]
    if select is not None and not chosen:
        names = ", ".join(repr(dotted(path)) for path, _ in candidates) or "none"
        raise UsageError(f"there is no such saved state as {select!r}", f"The choices are: {names}.")
    return chosen


def _require_memory(model: nn.Module, keys: list[str]) -> None:
    """torch copies into a meta tensor without complaint, and nothing arrives."""
    state = state_of(model)
    if hollow := [key for key in keys if isinstance(state[key], torch.Tensor) and state[key].is_meta]:
        cause = f"the model has no memory for {summarize_keys(hollow)}: they are on the meta device"
        next_step = "Build it on a real device, or call model.to_empty(device=...) first."
        raise IncompatibleError(cause, next_step, [Finding("meta-device", tuple(hollow), cause)])


def _loadable_metadata(metadata: dict[Any, Any]) -> dict[Any, Any]:
    # `load_state_dict(assign=True)` leaves this flag behind. It would untie and recast the model's tensors.
    return {
        layer: {name: value for name, value in entry.items() if name != "assign_to_params_buffers"}
        for layer, entry in metadata.items()
        if isinstance(entry, dict)
    }

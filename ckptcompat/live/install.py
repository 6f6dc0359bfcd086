"""Loads into live objects in two steps: read and check everything, then copy."""

from collections import OrderedDict
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from ckptcompat.engine.options import Options
from ckptcompat.engine.plan import Plan
from ckptcompat.engine.selection import Select
from ckptcompat.errors import PartialLoadError, UsageError
from ckptcompat.keys import is_below
from ckptcompat.live import meta
from ckptcompat.live.resume import Training as Training
from ckptcompat.live.resume import training_states
from ckptcompat.live.tensors import Materializer
from ckptcompat.live.values import check_values
from ckptcompat.pipeline import Source, open_source
from ckptcompat.reports import Change, Grade, LoadReport
from ckptcompat.text import describe_exception, summarize_keys

META_STEP = "load/meta"

_installing: ContextVar[nn.Module | None] = ContextVar("installing", default=None)


@dataclass
class PreparedLoad:
    model: nn.Module
    state: OrderedDict[str, Any]
    # The optimizer, the scheduler and the scaler, each with its state.
    training: list[tuple[Any, dict[str, Any]]]
    report: LoadReport
    # The model's keys whose values its own hooks supply or convert.
    handled_by_model: set[str] = field(default_factory=set)
    on_meta: list[torch.Tensor] = field(default_factory=list)

    def install(self) -> None:
        # An override of `load_state_dict` may itself call ckptcompat, which must not call it back forever.
        is_reentry = _installing.get() is self.model
        load = partial(nn.Module.load_state_dict, self.model) if is_reentry else self.model.load_state_dict
        is_partial = self.report.missing_keys or self.report.unexpected_keys
        optimizers = (holder for holder, _ in self.training if isinstance(holder, torch.optim.Optimizer))
        token = _installing.set(self.model)
        try:
            meta.allocate(self.model, self.on_meta, next(optimizers, None))
            result = load(self.state, **({"strict": False} if is_partial else {}))
            for holder, state in self.training:
                holder.load_state_dict(state)
        except PartialLoadError:
            raise
        except Exception as error:
            raise self._partial(f"load_state_dict raised {describe_exception(error)}") from error
        finally:
            _installing.reset(token)
        expected = {key.rpartition(".")[2] for key in self.report.missing_keys}
        if withheld := [
            k for k in getattr(result, "missing_keys", ()) if k.rpartition(".")[2] not in expected
        ]:
            raise self._partial(f"the model's own loading code withheld {summarize_keys(withheld)}")

    def _partial(self, reason: str) -> PartialLoadError:
        return PartialLoadError(
            f"the load was partial, because {reason}",
            "The model may now hold both old and new weights. Build it again before you use it.",
            file=self.report.migration.source,
        )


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
    training.check()
    with open_source(source) as opened:
        plan = opened.plan(options, model, select, strict=strict, weights_only=training == Training())
        report, fit = opened.report(plan), plan.fit
        assert fit is not None
        assert plan.selected is not None
        reader = Materializer()
        changes = check_values(fit.matched, model, reader.tensor, plan.selected.name)
        states, assumptions = training_states(model, plan, training, reader)
        state = OrderedDict(reader.tree(fit.matched | fit.for_hooks))
        if plan.selected.metadata is not None:
            vars(state)["_metadata"] = _loadable_metadata(reader.tree(plan.selected.metadata))
    on_meta, left = meta.hollow_tensors(model, [*fit.matched, *fit.by_hooks])
    if left:
        hint = "Make them anew before you run the model, or build it on a real device."
        changes.append(
            Change(
                META_STEP,
                Grade.UNDECIDED,
                "the file cannot fill these, so they stay on the meta device",
                keys=tuple(left),
                hint=hint,
            )
        )
    report = replace(report, changes=(*report.changes, *changes, *assumptions))
    result = LoadReport([*fit.missing, *fit.waived], fit.unexpected, report)
    return PreparedLoad(model, state, states, result, {*fit.by_hooks, *_converted(plan)}, on_meta)


def _converted(plan: Plan) -> list[str]:
    """The keys of layers that have loading code of their own, and were saved by another version of it."""
    assert plan.target is not None
    assert plan.selected is not None
    notes = plan.selected.metadata or {}
    versions = {path: entry.get("version") for path, entry in notes.items() if isinstance(entry, dict)}
    dated = [path for path in plan.target.hooked if versions.get(path, 1) != plan.target.layer(path).version]
    return [key for key in plan.target.slots if any(is_below(key, path) for path in dated)]


def _loadable_metadata(metadata: dict[Any, Any]) -> dict[Any, Any]:
    # `load_state_dict(assign=True)` leaves this flag behind. It would untie and recast the model's tensors.
    return {
        layer: {name: value for name, value in entry.items() if name != "assign_to_params_buffers"}
        for layer, entry in metadata.items()
        if isinstance(entry, dict)
    }

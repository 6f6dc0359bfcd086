"""Loads into live objects in two steps: read and check everything, then copy."""

from collections import OrderedDict
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from packaging.version import Version
from torch import nn

from ckptcompat.core import releases
from ckptcompat.core.errors import PartialLoadError, UnreadableError, UsageError
from ckptcompat.core.keys import is_below_any, leaf_of
from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.parts import find_parts
from ckptcompat.core.reports import Change, Grade, LoadReport, MigrationReport
from ckptcompat.core.text import describe_exception, dotted, summarize_keys
from ckptcompat.core.tree import Select, Tensor, tensors_in
from ckptcompat.engine import steps
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.formats.multi.flat_optimizer import flatten_again
from ckptcompat.models import aliases, deepspeed_engines, fsdp1, hooks, incomplete_groups, meta, streaming
from ckptcompat.models.describe import describe, require_module, state_of
from ckptcompat.models.received import received
from ckptcompat.models.recorded.planning import Recovered, Recovery
from ckptcompat.models.resume import Resumption
from ckptcompat.models.revival import Reviver
from ckptcompat.models.sharding.ranks import Ranks
from ckptcompat.models.sharding.shards import Shards
from ckptcompat.models.training import Training as Training
from ckptcompat.models.values import check_values
from ckptcompat.pipeline.opening import OpenCheckpoint, Source, open_source
from ckptcompat.tensors.ambient import torch_defaults
from ckptcompat.tensors.bridge import BorrowedTensor, Materializer

_installing: ContextVar[nn.Module | None] = ContextVar("installing", default=None)


@dataclass
class PreparedLoad:
    """A load that has passed every check, and has not touched the model yet."""

    model: nn.Module
    state: OrderedDict[str, Any]
    # The optimizer, the scheduler and the scaler, each with its state.
    training: list[tuple[Any, dict[str, Any]]]
    report: LoadReport
    # The model's keys whose values its own hooks supply or convert.
    handled_by_model: set[str]
    on_meta: list[torch.Tensor]
    direct: list[streaming.Transfer]
    recovered: Recovered
    # Where the tensors on the meta device get their memory.
    device: str
    ranks: Ranks
    # The file's keys that an option, a rule or the model's library left out.
    left_out: list[str]

    def install(self) -> None:
        self.ranks.exchange("prepared")
        # An override of `load_state_dict` may itself call ckptcompat, which must not call it back forever.
        is_reentry = _installing.get() is self.model
        load = partial(nn.Module.load_state_dict, self.model) if is_reentry else self.model.load_state_dict
        is_partial = self.report.missing_keys or self.report.unexpected_keys
        optimizers = (holder for holder, _ in self.training if isinstance(holder, torch.optim.Optimizer))
        token = _installing.set(self.model)
        try:
            meta.allocate(self.model, self.on_meta, next(optimizers, None), self.device)
            streaming.carry_out(self.direct)
            result = load(self.state, **({"strict": False} if is_partial else {}))
            for assignment in self.recovered.assignments:
                assignment.carry_out()
            for holder, state in self.training:
                holder.load_state_dict(state)
        except PartialLoadError:
            raise
        except UnreadableError as error:
            raise self._partial(f"reading it a second time failed: {error.cause}") from error
        except Exception as error:
            raise self._partial(f"load_state_dict raised {describe_exception(error)}") from error
        finally:
            _installing.reset(token)
        allowed = set(map(leaf_of, self.report.missing_keys))
        if withheld := [key for key in getattr(result, "missing_keys", ()) if leaf_of(key) not in allowed]:
            raise self._partial(f"the model's own loading code withheld {summarize_keys(withheld)}")

    def _partial(self, reason: str) -> PartialLoadError:
        return PartialLoadError(
            f"the load was partial, because {reason}",
            "The model may now hold both old and new weights. Build it again before you use it.",
            file=self.report.migration.source,
        )


@torch_defaults()
def prepare(
    model: nn.Module,
    opened: OpenCheckpoint,
    select: Select | None,
    strict: bool,
    settings: PlanSettings,
    training: Training,
    *,
    streams: bool,
    ranks: Ranks | None = None,
) -> PreparedLoad:
    """Plan and check a load. With `streams`, `install` reads most tensors again: keep the file open."""
    if model is None:
        raise UsageError("the model is None", "Pass an instance of torch.nn.Module.")
    hooks.end_any_dry_load()
    require_module(model)
    deepspeed_engines.refuse_partitioned(model, training.optimizer)
    fsdp1.refuse_misuse(model, training.optimizer)
    training.check()
    given, filled = training, []
    if training.optimizer is not None:
        saved = find_parts(opened.checkpoint.root).optimizers
        training = replace(training, optimizer=incomplete_groups.as_saved(training.optimizer, saved))
        filled = list(incomplete_groups.fill_settings(training.optimizer, saved))
    described, live, borrowed = describe(model), training.describe(model), _borrowed(opened)
    recovery = Recovery(opened.checkpoint.recorded, model)
    settings = settings._replace(complete=recovery.complete)
    plan = opened.plan(
        settings, described, select, strict=strict, weights_only=training == Training(), live=live
    )
    report, fit, selected = opened.report(plan), plan.fit, plan.selected
    assert fit is not None
    assert selected is not None
    spec = selected.model
    assert spec is not None
    deepspeed_engines.refuse_mastered(model, [*fit.matched, *fit.by_hooks])
    shards = Shards(ranks := ranks or Ranks(), opened, state_of(model))
    parts = shards.weights(fit.matched)
    changes = check_values(matched := fit.matched | parts, model, _read_once, selected.name)
    reader = Materializer()
    recovered = recovery.read(selected, report.changes, reader)
    assert opened.originals is not None
    reviver = Reviver(opened.originals, reader, [*model.modules(), *given.holders])
    resumed = Resumption(plan, training, live, reviver, shards, opened.checkpoint.conversions)
    if training.optimizer is not given.optimizer:
        resumed.states[0] = (
            given.optimizer,
            incomplete_groups.with_frozen(given.optimizer, resumed.states[0][1]),
        )

    # An override of `load_state_dict` is owed the file's values.
    is_torchs = getattr(model.load_state_dict, "__func__", None) is nn.Module.load_state_dict
    # What rules compute from the model's own tensors has to be worked out before any of them changes.
    is_own = bool(borrowed) and any(map(aliases.footprint(model).touches, borrowed))
    direct = streaming.transfers(model, spec, matched) if streams and is_torchs and not is_own else {}
    streaming.check(pair for key, pair in direct.items() if key not in parts)
    whole = {key: v for key, v in (fit.matched | fit.for_hooks).items() if key not in parts}
    others = reader.tree(shards.apart({key: v for key, v in whole.items() if key not in direct}))
    others |= {key: shards.placed(key, part) for key, part in parts.items() if key not in direct}
    others |= reviver.entries(fit.matched | fit.for_hooks, model, selected.path)
    if is_own:
        others |= aliases.safe_copies(model, whole)
    # For the direct ones, torch finds that it is asked to copy a tensor onto itself.
    state = OrderedDict(fit.matched | others | {key: live for key, (_, live) in direct.items()})
    if selected.metadata is not None:
        vars(state)["_metadata"] = _loadable_metadata(reader.tree(selected.metadata))

    on_meta, left, untied = meta.tensors_to_allocate(model, [*fit.matched, *fit.by_hooks])
    restored = {assignment.name for assignment in recovered.assignments}
    left = [name for name in left if name not in restored]
    if untied:
        message = "these get memory of their own, although they share it on the meta device"
        hint = "Tie them again after loading, or build the model on a real device."
        changes.append(Change(steps.META.id, Grade.UNDECIDED, message, keys=tuple(untied), hint=hint))
    if left:
        message = "the file cannot fill these, so they stay on the meta device"
        hint = "Make them anew before you run the model, or build it on a real device."
        changes.append(Change(steps.META.id, Grade.UNDECIDED, message, keys=tuple(left), hint=hint))
    earlier = received(recovered.changes, selected.name, [*map(dotted, resumed.paths)])
    report = replace(report, changes=(*earlier, *changes, *filled, *resumed.changes, *reviver.changes()))
    result = LoadReport([*fit.missing, *fit.waived], fit.unexpected, report)
    handled = {*fit.by_hooks, *_converted(selected, spec)}
    return PreparedLoad(
        model,
        state,
        resumed.states,
        result,
        handled,
        on_meta,
        list(direct.values()),
        recovered,
        shards.device,
        ranks,
        [key for key in selected.left_out() if key not in restored],
    )


def _borrowed(opened: OpenCheckpoint) -> list[torch.Tensor]:
    """The caller's own tensors in the source. Ask before the rules replace any."""
    tensors = tensors_in(opened.checkpoint.root) if opened.checkpoint.container == "mapping" else ()
    return [tensor.value for tensor in tensors if isinstance(tensor, BorrowedTensor)]


def _read_once(tensor: Tensor) -> torch.Tensor:
    return Materializer().tensor(tensor)


def _converted(draft: DictDraft, spec: ModelSpec) -> list[str]:
    """The keys of layers that have loading code of their own, and were saved by another version of it."""
    saved = draft.metadata or {}
    versions = {path: entry.get("version") for path, entry in saved.items() if isinstance(entry, dict)}
    dated = {path for path in spec.hooked if versions.get(path, 1) != spec.layer(path).version}
    return [key for key in spec.entries if is_below_any(key, dated)]


def _loadable_metadata(metadata: dict[Any, Any]) -> dict[Any, Any]:
    # `load_state_dict(assign=True)` leaves this flag behind. It would untie and recast the model's tensors.
    return {
        layer: {name: value for name, value in entry.items() if name != "assign_to_params_buffers"}
        for layer, entry in metadata.items()
        if isinstance(entry, dict)
    }


@torch_defaults()
def read_migrated(
    source: Source, settings: PlanSettings, model: nn.Module | None, select: Select | None, strict: bool
) -> tuple[Any, MigrationReport]:
    """Read a whole checkpoint into memory, migrated. `model` is only looked at."""
    if model is not None:
        hooks.end_any_dry_load()
    with open_source(source, select) as opened:
        plan = opened.plan(settings, None if model is None else describe(model), select, strict=strict)
        reader = Materializer()
        if model is not None and plan.fit and plan.selected:
            check_values(plan.fit.matched, model, _read_once, "")
            if opened.checkpoint.container == "mapping":
                # The caller is about to load them, and torch overwrites one while another still needs it.
                copies = aliases.safe_copies(model, plan.selected.node)
                plan.selected.node.update({key: BorrowedTensor.of(value) for key, value in copies.items()})
        report = opened.report(plan)
        if places := opened.checkpoint.unflattened:  # The caller's code expects the form that it saved.
            report = replace(report, changes=flatten_again(plan.root, places, report.changes))
        return reader.tree(plan.root), report


def installed_release() -> Version:
    return releases.of_version(torch.__version__)

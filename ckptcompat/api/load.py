"""The calls that migrate in memory: `load`, `migrate_state_dict` and `load_state_dict`."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any

from ckptcompat.api.signatures import public
from ckptcompat.core.errors import MigrationWarning, UsageError
from ckptcompat.core.keys import EXTRA_STATE
from ckptcompat.core.options.groups import LoadOptions, ResumeOptions, SelectOptions
from ckptcompat.core.reports import Grade, LoadReport, MigrationReport
from ckptcompat.core.tree import Select
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.formats.candidate import Everything
from ckptcompat.formats.output.write import Progress
from ckptcompat.models.bypass import unpatched
from ckptcompat.pipeline.opening import Source, fetched, open_source

if TYPE_CHECKING:
    from torch import nn
    from torch.amp import GradScaler
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler

OnReport = Callable[[MigrationReport], object]


class _InMemory(LoadOptions):
    model: "nn.Module | None" = None
    on_report: OnReport | None = None


class LoadCall(_InMemory, SelectOptions, kw_only=False):
    source: Source
    _: KW_ONLY
    progress: Progress | None = None


class MigrateStateDictCall(_InMemory, kw_only=False):
    state_dict: Mapping[str, Any]


class LoadStateDictCall(ResumeOptions, kw_only=False):
    model: "nn.Module"
    source: Source
    _: KW_ONLY
    optimizer: "Optimizer | None" = None
    scheduler: "LRScheduler | None" = None
    scaler: "GradScaler | None" = None
    progress: Progress | None = None


@public(LoadCall)
def load(call: LoadCall) -> Any:
    """Read a whole checkpoint to the CPU as plain, migrated data, without running its code.

    `source` is a path, an address, a binary file or a mapping. With `model`, which is only looked at, one
    state dict in it is made to fit that model. `on_report` is given the `MigrationReport`, and `progress` the
    bytes of a download, done and in all. Any change that is not exact raises a `MigrationWarning`.
    """
    data, report = _migrated(fetched(call.source, call.progress), call, call.select)
    _announce(report, call.on_report)
    return data


@public(MigrateStateDictCall)
def migrate_state_dict(call: MigrateStateDictCall) -> dict[str, Any]:
    """Return a migrated copy of `state_dict`, for use inside a `load_state_dict` wrapper.

    Tensors are not copied, unless they are the model's own and belong elsewhere in it. With `model`, a result
    that does not fit it is refused. `on_report` is given the `MigrationReport`.
    """
    state_dict = call.state_dict
    if not isinstance(state_dict, Mapping):
        cause = f"expected a mapping, not a {type(state_dict).__name__}"
        raise UsageError(cause, "For a file, use ckptcompat.load.")
    if call.model is not None:
        next_step = "Pass the one with the weights."
        if any(isinstance(v, Mapping) and EXTRA_STATE not in str(k) for k, v in state_dict.items()):
            raise UsageError("this mapping holds other mappings, so it is no state dict", next_step)
        if not all(isinstance(key, str) for key in state_dict):
            raise UsageError("this mapping has keys that are no strings", next_step)
    data, report = _migrated(state_dict, call, None if call.model is None else ())
    _announce(report, call.on_report)
    assert isinstance(data, dict)
    return data


@public(LoadStateDictCall)
def load_state_dict(call: LoadStateDictCall) -> LoadReport:
    """Migrate `source` and load it into `model`, and into `optimizer`, `scheduler` and `scaler` if given.

    Everything is read and checked first, so a refusal leaves them all as they were. For a sharded model,
    call it on every rank. `progress` is given the bytes of a download, done and in all.
    """
    from ckptcompat.models.load import Training, installed_release, prepare
    from ckptcompat.models.sharding.ranks import together

    training = Training(
        call.optimizer, call.scheduler, call.select_optimizer, call.select_scheduler, call.scaler
    )
    # The state of an optimizer or a scheduler may be another member of an archive.
    is_spread = call.select is not None and (call.select_optimizer or call.select_scheduler)
    choice = Everything(call.select) if is_spread else call.select
    with together(call.model, call.source) as ranks, unpatched():
        settings = PlanSettings.parse(installed_release(), call)
        source = fetched(call.source, call.progress)
        with open_source(source, choice, for_live=True, with_training=bool(training.holders)) as opened:
            prepared = prepare(
                call.model, opened, call.select, call.strict, settings, training, streams=True, ranks=ranks
            )
            _announce(prepared.report.migration, None)  # First, in case warnings are errors.
            prepared.install()
    return prepared.report


def _migrated(source: Source, call: _InMemory, select: Select | None) -> tuple[Any, MigrationReport]:
    from ckptcompat.models.load import installed_release, read_migrated

    settings = PlanSettings.parse(call.to or installed_release(), call, call.form)
    return read_migrated(source, settings, call.model, select, call.strict)


def _announce(report: MigrationReport, on_report: OnReport | None) -> None:
    if on_report:
        on_report(report)
    if notable := [str(change) for change in report.changes if change.grade is not Grade.EXACT]:
        warnings.warn("\n  ".join([f"{report.source}:", *notable]), MigrationWarning, stacklevel=4)

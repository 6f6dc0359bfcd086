"""The calls that migrate in memory: `load`, `migrate_state_dict` and `load_state_dict`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ckptcompat.engine import releases
from ckptcompat.engine.options import Choices, Names, Options, Renames, RuleFiles
from ckptcompat.engine.selection import Select
from ckptcompat.errors import MigrationWarning, UsageError
from ckptcompat.model_reports import LoadReport
from ckptcompat.pipeline import Source, open_source
from ckptcompat.reports import Grade, MigrationReport

if TYPE_CHECKING:
    from torch import nn
    from torch.amp import GradScaler
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler

OnReport = Callable[[MigrationReport], object]


def load(
    source: Source,
    *,
    to: str | None = None,
    model: nn.Module | None = None,
    select: Select | None = None,
    strict: bool = True,
    apply: Names = (),
    skip_rules: Names = (),
    rules: RuleFiles = (),
    rename: Renames = (),
    drop: Names = (),
    allow_missing: Names = (),
    form: str | None = None,
    on_report: OnReport | None = None,
) -> Any:
    """A `torch.load` that runs no code, reads to the CPU, and migrates to `to` (the installed torch).

    It returns the whole checkpoint. With `model`, one state dict in it is made to fit that model, which
    is only looked at. Any change that is not exact raises a `MigrationWarning`.
    """
    choices = Choices.of(apply, skip_rules, rules, rename, drop, allow_missing)
    data, report = _migrated(source, options_for(to, choices, form), model, select, strict)
    _announce(report, on_report)
    return data


def migrate_state_dict(
    state_dict: Mapping[str, Any],
    *,
    to: str | None = None,
    model: nn.Module | None = None,
    strict: bool = True,
    apply: Names = (),
    skip_rules: Names = (),
    rules: RuleFiles = (),
    rename: Renames = (),
    drop: Names = (),
    allow_missing: Names = (),
    form: str | None = None,
    on_report: OnReport | None = None,
) -> dict[str, Any]:
    """A migrated copy of `state_dict`, for use inside a `load_state_dict` wrapper. Tensors are not copied.

    With `model`, a result that does not fit is refused; `strict=False` allows missing and unexpected keys.
    """
    if not isinstance(state_dict, Mapping):
        raise UsageError(
            f"expected a mapping, not a {type(state_dict).__name__}", "For a file, use ckptcompat.load."
        )
    if model is not None and any(
        isinstance(v, Mapping) and "_extra_state" not in str(k) for k, v in state_dict.items()
    ):
        raise UsageError(
            "this mapping holds other mappings, so it is no state dict", "Pass the one with the weights."
        )
    if model is not None and not all(isinstance(key, str) for key in state_dict):
        raise UsageError("this mapping has keys that are no strings", "Pass the one with the weights.")
    select = None if model is None else ()
    choices = Choices.of(apply, skip_rules, rules, rename, drop, allow_missing)
    data, report = _migrated(state_dict, options_for(to, choices, form), model, select, strict)
    _announce(report, on_report)
    assert isinstance(data, dict)
    return data


def load_state_dict(
    model: nn.Module,
    source: Source,
    *,
    select: Select | None = None,
    strict: bool = True,
    optimizer: Optimizer | None = None,
    scheduler: LRScheduler | None = None,
    scaler: GradScaler | None = None,
    select_optimizer: Select | None = None,
    select_scheduler: Select | None = None,
    apply: Names = (),
    skip_rules: Names = (),
    rules: RuleFiles = (),
    rename: Renames = (),
    drop: Names = (),
    allow_missing: Names = (),
) -> LoadReport:
    """Migrate `source` and load it into `model`, and into `optimizer`, `scheduler` and `scaler` if given.

    Everything is read and checked first, so a refusal leaves them all as they were. `strict=False`
    allows missing and unexpected keys, but not a wrong shape, and not a load of nothing.
    """
    from ckptcompat.live.install import Training, prepare

    training = Training(optimizer, scheduler, select_optimizer, select_scheduler, scaler)
    choices = Choices.of(apply, skip_rules, rules, rename, drop, allow_missing)
    options = options_for(None, choices)
    with open_source(source) as opened:
        prepared = prepare(model, opened, select, strict, options, training, streams=True)
        _announce(prepared.report.migration, None)  # First, in case warnings are errors.
        prepared.install()
    return prepared.report


def options_for(to: str | None, choices: Choices, form: str | None = None) -> Options:
    import torch

    release = releases.of_version(torch.__version__) if to is None else releases.resolve(to)
    return Options.parse(release, choices, form)


def _migrated(
    source: Source, options: Options, model: nn.Module | None, select: Select | None, strict: bool
) -> tuple[Any, MigrationReport]:
    from ckptcompat.live.tensors import Materializer
    from ckptcompat.live.values import check_values

    with open_source(source) as opened:
        plan = opened.plan(options, model, select, strict=strict)
        reader = Materializer()
        if model is not None and plan.fit:
            check_values(plan.fit.matched, model, reader.tensor, "")
        return reader.tree(plan.root), opened.report(plan)


def _announce(report: MigrationReport, on_report: OnReport | None) -> None:
    if on_report:
        on_report(report)
    if notable := [str(change) for change in report.changes if change.grade is not Grade.EXACT]:
        warnings.warn("\n  ".join([f"{report.source}:", *notable]), MigrationWarning, stacklevel=3)

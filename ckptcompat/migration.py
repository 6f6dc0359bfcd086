"""`migrate`: from one file to another. Without a model it never imports torch."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ckptcompat import extraction
from ckptcompat.engine import releases
from ckptcompat.engine.options import Choices, Names, Options, Renames, RuleFiles
from ckptcompat.engine.plan import Plan
from ckptcompat.engine.rule_files import builtin_rules
from ckptcompat.engine.selection import Select
from ckptcompat.errors import UsageError, VerificationError
from ckptcompat.formats.writing import Progress
from ckptcompat.output import Output
from ckptcompat.pipeline import Opened, Source, open_source
from ckptcompat.reports import Change, MigrationReport

if TYPE_CHECKING:
    import torch
    from torch import nn

    from ckptcompat.model_reports import VerificationReport


def migrate(
    source: Source,
    destination: str | os.PathLike[str] | None = None,
    *,
    to: str = "2.x",
    model: nn.Module | str | Callable[..., nn.Module] | None = None,
    model_args: Mapping[str, Any] | None = None,
    select: Select | None = None,
    overwrite: bool = False,
    in_place: bool = False,
    dry_run: bool = False,
    extract: bool = False,
    dtype: str | torch.dtype | None = None,
    max_shard_size: int | str | None = None,
    apply: Names = (),
    skip_rules: Names = (),
    rules: RuleFiles = (),
    rename: Renames = (),
    drop: Names = (),
    allow_missing: Names = (),
    form: str | None = None,
    verify: bool = False,
    inputs: Any = None,
    reference: str | os.PathLike[str] | None = None,
    batch_dim: int = 0,
    loss: str | Callable[[Any], Any] | None = None,
    timeout: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    progress: Progress | None = None,
) -> MigrationReport:
    """Write `source` as a file that default `torch.load` accepts, fit for the release `to` and for `model`.

    `old.pth` becomes `old.migrated.pth` unless `destination` is given; one that ends in `.safetensors`
    picks that format. The output appears whole or not at all. `in_place` replaces the source, and keeps it
    as `old.pth.bak`. `extract` keeps one state dict only, and `dtype` casts the weights.

    With `verify`, `model` must be a factory, and the written file has to pass
    `ckptcompat.verify` before it takes its name. `progress` gets the bytes done and in all.
    """
    choices = Choices.of(apply, skip_rules, rules, rename, drop, allow_missing)
    options = Options.parse(releases.resolve(to), choices, form)
    checks = {"inputs": inputs, "reference": reference, "loss": loss, "rtol": rtol, "atol": atol}
    _check_verify_arguments(verify, dry_run, model, checks)
    checks |= {"model_args": model_args, "batch_dim": batch_dim} | (
        {} if timeout is None else {"timeout": timeout}
    )
    if model_args and (model is None or (hasattr(model, "state_dict") and not isinstance(model, type))):
        raise UsageError("--model-arg is for a factory", "Give one with --model.")
    if in_place and (destination is not None or max_shard_size is not None):
        raise UsageError("--in-place names the output already", "Leave out -o and --max-shard-size.")
    with open_source(source, as_file=True) as opened:
        if in_place:
            output = Output.replacing(source, opened, options.to)
        else:
            output = Output.choose(source, opened, destination, options.to, max_shard_size)
        if not dry_run:
            output.check(overwrite)
        extract = extract or output.container == "safetensors"
        plan = _plan(opened, options, model, model_args, select, extract)
        root, changes = _shape(plan, extract, dtype)
        root, losses = output.adapt(root)
        report = opened.report(plan, output.new_container(root))
        report = replace(report, changes=(*report.changes, *changes, *losses))
        if dry_run or (in_place and not (report.needs_migration or verify)):
            return report

        provenance = plan.provenance.of_extracted(report.selected or "") if extract else plan.provenance
        with output.written(root, provenance.encode(), overwrite, progress) as staged:
            if verify and model is not None and plan.selected:
                from ckptcompat import verification

                skipped = [rule.id for rule in builtin_rules() if rule.id in choices.skip_rules]
                where = () if extract else plan.selected.path
                result = verification.verify(
                    model,
                    staged,
                    select=where,
                    skip_rules=skipped,
                    allow_missing=choices.allow_missing,
                    **checks,
                )
                report = replace(report, verification=_accepted(result))
        assert output.path is not None
        destination = output.path.with_name(staged.name)
        return replace(
            report, destination=str(destination), backup=str(output.backup) if output.backup else None
        )


def _plan(
    opened: Opened,
    options: Options,
    model: Any,
    arguments: Mapping[str, Any] | None,
    select: Select | None,
    weights_only: bool,
) -> Plan:
    if model is None:
        return opened.plan(options, None, select, weights_only=weights_only)
    from torch import nn

    from ckptcompat.live.factories import build
    from ckptcompat.live.tensors import Materializer
    from ckptcompat.live.values import check_values

    instance = model if isinstance(model, nn.Module) else build(model, arguments)
    plan = opened.plan(options, instance, select, weights_only=weights_only)
    assert plan.fit is not None
    check_values(plan.fit.matched, instance, lambda tensor: Materializer().tensor(tensor), "")
    return plan


def _shape(plan: Plan, extract: bool, dtype: object) -> tuple[Any, list[Change]]:
    root, within = plan.root, plan.selected.path if plan.selected else ()
    changes: list[Change] = []
    if extract and plan.selected:
        (root, changes), within = extraction.extract(root, plan.selected), ()
    if dtype is not None:
        from ckptcompat.live.casting import cast_weights, parse_dtype

        root, casts = cast_weights(root, parse_dtype(dtype), within)
        changes += casts
    return root, changes


def _accepted(result: VerificationReport) -> VerificationReport:
    result = replace(result, migration=None)  # That of the temporary file.
    if result.exit_code:
        outcome = "failed verification" if result.exit_code == 1 else "could not be verified"
        reasons = "; ".join(finding.message for finding in result.findings)
        raise VerificationError(f"it {outcome}: {reasons}", "Nothing was written.", result)
    return result


def _check_verify_arguments(verify: bool, dry_run: bool, model: Any, checks: dict[str, Any]) -> None:
    if not verify:
        if any(value is not None for value in checks.values()):
            raise UsageError(
                "--input, --reference, --loss and tolerances are only used by --verify", "Add --verify."
            )
    elif model is None:
        raise UsageError("--verify needs a model to run", "Add --model.")
    elif dry_run:
        raise UsageError("--verify checks the written file", "To write nothing, use `ckptcompat verify`.")

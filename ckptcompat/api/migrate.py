"""`migrate`: from one file to another. Without a model it never imports torch."""

from dataclasses import KW_ONLY, replace
from pathlib import Path
from typing import Any

from ckptcompat.api.signatures import public
from ckptcompat.core.dtypes import DType
from ckptcompat.core.errors import UsageError, VerificationError
from ckptcompat.core.options import spell
from ckptcompat.core.options.declaration import Options
from ckptcompat.core.options.groups import DEFAULT_TIMEOUT, CheckOptions, Destination, MigrateOptions
from ckptcompat.core.options.kinds import PathName
from ckptcompat.core.reports import Change, MigrationReport, VerificationReport
from ckptcompat.core.tree import TreePath
from ckptcompat.engine.plan import Plan
from ckptcompat.engine.rules.loading import builtin_rules
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.formats.output.write import Progress
from ckptcompat.models.sources.factory import build
from ckptcompat.pipeline.extract import extract_weights
from ckptcompat.pipeline.opening import OpenCheckpoint, Source, open_source
from ckptcompat.pipeline.output import Output
from ckptcompat.verification.call import VerifyCall
from ckptcompat.verification.runner import MODULES, run_verification
from ckptcompat.workers.launching import warm_up


class _MigrateSource(Options, kw_only=False):
    source: Source


class MigrateCall(MigrateOptions, Destination, _MigrateSource, kw_only=False):
    _: KW_ONLY
    progress: Progress | None = None


@public(MigrateCall)
def migrate(call: MigrateCall) -> MigrationReport:
    """Write `source` as a file that default `torch.load` accepts, fit for the release `to` and for `model`.

    `source` is a path, a binary file or a mapping. The output appears whole or not at all. `model` is a
    module, a function that builds one, or a SPEC; `verify` needs one of the last two. `progress` is given
    the bytes done and in all.
    """
    check_in_place(call, call.destination)
    settings = PlanSettings.parse(call.to, call, call.form)
    return migrate_one(call.source, call.destination, call, settings, call.progress)


def check_in_place(options: MigrateOptions, destination: PathName | None) -> None:
    if options.in_place and destination is not None:
        cause = f"{spell('in_place')} names the output already"
        raise UsageError(cause, f"Leave out {spell('destination')}.")


def migrate_one(
    source: Source,
    destination: PathName | None,
    options: MigrateOptions,
    settings: PlanSettings,
    progress: Progress | None = None,
) -> MigrationReport:
    """Migrate one checkpoint, with options that have been checked."""
    with open_source(source, as_file=True) as opened:
        output = Output(opened, destination, options)
        if not options.dry_run:
            output.check()
        extract = options.extract or output.is_safetensors
        plan = _plan(opened, options, settings, extract)
        root, changes = _extract_and_cast(plan, extract, options.dtype)
        root, losses = output.adapt(root)
        report = opened.report(plan, output.container_for(root))
        report = replace(report, changes=(*report.changes, *changes, *losses))
        if options.dry_run or (options.in_place and not (report.needs_migration or options.verify)):
            return report

        provenance = plan.provenance.of_extracted(report.selected or "") if extract else plan.provenance
        with output.written(root, provenance.encode(), progress) as staged:
            if options.verify and plan.selected:
                where = () if extract else plan.selected.path
                report = replace(report, verification=_verified(staged, where, options))
        assert output.path is not None
        backup = str(output.backup) if output.backup else None
        return replace(report, destination=str(output.path.with_name(staged.name)), backup=backup)


def _plan(
    opened: OpenCheckpoint, options: MigrateOptions, settings: PlanSettings, weights_only: bool
) -> Plan:
    if options.model is None:
        return opened.plan(settings, None, options.select, weights_only=weights_only)
    if options.verify:
        warm_up(*MODULES)  # So that the verifying process imports torch while this one does.
    from torch import nn

    from ckptcompat.models.describe import describe
    from ckptcompat.models.values import check_values
    from ckptcompat.tensors.bridge import Materializer

    model = (
        options.model if isinstance(options.model, nn.Module) else build(options.model, options.model_args)
    )
    plan = opened.plan(settings, describe(model), options.select, weights_only=weights_only)
    assert plan.fit is not None
    check_values(plan.fit.matched, model, lambda tensor: Materializer().tensor(tensor), "")
    return plan


def _extract_and_cast(plan: Plan, extract: bool, dtype: DType | None) -> tuple[Any, list[Change]]:
    root, within = plan.root, plan.selected.path if plan.selected else ()
    changes: list[Change] = []
    if extract and plan.selected:
        (root, changes), within = extract_weights(root, plan.selected), ()
    if dtype is not None:
        from ckptcompat.pipeline.cast import cast_weights

        root, casts = cast_weights(root, dtype, within)
        changes += casts
    return root, changes


def _verified(staged: Path, where: TreePath, options: MigrateOptions) -> VerificationReport:
    """Verify the written file, and raise unless it passes. The user's rules have done their work in it."""
    assert options.model is not None
    keywords: dict[str, Any] = options.values_of(CheckOptions) | {
        "select": where,
        "timeout": options.timeout or DEFAULT_TIMEOUT,
        "skip_rules": [rule.id for rule in builtin_rules() if rule.id in options.skip_rules],
        "allow_missing": options.allow_missing,
    }
    result = run_verification(VerifyCall(options.model, staged, **keywords))
    result = replace(result, migration=None)  # That of the temporary file.
    if result.exit_code:
        outcome = "failed verification" if result.exit_code == 1 else "could not be verified"
        reasons = "; ".join(finding.message for finding in result.findings)
        raise VerificationError(f"it {outcome}: {reasons}", "Nothing was written.", result)
    return result

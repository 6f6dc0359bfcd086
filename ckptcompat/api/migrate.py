"""`migrate`: from one file to another. Without a model it never imports torch."""

from dataclasses import KW_ONLY, replace
from typing import Any

from ckptcompat.api.signatures import public
from ckptcompat.core.dtypes import DType
from ckptcompat.core.errors import UsageError
from ckptcompat.core.options import spell
from ckptcompat.core.options.declaration import Options
from ckptcompat.core.options.groups import Destination, MigrateOptions
from ckptcompat.core.options.kinds import PathName
from ckptcompat.core.reports import Change, MigrationReport
from ckptcompat.engine.plan import Plan
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.files.inputs import errors_name_addresses, source_name
from ckptcompat.formats import file_names
from ckptcompat.formats.output.write import Progress
from ckptcompat.pipeline import placeholders
from ckptcompat.pipeline.extract import extract_weights
from ckptcompat.pipeline.opening import Given, Source, fetched, is_address, open_source
from ckptcompat.pipeline.output import output_for


class _MigrateSource(Options, kw_only=False):
    """A base of its own, so that the source comes before the destination."""

    source: Source


class MigrateCall(MigrateOptions, Destination, _MigrateSource, kw_only=False):
    """The arguments of `migrate`."""

    _: KW_ONLY
    progress: Progress | None = None


@public(MigrateCall)
def migrate(call: MigrateCall) -> MigrationReport:
    """Write `source` as a file that default `torch.load` accepts, fit for the release `to` and for `model`.

    `source` is a path, an address, a binary file or a mapping. The output appears whole or not at all.
    `model` is a module, a function that builds one, or a SPEC; `verify` needs one of the last two. `progress`
    is given the bytes done and in all, first of each download. `adapter` is merged into the weights before
    anything else is done to them.
    """
    check_destination(call, call.destination)
    settings = PlanSettings.parse(call.to, call, call.form)
    source = fetched_source(call.source, call, call.progress)
    options = replace(call, reference=fetched(call.reference, call.progress))
    return migrate_one(source, call.destination, options, settings, call.progress)


def check_destination(options: MigrateOptions, destination: PathName | None) -> None:
    file_names.check_local(destination)
    if options.in_place and destination is not None:
        cause = f"{spell('in_place')} names the output already"
        raise UsageError(cause, f"Leave out {spell('destination')}.")


def fetched_source(source: Given, options: MigrateOptions, progress: Progress | None = None) -> Given | str:
    if options.in_place and is_address(source):
        cause = f"{spell('in_place')} replaces a local file, and this is an address"
        next_step = f"Leave it out, or name an output with {spell('destination')}."
        raise UsageError(cause, next_step, file=source_name(source))
    return fetched(source, progress)


def migrate_one(
    source: Source,
    destination: PathName | None,
    options: MigrateOptions,
    settings: PlanSettings,
    progress: Progress | None = None,
) -> MigrationReport:
    """Migrate one checkpoint, with options that have been checked. It and the reference are fetched."""
    with_training = bool(options.format) and not options.extract  # That format is for resuming.
    with (
        errors_name_addresses(options.reference),
        open_source(source, options.select, as_file=True, with_training=with_training) as opened,
    ):
        output, merge = output_for(opened, destination, options), None
        if options.adapter:
            from ckptcompat.pipeline.adapter.merge import Merge

            merge = Merge(opened, options, settings, progress)  # Before the check: its files are inputs too.
        if not options.dry_run:
            output.check()
        extract = options.extract or output.is_safetensors
        if options.model is None:
            if merge:
                merge.carry_out(None)
            plan, found, built = opened.plan(settings, None, options.select, weights_only=extract), None, ""
        else:
            from ckptcompat.api import migrate_with_model

            prepare = merge.carry_out if merge else None
            plan, found, built = migrate_with_model.fitted_plan(opened, options, settings, extract, prepare)
        placeholders.refuse(plan)
        if merge:
            merge.note_in(plan)
        if options.format and not extract:
            from ckptcompat.pipeline.optimizer_names import key_by_name

            plan.changes += key_by_name(plan, settings.rules.wrappers)
        root, changes = _extract_and_cast(plan, extract, options.dtype)
        root, losses = output.adapt(root)
        report = opened.report(plan, output.container_for(root))
        report = replace(report, changes=(*report.changes, *changes, *losses), proposal=found, built=built)
        if options.dry_run or (options.in_place and not (report.needs_migration or options.verify)):
            return report

        provenance = plan.provenance.of_extracted(report.selected or "") if extract else plan.provenance
        with output.written(root, provenance.encode(), progress) as staged:
            if options.verify and plan.selected:
                where = () if extract else plan.selected.path
                saved = opened.checkpoint.recorded.get(id(plan.selected.node))
                verification = migrate_with_model.verified(opened, staged, where, options, saved)
                report = replace(report, verification=verification)
        backup = str(output.backup) if output.backup else None
        return replace(report, destination=str(output.result(staged)), backup=backup)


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

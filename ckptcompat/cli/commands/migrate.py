"""The command `migrate`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

import ckptcompat
from ckptcompat.cli.batches import names_many
from ckptcompat.cli.commands.splicing import command
from ckptcompat.cli.console import Console
from ckptcompat.cli.views import migrate_views, verify_views
from ckptcompat.core.options import spell
from ckptcompat.core.options.groups import Destination, MigrateOptions
from ckptcompat.files import atomic
from ckptcompat.formats import file_names


@command(Destination, MigrateOptions)
def migrate(
    console: Console,
    sources: Annotated[
        list[str],
        typer.Argument(metavar="SRC...", help="A checkpoint or its address, several, or a folder of them."),
    ],
    check: Annotated[
        bool, typer.Option("--check", help="Write nothing; exit 1 if it needs migrating.")
    ] = False,
    propose: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="Write a rule file that may pair left-over keys, or what --search found."
        ),
    ] = None,
    **keywords: Any,
) -> None:
    """Rewrite a checkpoint for a PyTorch release and, if given, a model."""
    keywords["dry_run"] |= check
    report: ckptcompat.BatchReport | ckptcompat.MigrationReport
    with console.working("Migrating") as progress, _offering_proposal(propose):
        if not names_many(sources, keywords["destination"], keywords["format"]):
            if propose and keywords["search"] and os.path.lexists(propose):  # A search may take minutes.
                raise ckptcompat.WriteError("it already exists", "Give --propose a new file.", file=propose)
            report = ckptcompat.migrate(sources[0], progress=progress, **keywords)
            if propose and report.proposal:
                atomic.write_text(Path(propose), report.proposal, overwrite=False)
        elif propose:
            raise ckptcompat.UsageError("--propose is for a single checkpoint", "Name one of them.")
        else:
            report = ckptcompat.migrate_all(sources, progress=progress, **keywords)
    exit_code = int(check and report.needs_migration)
    if isinstance(report, ckptcompat.BatchReport):
        console.finish(report, migrate_views.batch(report), report.exit_code or exit_code)
    checks = list(verify_views.checks(report.verification)) if report.verification else []
    console.finish(report, migrate_views.migration(report, checks), exit_code)


@contextmanager
def _offering_proposal(path: str | None) -> Iterator[None]:
    """Write the renames that a refusal proposes to `path`, or else say how to get them."""
    if path:
        file_names.check_output_file(path)
    try:
        yield
    except ckptcompat.IncompatibleError as error:
        if error.proposal and not path:
            error.next_step += " `migrate --propose FILE` writes it for you to check and give to --rules."
        elif error.proposal and path:
            try:
                atomic.check_destination(Path(path), overwrite=False)
                atomic.write_text(Path(path), error.proposal, overwrite=False)
                error.next_step += f" Wrote it to {path}. Check it, and then add {spell(rules=[path])}."
            except ckptcompat.WriteError as problem:
                error.next_step += f" Could not write it to {path}: {problem.cause}. Name a new file."
        raise

"""The commands `verify` and `record`."""

import warnings
from typing import Annotated, Any

import typer

import ckptcompat
from ckptcompat.cli.commands.splicing import command
from ckptcompat.cli.console import Console
from ckptcompat.cli.views import verify_views
from ckptcompat.core.errors import CachedCopyWarning
from ckptcompat.core.options.groups import RecordOptions, VerifyOptions

Model = Annotated[
    str,
    typer.Option(
        metavar="SPEC",
        help="The model: package.module:factory or path/to/file.py:factory. auto takes it from SRC.",
    ),
]


@command(VerifyOptions)
def verify(
    console: Console,
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="[SRC]", help="The checkpoint or its address; without it, the freshly built model."
        ),
    ] = None,
    model: Model = "auto",
    **keywords: Any,
) -> None:
    """Load a checkpoint into a model, migrating it in memory, and run it alone and on replicas."""
    with console.working("Verifying"):
        report = ckptcompat.verify(model, source, **keywords)
    console.finish(report, verify_views.verification(report), report.exit_code)


@command(RecordOptions)
def record(
    console: Console,
    destination: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE.npz", help="The reference to write.")
    ],
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="[SRC]",
            help="The original checkpoint or its address; without it, the factory loads its own.",
        ),
    ] = None,
    model: Model = "auto",
    **keywords: Any,
) -> None:
    """Run a model under its old PyTorch, and store what each layer computes, for verify --reference."""
    with console.working("Recording"):
        warnings.simplefilter("ignore", ckptcompat.MigrationWarning)  # The report says the same.
        warnings.simplefilter("default", CachedCopyWarning)
        report = ckptcompat.record(model, source, destination, **keywords)
    console.finish(report, verify_views.recording(report), 0)

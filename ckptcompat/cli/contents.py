"""The commands `inspect` and `diff`."""

from typing import Annotated

import typer

import ckptcompat
from ckptcompat.cli import content_views
from ckptcompat.cli.options import (
    All,
    Json,
)
from ckptcompat.cli.output import Output


def inspect(
    source: Annotated[str, typer.Argument(metavar="SRC", help="The checkpoint: a file or a folder.")],
    check_data: Annotated[
        bool, typer.Option("--check-data", help="Read every tensor, for CRCs and NaN.")
    ] = False,
    show_all: All = False,
    show_source: Annotated[bool, typer.Option("--source", help="Print the embedded source code.")] = False,
    as_json: Json = False,
) -> None:
    """Show what a checkpoint holds, what code it names, and what migrate would do."""
    output = Output("inspect", as_json)
    with output.working("Reading") as progress:
        report = ckptcompat.inspect(source, check_data=check_data, progress=progress)
    output.finish(report, content_views.inspection(report, show_all, show_source), report.exit_code)


def diff(
    first: Annotated[str, typer.Argument(metavar="A", help="A checkpoint.")],
    second: Annotated[str, typer.Argument(metavar="B", help="Another, in any format.")],
    select: Annotated[str | None, typer.Option(metavar="KEY", help="Compare only this state dict.")] = None,
    show_all: All = False,
    as_json: Json = False,
) -> None:
    """Compare two checkpoints key by key. Exits with 1 if they differ."""
    output = Output("diff", as_json)
    with output.working("Comparing") as progress:
        report = ckptcompat.diff(first, second, select=select, progress=progress)
    output.finish(report, content_views.difference(report, show_all), int(not report.is_same))

"""The commands `inspect` and `diff`."""

from typing import Annotated, Any

import typer

import ckptcompat
from ckptcompat.cli.commands.splicing import command
from ckptcompat.cli.console import Console
from ckptcompat.cli.views import content_views
from ckptcompat.core.options.groups import InspectOptions, SelectOptions

All = Annotated[bool, typer.Option("--all", help="List every entry, without grouping.")]


@command(InspectOptions)
def inspect(
    console: Console,
    source: Annotated[
        str, typer.Argument(metavar="SRC", help="The checkpoint: a file, a folder or an address.")
    ],
    show_all: All = False,
    show_source: Annotated[bool, typer.Option("--source", help="Print the embedded source code.")] = False,
    **keywords: Any,
) -> None:
    """Show what a checkpoint holds, what code it names, and what migrate would do."""
    with console.working("Reading") as progress:
        report = ckptcompat.inspect(source, progress=progress, **keywords)
    console.finish(report, content_views.inspection(report, show_all, show_source), report.exit_code)


@command(SelectOptions)
def diff(
    console: Console,
    first: Annotated[str, typer.Argument(metavar="A", help="A checkpoint, or its address.")],
    second: Annotated[str, typer.Argument(metavar="B", help="Another, in any format.")],
    show_all: All = False,
    **keywords: Any,
) -> None:
    """Compare two checkpoints key by key. Exits with 1 if they differ."""
    with console.working("Comparing") as progress:
        report = ckptcompat.diff(first, second, progress=progress, **keywords)
    console.finish(report, content_views.difference(report, show_all), int(not report.is_same))

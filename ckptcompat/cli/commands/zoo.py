"""The command `zoo`."""

from typing import Annotated, Any

import typer

import ckptcompat
from ckptcompat.cli.commands.splicing import command
from ckptcompat.cli.console import Console
from ckptcompat.cli.lines import Line
from ckptcompat.cli.termination import sigterm_as_ctrl_c
from ckptcompat.cli.views import zoo_views
from ckptcompat.core.errors import UsageError
from ckptcompat.core.text import count
from ckptcompat.zoo.options import WHICH, WRITES, ModelChoice, Reports, ZooOptions


@command(ZooOptions)
def zoo(
    console: Console,
    source: Annotated[
        str, typer.Argument(metavar="MANIFEST", help="A manifest, or a folder of checkpoints.")
    ],
    names_only: Annotated[
        bool, typer.Option("--list", help="Print their names, and check nothing.", rich_help_panel=WHICH)
    ] = False,
    init: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="A starting manifest for a folder; checks nothing.", rich_help_panel=WRITES
        ),
    ] = None,
    **keywords: Any,
) -> None:
    """Check every model of a zoo, each in a process of its own."""
    choice = {name: keywords[name] for name in ModelChoice.declared()}
    writes = any(keywords[name] for name in (*Reports.declared(), "output", "record"))
    if init is not None:
        with console.working("Searching"):
            if writes or names_only or any(choice.values()):
                raise _misused("--init")
            names = ckptcompat.init_zoo(source, init, overwrite=keywords["overwrite"])
        wrote = Line(f"Wrote {init}, which lists {count(len(names), 'checkpoint')}.", "bold green")
        console.finish({"names": names}, [wrote], 0)
    if names_only:
        with console.working("Searching"):
            if writes:
                raise _misused("--list")
            names = ckptcompat.list_zoo(source, **choice)
        console.finish({"names": names}, map(Line, names), 0)

    try:
        with console.working(None), sigterm_as_ctrl_c(), zoo_views.live() as on_result:
            report = ckptcompat.check_zoo(source, on_result=on_result, **keywords)
    except ckptcompat.ZooInterrupted as interruption:
        report = interruption.report
    console.finish(report, zoo_views.zoo(report), report.exit_code)


def _misused(flag: str) -> UsageError:
    return UsageError(f"{flag} checks nothing, so it does not go with these options", "Run it by itself.")

"""The command `run`."""

import os
import subprocess
import sys
from typing import Annotated, Any

import typer

from ckptcompat.cli.commands.splicing import command
from ckptcompat.cli.console import Console
from ckptcompat.core.options.groups import RunOptions


@command(RunOptions, has_report=False)
def run(
    console: Console,
    program: Annotated[str, typer.Argument(metavar="SCRIPT", help="The program, or with -m its module.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGS]...", help="All that follows is the program's.")
    ] = None,
    **keywords: Any,
) -> None:
    """Run a Python program with torch.load and load_state_dict made to take old checkpoints."""
    from ckptcompat.api.run import RunCall, launch_of

    with console.working(None):
        words, environment = launch_of(RunCall(program, arguments or (), **keywords))
    if os.name != "posix":
        sys.exit(subprocess.call(words, env=environment))
    os.execve(words[0], words, environment)  # The program takes this process, with its streams and signals.

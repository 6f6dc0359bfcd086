"""The command line: arguments in, reports out. The work is all in the library."""

import gc
import sys

from ckptcompat.cli.termination import exiting_on_ctrl_c, unwinding_on_sigterm


def main() -> None:
    if sys.argv[1:2] in (["migrate"], ["inspect"], ["diff"]):
        # These build one large tree and end, so collecting often would only cost a third of their time.
        gc.set_threshold(1_000_000)

    with exiting_on_ctrl_c(), unwinding_on_sigterm():
        from ckptcompat.cli import console, shortcut  # Only now: collecting would slow their imports too.

        with console.checking_stdout():
            shortcut.try_migrate(sys.argv[1:])

            from ckptcompat.cli.app import app  # It imports typer.

            app(prog_name="ckptcompat")

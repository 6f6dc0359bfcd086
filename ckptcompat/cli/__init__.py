"""The command line: arguments in, reports out. The work is all in the library."""

import gc
import signal
import sys


def main() -> None:
    if sys.argv[1:2] in (["migrate"], ["inspect"], ["diff"]):
        # These build one large tree and end, so collecting often would only cost a third of their time.
        gc.set_threshold(1_000_000)
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that `finally` runs.

    from ckptcompat.cli import shortcut

    shortcut.try_migrate(sys.argv[1:])

    from ckptcompat.cli.commands import app

    app(prog_name="ckptcompat")

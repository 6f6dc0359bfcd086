"""The command line: arguments in, reports out. The work is all in the library."""

from ckptcompat.cli.commands import app


def main() -> None:
    app(prog_name="ckptcompat")

"""The typer application, with all the commands."""

from typing import Annotated

import typer

import ckptcompat
from ckptcompat.cli.commands import contents, migrate, rules, run, verify, zoo

app = typer.Typer(
    help="Open old PyTorch checkpoints without running their code, migrate them, and verify the result.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for command in (
    migrate.migrate,
    verify.verify,
    verify.record,
    contents.inspect,
    contents.diff,
    zoo.zoo,
    rules.rules,
):
    app.command()(command)
# Whatever follows the script is the script's own.
app.command(context_settings={"allow_interspersed_args": False})(run.run)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"ckptcompat {ckptcompat.__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass

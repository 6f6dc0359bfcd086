import sys
from typing import Annotated, Any

import typer

import ckptcompat
from ckptcompat.cli import contents, migrate, record, rules, verify, zoo


class _App(typer.Typer):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # typer builds the options of every command at each start, so leave it only the one that is named.
        commands = self.registered_commands
        named = [
            command for command in commands if [getattr(command.callback, "__name__", "")] == sys.argv[1:2]
        ]
        self.registered_commands = named or commands
        return super().__call__(*args, **kwargs)


app = _App(
    help="Open old PyTorch checkpoints without running their code, migrate them, and verify the result.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for command in (
    migrate.migrate,
    verify.verify,
    record.record,
    contents.inspect,
    contents.diff,
    zoo.zoo,
    rules.rules,
):
    app.command()(command)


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

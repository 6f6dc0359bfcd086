"""Gives a command the options that the library declares."""

import inspect
from collections.abc import Callable
from dataclasses import MISSING
from functools import wraps
from typing import Annotated, Any

import typer

from ckptcompat.cli.console import Console
from ckptcompat.core.options.declaration import Option, Options, spelled_by
from ckptcompat.core.options.flags import as_flags

Command = Callable[..., None]

_JSON = Annotated[bool, typer.Option("--json", help="Print one JSON document instead of text.")]


def command(*groups: type[Options], has_report: bool = True) -> Callable[[Command], Command]:
    """Make a command of `function(console, <its own typer parameters>, **keywords)`.

    It gains the options of the groups, which arrive in `keywords` as the library takes them, and `--json`
    for its report.
    """
    declared = {name: option for group in groups for name, option in group.declared().items()}

    def decorate(function: Command) -> Command:
        @wraps(function)
        def run(as_json: bool = False, **values: Any) -> None:
            values |= {name: option.from_command_line(values[name]) for name, option in declared.items()}
            with spelled_by(as_flags):
                function(Console(function.__name__, as_json), **values)

        _console, *own = inspect.signature(function).parameters.values()
        parameters = [
            *(parameter for parameter in own if parameter.kind is not parameter.VAR_KEYWORD),
            *map(_parameter, declared.values()),
        ]
        if has_report:
            parameters.append(
                inspect.Parameter("as_json", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=_JSON)
            )
        vars(run)["__signature__"] = inspect.Signature(parameters)
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _parameter(option: Option[Any, Any]) -> inspect.Parameter:
    default = None if option.default in (MISSING, ()) else option.default
    # This is how typer spells a flag that turns something off.
    flags = [f" /{flag}" for flag in option.flags] if default is True else option.flags
    shown = default not in (None, 0, True)
    info = typer.Option(
        *flags, help=option.help, metavar=option.metavar, rich_help_panel=option.heading, show_default=shown
    )
    annotation = Annotated[option.typed, info]  # type: ignore[name-defined]
    return inspect.Parameter(
        option.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )

"""The plainest `migrate` of one file, without typer, whose import takes as long as all the rest of that job.

Anything else, and any mistake in the arguments, is left to typer.
"""

import atexit
import gc
import sys
from pathlib import Path
from typing import Any

import ckptcompat
from ckptcompat.cli import views
from ckptcompat.cli.output import Output

_VALUES = {"--to": "to", "-o": "destination", "--output": "destination"}


def try_migrate(arguments: list[str]) -> None:
    """Exits if the arguments are of that plain kind."""
    if (options := _parse(arguments)) is None:
        return
    # Skips Python's last collection. Only here, where no model's code can have left a file to flush.
    atexit.register(gc.freeze)
    output = Output("migrate", options.pop("as_json"))
    try:
        with output.working("Migrating") as progress:
            report = ckptcompat.migrate(**options, progress=progress)
        output.finish(report, views.migration(report, ()), 0)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        sys.exit(1)


def _parse(arguments: list[str]) -> dict[str, Any] | None:
    if arguments[:1] != ["migrate"]:
        return None
    options: dict[str, Any] = {"overwrite": "--force" in arguments, "as_json": "--json" in arguments}
    words = iter(arguments[1:])
    for word in words:
        if word not in ("--force", "--json"):
            name, value = (_VALUES[word], next(words, "-")) if word in _VALUES else ("source", word)
            if name in options or value.startswith("-"):
                return None
            options[name] = value
    try:
        return options if Path(options["source"]).is_file() else None
    except (KeyError, OSError):
        return None

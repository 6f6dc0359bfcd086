"""A plain `migrate` of one file, without typer, whose import takes as long as all the rest of that job.

Anything else, and any mistake in the arguments, is left to typer.
"""

import atexit
import gc
import os
import sys
from typing import Any

import ckptcompat
from ckptcompat.cli.console import Console
from ckptcompat.cli.views import migrate_views
from ckptcompat.core.options.declaration import spelled_by
from ckptcompat.core.options.flags import as_flags
from ckptcompat.core.options.groups import Destination, MigrateOptions

# Those that take one word or none.
_BY_FLAG = {
    flag: option
    for option in (Destination.declared() | MigrateOptions.declared()).values()
    for flag in option.flags
    if option.typed in (str, bool)
}


def try_migrate(arguments: list[str]) -> None:
    """Migrate and exit, if the arguments are of that plain kind."""
    keywords = _parse(arguments)
    if keywords is None or "model" in keywords:
        return
    # Skips Python's last collection. Only here, where no model's code can have left a file to flush.
    atexit.register(gc.freeze)
    console = Console("migrate", keywords.pop("as_json", False))
    try:
        with spelled_by(as_flags), console.working("Migrating") as progress:
            report = ckptcompat.migrate(**keywords, progress=progress)
        console.finish(report, migrate_views.migration(report, ()), 0)
    except BrokenPipeError:
        sys.exit(1)


def _parse(arguments: list[str]) -> dict[str, Any] | None:
    if arguments[:1] != ["migrate"]:
        return None
    keywords: dict[str, Any] = {}
    words = iter(arguments[1:])
    for word in words:
        option = _BY_FLAG.get(word)
        if word == "--json" or (option and option.typed is bool):
            keywords[option.name if option else "as_json"] = True
            continue
        name, value = (option.name, next(words, "-")) if option else ("source", word)
        if name in keywords or value.startswith("-"):
            return None
        keywords[name] = option.from_command_line(value) if option else value
    return keywords if os.path.isfile(keywords.get("source", "")) else None  # noqa: PTH113 - it never raises.

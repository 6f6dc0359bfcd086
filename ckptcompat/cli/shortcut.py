"""A plain `migrate` of one checkpoint, without typer, whose import takes as long as all the rest of that job.

Anything else, and any mistake in the arguments, is left to typer.
"""

import atexit
import gc
import os
import sys
from contextlib import suppress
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
    if keywords is None or "model" in keywords or not _names_one(keywords):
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
    return keywords if "source" in keywords else None


def _names_one(keywords: dict[str, Any]) -> bool:
    source = keywords["source"]
    if not os.path.isdir(source):  # noqa: PTH112 - it never raises.
        return os.path.isfile(source)  # noqa: PTH113
    from ckptcompat.cli.batches import names_many

    with suppress(ckptcompat.CheckpointError):
        return not names_many([source], keywords.get("destination"), keywords.get("format"))
    return False

"""The command and the environment that start a program under the patch."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from ckptcompat.core.environment import RUN_VARIABLE
from ckptcompat.core.errors import UsageError
from ckptcompat.core.options import spell
from ckptcompat.core.options.groups import RunOptions
from ckptcompat.models.sources.factory import checked_spec

_STARTUP = Path(__file__).resolve().with_name("startup")


class Launch(NamedTuple):
    command: list[str]
    environment: dict[str, str]


def prepare(program: str, arguments: list[str], options: RunOptions) -> Launch:
    if not (options.module or os.path.exists(program)):  # noqa: PTH110 - it never raises.
        next_step = f"Name a Python file, or a module after {spell(module=True)}."
        raise UsageError(f"there is no script {program}", next_step)
    if sys.flags.ignore_environment or sys.flags.no_site:
        cause = "Python was started with -E, -I or -S, with which the program would run unpatched"
        raise UsageError(cause, "Start it as `python -m ckptcompat run`.")
    settings = {
        "prefix": sys.prefix,
        "folder": str(Path.cwd()),
        "classes": [*map(_from_anywhere, options.classes)],
        "allow_empty_load": options.allow_empty_load,
    }
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path != str(_STARTUP)]
    variables = {
        RUN_VARIABLE: json.dumps(settings),
        "PYTHONPATH": os.pathsep.join([str(_STARTUP), *(paths if paths != [""] else ())]),
    }
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    if getattr(sys.__stdout__, "write_through", False):  # As torchrun starts its workers.
        flags.append("-u")
    target = ["-m", program] if options.module else ["--", program] if program[:1] == "-" else [program]
    return Launch([sys.executable, *flags, *target, *arguments], os.environ | variables)


def _from_anywhere(text: str) -> str:
    """The program may change its working folder before it loads."""
    spec = checked_spec(text, "class")
    return f"{Path(spec.module).resolve()}:{spec.attribute}" if spec.is_file else text

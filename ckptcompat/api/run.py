"""`run`, which runs a program under `patch_torch`."""

import os
import subprocess
from collections.abc import Sequence

from ckptcompat.api.signatures import public
from ckptcompat.core.errors import UsageError
from ckptcompat.core.options.groups import RunOptions
from ckptcompat.models.programs.launch import Launch, prepare


class RunCall(RunOptions, kw_only=False):
    program: str | os.PathLike[str]
    arguments: Sequence[str | os.PathLike[str]] = ()


@public(RunCall)
def run(call: RunCall) -> int:
    """Run a script in a new interpreter, under `patch_torch`, and return its exit code as `subprocess` does.

    The `nn.Module` classes that it has imported are trusted, and so are the classes that source files under
    its folder define. Changes go to stderr.
    """
    command, environment = launch_of(call)
    return subprocess.call(command, env=environment)


def launch_of(call: RunCall) -> Launch:
    if isinstance(call.arguments, str):
        raise UsageError("the arguments are one string", "Give a list, as shlex.split does.")
    return prepare(os.fspath(call.program), [*map(str, call.arguments)], call)

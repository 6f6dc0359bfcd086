"""`record`: runs a model under an old interpreter, and stores what it computes."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from ckptcompat.engine.selection import Select
from ckptcompat.errors import IncompatibleError, RecordingError, UsageError
from ckptcompat.formats import atomic
from ckptcompat.model_reports import RecordingReport
from ckptcompat.pipeline import Source, open_source
from ckptcompat.verification.processes.jobs import describe_status
from ckptcompat.verification.processes.launching import end
from ckptcompat.verification.request import DEFAULT_TIMEOUT, check_factory, check_timeout

_PACKAGE = "_ckptcompat_recorder"
_SCRIPT = f"""
import os, sys
sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))
from {_PACKAGE}.main import main
main(sys.path[0])
"""
_ERRORS = {"usage": UsageError, "incompatible": IncompatibleError, "run": RecordingError}


def record(
    factory: str,
    source: Source,
    destination: str | os.PathLike[str],
    *,
    inputs: Any,
    python: str | os.PathLike[str] | Sequence[str] | None = None,
    select: Select | None = None,
    model_args: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    timeout: float | None = DEFAULT_TIMEOUT,
) -> RecordingReport:
    """Write a reference for `verify`: what the model and each of its layers compute under `python`.

    `python` is an interpreter that has the old torch, or a command that starts one; by default this one.
    `factory` is `package.module:factory` or `file.py:factory`, and is imported there. The checkpoint is read
    here and handed over as arrays, so its code runs nowhere. `inputs` are as for `verify`.
    """
    if not isinstance(factory, str):
        raise UsageError("another interpreter cannot be given a function", "Name it as file.py:factory.")
    if not (isinstance(destination, str | os.PathLike) and os.fspath(destination).endswith(".npz")):
        raise UsageError(f"the output {destination!r} is no .npz file", "Name one, such as recorded.npz.")
    if inputs is None:
        raise UsageError("there is no input to run the model on", "Give one, such as --input 5x3x8x8.")
    check_factory(factory, model_args)
    check_timeout(timeout)
    command, path = _command(python), Path(destination)

    from ckptcompat.recording.job import Job

    job = Job(factory, model_args or {}, inputs)
    with open_source(source, as_file=True) as opened:
        if opened.files.includes(path):
            raise UsageError("the output would replace the input", "Name another output with -o.")
        atomic.check_destination(path, overwrite)
        job.add_weights(opened.checkpoint.root, select)
    with atomic.staging(path) as staging, tempfile.TemporaryDirectory(prefix="ckptcompat-") as name:
        folder = Path(name).resolve()
        job.write(folder)
        result = _run(command, folder, timeout)
        if "refusal" in result:
            kind, cause, next_step = result["refusal"]
            error = _ERRORS[kind](cause, next_step)
            error.file = opened.name if kind == "incompatible" else None
            raise error
        staged = Path(shutil.move(folder / "reference.npz", staging / path.name))
        with staged.open("r+b") as file:
            os.fsync(file.fileno())
        atomic.publish([staged], path.parent, overwrite, [])
    result["arrays"] = tuple(result["arrays"])
    return RecordingReport(opened.name, factory, os.fspath(path), **result)


def _command(python: Any) -> list[str]:
    if python is None:
        return [sys.executable]
    next_step = (
        "Give the path of the old environment's python, or a command such as 'conda run -n old python'."
    )
    try:
        if isinstance(python, str | os.PathLike):
            text = os.fspath(python)
            words = [text] if Path(text).exists() else shlex.split(text, posix=os.name != "nt")
        else:
            words = list(map(os.fspath, python))
    except (OSError, TypeError, ValueError):
        words = []
    if not (words and shutil.which(words[0])):
        raise UsageError(f"--python {python!r} is not a program", next_step)
    return words


def _run(command: list[str], folder: Path, timeout: float | None) -> dict[str, Any]:
    (folder / _PACKAGE).mkdir()
    for file in resources.files(f"{__name__}.portable").iterdir():
        if file.name.endswith(".py"):
            (folder / _PACKAGE / file.name).write_bytes(file.read_bytes())
    (folder / "record.py").write_text(_SCRIPT)
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONDONTWRITEBYTECODE": "1"}
    try:
        process = subprocess.Popen(
            [*command, folder / "record.py"],
            stdin=subprocess.DEVNULL,
            stdout=2,
            env=environment,
            start_new_session=True,
        )
    except OSError as error:
        raise UsageError(
            f"--python {command[0]} cannot be started: {error.strerror}", "Check the path."
        ) from error
    try:
        status = process.wait(timeout)
    except subprocess.TimeoutExpired:
        cause = f"the old interpreter did not finish in {timeout:g} seconds"
        raise RecordingError(cause, "If it is only slow, raise --timeout.") from None
    finally:
        end(process)
    if not (folder / "result.json").exists():
        cause = f"the old interpreter {describe_status(status)} without a result"
        raise RecordingError(cause, "Check that --python is a Python in which the model runs.")
    return dict(json.loads((folder / "result.json").read_text()))

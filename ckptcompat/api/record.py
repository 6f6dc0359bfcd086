"""`record`: runs a model under an old interpreter, and stores what it computes."""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from ckptcompat.api.signatures import public
from ckptcompat.core.errors import IncompatibleError, RecordingError, UsageError
from ckptcompat.core.options import spell
from ckptcompat.core.options.groups import RecordOptions
from ckptcompat.core.options.kinds import PathName
from ckptcompat.core.reports import RecordingReport
from ckptcompat.files import atomic
from ckptcompat.pipeline.opening import Source, open_source
from ckptcompat.workers.jobs import describe_status
from ckptcompat.workers.launching import end

_PACKAGE = "_ckptcompat_recorder"
_SCRIPT = f"""
import os, sys
sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))
from {_PACKAGE}.main import main
main(sys.path[0])
"""
_ERRORS = {"usage": UsageError, "incompatible": IncompatibleError, "run": RecordingError}


class RecordCall(RecordOptions, kw_only=False):
    factory: str
    source: Source
    destination: PathName


@public(RecordCall)
def record(call: RecordCall) -> RecordingReport:
    """Write a reference for `verify`: what the model and each of its layers compute under `python`.

    `factory` is `package.module:factory` or `file.py:factory`, and is imported there. The checkpoint is read
    here and handed over as arrays, so its code runs nowhere. `inputs` are as for `verify`.
    """
    factory, source, destination = call.factory, call.source, call.destination
    if not isinstance(factory, str):
        raise UsageError("another interpreter cannot be given a function", "Name it as file.py:factory.")
    if not (isinstance(destination, str | os.PathLike) and os.fspath(destination).endswith(".npz")):
        raise UsageError(f"the output {destination!r} is no .npz file", "Name one, such as recorded.npz.")
    path = Path(destination)

    from ckptcompat.verification.reference.record_job import RecordJob

    job = RecordJob(factory, call.model_args, call.inputs)
    with open_source(source, as_file=True) as opened:
        if opened.files.includes(path):
            raise UsageError("the output would replace the input", "Name another output.")
        atomic.check_destination(path, call.overwrite)
        job.add_weights(opened.checkpoint.root, call.select)
    with atomic.staging(path) as staging, tempfile.TemporaryDirectory(prefix="ckptcompat-") as name:
        folder = Path(name).resolve()
        job.write(folder)
        result = _run(call.python, folder, call.timeout)
        if "refusal" in result:
            kind, cause, next_step = result["refusal"]
            error = _ERRORS[kind](cause, next_step)
            error.file = opened.name if kind == "incompatible" else None
            raise error
        staged = Path(shutil.move(folder / "reference.npz", staging / path.name))
        with staged.open("r+b") as file:
            os.fsync(file.fileno())
        atomic.publish([staged], path.parent, call.overwrite, [])
    result["arrays"] = tuple(result["arrays"])
    return RecordingReport(opened.name, factory, os.fspath(path), **result)


def _run(command: Sequence[str], folder: Path, timeout: float | None) -> dict[str, Any]:
    (folder / _PACKAGE).mkdir()
    for file in resources.files("ckptcompat.verification.reference.portable").iterdir():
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
            f"{spell(python=command[0])} cannot be started: {error.strerror}", "Check the path."
        ) from error
    try:
        status = process.wait(timeout)
    except subprocess.TimeoutExpired:
        cause = f"the old interpreter did not finish in {timeout:g} seconds"
        raise RecordingError(cause, f"If it is only slow, raise {spell('timeout')}.") from None
    finally:
        end(process)
    if not (folder / "result.json").exists():
        cause = f"the old interpreter {describe_status(status)} without a result"
        raise RecordingError(cause, f"Check that {spell('python')} is a Python in which the model runs.")
    return dict(json.loads((folder / "result.json").read_text()))

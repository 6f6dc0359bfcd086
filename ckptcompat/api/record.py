"""`record`: runs a model under an old interpreter, and stores what it computes."""

import os
import warnings
from pathlib import Path

from ckptcompat.api.signatures import public
from ckptcompat.core.errors import MigrationWarning, UsageError
from ckptcompat.core.options.groups import RecordOptions
from ckptcompat.core.options.kinds import PathName
from ckptcompat.core.reports import RecordingReport
from ckptcompat.core.text import summarize_keys
from ckptcompat.files import atomic
from ckptcompat.pipeline.opening import Source, open_source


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

    from ckptcompat.verification.reference.record_job import RecordJob  # It imports torch.

    job = RecordJob(factory, call.model_args, call.inputs)
    with open_source(source, call.select, as_file=True) as opened, opened.selecting(call.select) as select:
        if opened.files.includes(Path(os.path.realpath(path))):  # It may lead through a missing folder.
            raise UsageError("the output would replace the input", "Name another output.")
        atomic.check_destination(path, call.overwrite)
        job.add_weights(opened.checkpoint, select)
    summary = job.record(path, call, opened.name)
    if lost := summary["lost_attributes"]:
        message = (
            f"recorded without the pickled model's {summarize_keys(lost)}, which the model has no place for"
        )
        warnings.warn(f"{opened.name}: {message}", MigrationWarning, stacklevel=3)
    return RecordingReport(opened.name, factory, os.fspath(path), **summary)

"""`record`: runs a model under an old interpreter, and stores what it computes."""

import os
import warnings
from dataclasses import KW_ONLY
from pathlib import Path

from ckptcompat.api.signatures import public
from ckptcompat.core.errors import MigrationWarning, UsageError
from ckptcompat.core.options.groups import RecordOptions
from ckptcompat.core.options.kinds import PathName
from ckptcompat.core.reports import RecordingReport
from ckptcompat.core.text import summarize_keys
from ckptcompat.files.inputs import LocalCopy, errors_name_addresses
from ckptcompat.formats import file_names
from ckptcompat.formats.output.write import Progress
from ckptcompat.models.sources.factory import Factory
from ckptcompat.pipeline.opening import Source, fetched


class RecordCall(RecordOptions, kw_only=False):
    factory: Factory
    source: Source | None
    destination: PathName
    _: KW_ONLY
    progress: Progress | None = None


@public(RecordCall)
def record(call: RecordCall) -> RecordingReport:
    """Write a reference for `verify`: what the model and each of its layers compute under `python`.

    `factory`, `inputs`, `progress` and the options that steer the rules are as for `verify`. Another
    interpreter imports the factory, so it must then be named by a string. The checkpoint is read here and
    handed over as arrays, so its code runs nowhere. It is migrated only if the model cannot load it as it is,
    and the report and the reference then say so. If `source` is None, the factory loads the weights itself.
    """
    file_names.check_local(destination := call.destination)
    if not (isinstance(destination, str | os.PathLike) and os.fspath(destination).endswith(".npz")):
        raise UsageError(f"the output {destination!r} is no .npz file", "Name one, such as recorded.npz.")
    if isinstance(source := fetched(call.source, call.progress), LocalCopy):
        from ckptcompat.pipeline.downloads.cache import spare_cache

        spare_cache(Path(destination))

    from ckptcompat.verification.reference.record_job import RecordJob  # It imports torch.

    with errors_name_addresses(source):
        report = RecordJob(call.factory, source, call).record(Path(destination))
    messages = list(report.doubts)
    if lost := summarize_keys(report.lost_attributes):
        messages.append(f"recorded without the pickled model's {lost}, which the model has no place for")
    if rules := ", ".join(report.migrated):
        messages.append(f"recorded after {rules}, so the reference cannot show those changes to be right")
    for message in messages:
        warnings.warn(f"{report.source}: {message}", MigrationWarning, stacklevel=3)
    return report

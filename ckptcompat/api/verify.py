"""`verify`: loads a checkpoint into a freshly built model, and runs it."""

from dataclasses import replace
from typing import Any

from ckptcompat.api.signatures import public
from ckptcompat.core.options.groups import VerifyOptions
from ckptcompat.core.reports import Finding, Verdict, VerificationReport
from ckptcompat.files.inputs import LocalCopy, errors_name_addresses
from ckptcompat.formats.output.write import Progress
from ckptcompat.pipeline.opening import fetched
from ckptcompat.verification.call import VerifyCall
from ckptcompat.verification.runner import run_verification


class WatchedVerifyCall(VerifyCall):
    """With what stays in the caller's process."""

    progress: Progress | None = None


@public(WatchedVerifyCall)
def verify(call: WatchedVerifyCall) -> VerificationReport:
    """Build a model, load `source` into it after migrating in memory, and run it alone and on replicas.

    `factory` is `package.module:factory`, `file.py:factory` or a callable that returns a new model; it is
    given `model_args`. `inputs` is a list of positional arguments or a mapping of keyword arguments, each
    a value or a shape such as `"5x3x8x8:float32"`; or a file or function that gives them. `reference` is
    an `.npz` with an input and what the original computed from it. `loss` turns the output into a number.
    `source` and `reference` may be addresses, and `progress` is given a download's bytes, done and in all.

    A model that does not fit, does not match, hangs or crashes is a verdict, not an exception. Exceptions
    are for wrong arguments and unreadable files. The model runs in other processes, so the caller's
    objects, random state and torch stay as they were.
    """
    # Once for all stages, and outside the model's time limit.
    source = fetched(call.source, call.progress, warns=False)
    reference = fetched(call.reference, call.progress, warns=False)
    options: dict[str, Any] = call.values_of(VerifyOptions) | {"reference": reference}
    with errors_name_addresses(source, reference):
        report = run_verification(VerifyCall(call.factory, source, **options))
    doubts = [copy.doubt for copy in (source, reference) if isinstance(copy, LocalCopy) and copy.doubt]
    findings = (Finding("cached-download", (), doubt, Verdict.WARN) for doubt in doubts)
    return replace(report, findings=(*report.findings, *findings))

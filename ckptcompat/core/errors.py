"""Every failure, with the exit code that the command line gives it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ckptcompat.core.reports import Finding, Layout, VerificationReport
from ckptcompat.core.text import printable


class CheckpointError(Exception):
    """Base of all failures. Its text names the file, the cause and the next step."""

    exit_code = 1

    def __init__(self, cause: str, next_step: str = "", *, file: str | None = None) -> None:
        super().__init__(cause)
        self.cause = cause
        self.next_step = next_step
        self.file = file

    def __str__(self) -> str:
        headline = f"{self.file}: {self.cause}" if self.file else self.cause
        return printable(f"{headline}\n{self.next_step}".rstrip(), keep="\n")


class UsageError(CheckpointError, ValueError):
    """An argument or a rule file is wrong."""

    exit_code = 2

    def __init__(
        self, cause: str, next_step: str = "", *, file: str | None = None, option: str | None = None
    ) -> None:
        super().__init__(cause, next_step, file=file)
        # The name of the option at fault, by which a manifest finds the line.
        self.option = option


class UnreadableError(CheckpointError):
    """The input is missing, damaged or not a checkpoint."""

    exit_code = 3


class JoinError(UnreadableError):
    """The files of the ranks do not make a whole. `inspect` still shows what they are."""

    def __init__(self, cause: str, next_step: str = "", layout: Layout | None = None) -> None:
        super().__init__(cause, next_step)
        self.layout = layout


class WriteError(CheckpointError):
    """The output could not be written."""

    exit_code = 3


class IncompatibleError(CheckpointError, RuntimeError):
    """The checkpoint does not fit the model, or migrating it would overwrite a key.

    Also a RuntimeError, which is what code written around torch's `load_state_dict` catches.
    """

    def __init__(
        self, cause: str, next_step: str = "", findings: Sequence[Finding] = (), proposal: str | None = None
    ) -> None:
        super().__init__(cause, next_step)
        self.findings = tuple(findings)
        # The text of a rule file that would pair up the keys left over.
        self.proposal = proposal

    def __str__(self) -> str:
        pointer = "\nThe error's `proposal` is that guess. Check it, and save it as a file for `rules=`."
        return super().__str__() + (pointer if self.proposal else "")


class PartialLoadError(CheckpointError, RuntimeError):
    """Loading failed after it began, so the model may hold a mix of old and new weights."""


class VerificationError(CheckpointError):
    """`migrate(verify=True)` did not pass, so nothing was written."""

    def __init__(self, cause: str, next_step: str = "", report: VerificationReport | None = None) -> None:
        super().__init__(cause, next_step)
        self.report = report
        if report:
            self.exit_code = report.exit_code


class RecordingError(CheckpointError):
    """The model raised, hung or crashed under the old interpreter, or gave nothing worth recording."""

    exit_code = 4


class MigrationWarning(UserWarning):
    """A change was assumed, lost something, or was left undecided."""


class CachedCopyWarning(MigrationWarning):
    """The server of an address was out of reach, so an earlier download was used."""


def damaged(detail: str) -> UnreadableError:
    return UnreadableError(
        f"the file is corrupt: {detail}", "Restore it from a backup, or copy or download it again."
    )


def truncated(detail: str) -> UnreadableError:
    return UnreadableError(
        f"the file is truncated: {detail}",
        "Copy or download it again. If saving was interrupted, use an earlier checkpoint.",
    )


@contextmanager
def errors_name_file(file: str) -> Iterator[None]:
    """Name `file` in the errors raised by code that does not know which file it works on."""
    try:
        yield
    except CheckpointError as error:
        error.file = error.file or file
        raise

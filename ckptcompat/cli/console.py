"""Where things go: the report to stdout; errors, progress and whatever a model prints to stderr."""

import io
import json
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from typing import Any, NoReturn

from ckptcompat.cli.lines import Line, show
from ckptcompat.core.errors import (
    CachedCopyWarning,
    CheckpointError,
    IncompatibleError,
    VerificationError,
    WriteError,
)
from ckptcompat.core.reports import Record
from ckptcompat.core.text import printable
from ckptcompat.formats.output.write import Progress

JSON_FORMAT = 1


class Console:
    """Runs one command's work, and ends the process with its report or its error."""

    def __init__(self, command: str, as_json: bool) -> None:
        self.command, self.as_json = command, as_json

    @contextmanager
    def working(self, activity: str | None) -> Iterator[Progress | None]:
        """Report any error of the work inside. A terminal shows a progress bar for the `activity`."""
        bar = _progress_bar(activity) if activity and sys.stderr.isatty() else nullcontext()
        try:
            with bar as progress, _stdout_to_stderr(), warnings.catch_warnings():
                # Old models use deprecated APIs as a matter of course.
                warnings.simplefilter("ignore", FutureWarning)
                warnings.filterwarnings("ignore", ".*weight_norm is deprecated")
                _show_own_warnings()
                yield progress
        except CheckpointError as error:
            self._fail(error)

    def finish(self, result: Record | dict[str, Any], lines: Iterable[Line], exit_code: int) -> NoReturn:
        if self.as_json:
            document = result.to_dict() if isinstance(result, Record) else result
            header = {"format": JSON_FORMAT, "command": self.command, "exit_code": exit_code}
            print(json.dumps(header | document, indent=2))
        else:
            show(lines, sys.stdout)
        sys.exit(exit_code)

    def _fail(self, error: CheckpointError) -> NoReturn:
        _show_error(error)
        details = {
            "type": type(error).__name__,
            "file": error.file,
            "cause": error.cause,
            "next_step": error.next_step,
        }
        document: dict[str, Any] = {"error": details}
        if isinstance(error, IncompatibleError):
            document["findings"] = [finding.to_dict() for finding in error.findings]
        if isinstance(error, VerificationError) and error.report:
            document["verification"] = error.report.to_dict()
        self.finish(document, (), error.exit_code)


def _show_error(error: CheckpointError) -> None:
    # A subclass's own text adds what only a Python caller can use.
    first, *rest = CheckpointError.__str__(error).splitlines()
    lines = Line(first, label="error: ", label_style="bold red"), *(Line(x, label=" " * 7) for x in rest)
    try:
        show(lines, sys.stderr)
    except OSError:  # The exit code still tells.
        _discard(2)


def _show_own_warnings() -> None:
    """As a line of ours, without the place in the source. For a block that restores the warnings."""
    as_usual = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        if issubclass(category, CachedCopyWarning):
            show([Line(str(message), label="warning: ", label_style="bold yellow")], sys.stderr)
        else:
            as_usual(message, category, *place, **more)

    warnings.showwarning = show_warning


def checking_stdout() -> AbstractContextManager[object]:
    """End the command as soon as stdout fails, whether a report or typer's help is being written."""
    if (stdout := sys.__stdout__) is None:
        _stdout_failed("it is closed")
    if sys.stdout != stdout:  # The caller's own stream.
        return nullcontext()
    # Buffered even under `python -u`, whose stdout drops the rest of a write that was cut short.
    buffer = open(1, "wb", closefd=False)  # noqa: SIM115
    return redirect_stdout(_Stdout(buffer, stdout.encoding, stdout.errors))


class _Stdout(io.TextIOWrapper):
    def write(self, text: str) -> int:
        try:
            length = super().write(text)
            self.flush()
        except OSError as error:
            _discard(1)
            if isinstance(error, BrokenPipeError):  # As after `| head`, which needs no word.
                sys.exit(1)
            _stdout_failed(error.strerror or str(error))
        return length


def _stdout_failed(reason: str) -> NoReturn:
    next_step = (
        "Redirect it to a file on a disk with free space. Any output files that were finished are kept."
    )
    _show_error(error := WriteError(f"cannot write it: {reason}", next_step, file="stdout"))
    sys.exit(error.exit_code)


def _discard(descriptor: int) -> None:
    """What is still buffered would fail again as Python exits, which changes the exit code."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Redirect the descriptor too, for the compilers and child processes that a model's import may start."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        for stream in filter(None, (sys.stdout, sys.__stdout__)):
            stream.flush()
        os.dup2(saved, 1)
        os.close(saved)


@contextmanager
def _progress_bar(activity: str) -> Iterator[Progress]:
    from rich import console, progress

    from ckptcompat.pipeline.downloads.watching import watched_by

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(
        *columns, console=console.Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(activity, total=None)
        download = bar.add_task("", visible=False)

        def show_download(name: str, done: int, total: int | None) -> None:
            size = f"{done / 1e6:,.0f}" + (f" of {total / 1e6:,.0f}" if total else "")
            text, is_running = f"Downloading {printable(name)}, {size} MB", done != total
            # Without a size the end is not known, so the line stays until the work reports.
            bar.update(
                download, description=text, completed=done * bool(total), total=total, visible=is_running
            )
            bar.update(task, visible=not (is_running and total))

        def show_work(done: int, total: int) -> None:
            bar.update(download, visible=False)
            bar.update(task, completed=done, total=total, visible=True)

        with watched_by(show_download):
            yield show_work

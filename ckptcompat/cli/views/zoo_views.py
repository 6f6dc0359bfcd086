"""What a zoo's run looks like as text: rows as they finish, and the report at the end."""

import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Any, TextIO

from ckptcompat.cli.lines import Line, show
from ckptcompat.cli.views.migrate_views import COLOURS
from ckptcompat.core.reports import Verdict
from ckptcompat.core.text import count, printable, summarize_keys
from ckptcompat.verification.check_table import LEVELS
from ckptcompat.zoo.reporting import wording
from ckptcompat.zoo.results import ModelResult, ZooReport

_STYLES = {
    "failed": "red",
    "not checked": "magenta",
    "known": "dim",
    "fixed": "green",
    "warned": "yellow",
    "passed": "green",
    "simulated": "cyan",
    "unmet": "yellow",
    "not run": "dim",
}
_LABEL_WIDTH = 13
_FINDINGS_PER_MODEL, _OUTPUT_LINES = 5, 4


def zoo(report: ZooReport) -> Iterator[Line]:
    columns = _columns(sys.stdout)
    yield Line("model", "bold", f"{'result':<{_LABEL_WIDTH}}{' '.join(columns)}  ", "bold")
    for model in report.models:
        word = wording.status(model)
        yield Line(
            model.name, "", f"{word:<{_LABEL_WIDTH}}{' '.join(_cells(model, columns))}  ", _STYLES[word]
        )
    yield Line(wording.LEGEND, "dim")
    for model in wording.worst_first(report):
        listed = (*model.findings, *model.accepted)
        if model.baseline != "known" and any(finding.kind != "interrupted" for finding in listed):
            yield from (Line(), Line(model.name, "bold"), *_findings(model))
    yield Line()
    yield from map(Line, wording.remarks(report))
    if report.obsolete:
        yield Line(f"Gone from the zoo: {summarize_keys(report.obsolete)}")
    yield from _pins(report)
    yield from _not_cached(report)
    yield Line(f"{wording.tally(report)} ({wording.run_details(report)})")
    yield Line(f"Verdict: {report.verdict}", f"bold {COLOURS[report.verdict]}")


def _pins(report: ZooReport) -> Iterator[Line]:
    if report.unused_pins:
        yield Line(
            f"Delete these and their notes, unless a model was renamed: {summarize_keys(report.unused_pins)}"
        )
    if new := [model.pin.reference for model in report.models if model.pin and model.pin.is_new]:
        yield Line(f"Commit {PurePosixPath(new[0]).parent}/, where later runs find the pins.")
    elif any(map(wording.is_unpinned, report.models)):
        yield Line("--record pins each model that has no reference.", "dim")


def _not_cached(report: ZooReport) -> Iterator[Line]:
    names: dict[str, list[str]] = {}
    for model in report.models:
        if model.not_cached and model.verdict in (Verdict.PASS, Verdict.WARN):  # Nobody expects it of others.
            names.setdefault(model.not_cached, []).append(model.name)
    for reason, models in names.items():
        yield Line(f"Not cached, since {reason}: {summarize_keys(models)}", "dim")


def _columns(stream: TextIO) -> list[str]:
    """A narrow terminal must leave room for the names."""
    is_narrow = stream.isatty() and shutil.get_terminal_size().columns < 100
    return [(level.abbreviation if is_narrow else level.column).ljust(4) for level in LEVELS.values()]


def _cells(model: ModelResult, columns: list[str]) -> list[str]:
    pairs = zip(model.levels, columns, strict=True)
    return [wording.CELLS[level.status].ljust(len(column)) for level, column in pairs]


def _findings(model: ModelResult) -> Iterator[Line]:
    findings = wording.findings(model)
    for finding in findings[:_FINDINGS_PER_MODEL]:
        yield Line(finding.message, label=f"  {finding.kind}: ", label_style=COLOURS[finding.severity])
        if finding.location:
            yield Line(f"at {finding.location}", "cyan", "    ")
        yield from (Line(step, "dim", "    ") for step in finding.fix.splitlines())
    if hidden := findings[_FINDINGS_PER_MODEL:]:
        yield Line(f"{count(len(hidden), 'more finding')}, which --json lists", "dim", "  ")
    if changed := wording.since_pinned(model):
        yield Line(changed, "bold", "  ")
    for finding in model.accepted:
        yield Line(finding.message, "dim", f"  accepted {finding.kind}: ", "dim")
    if any(finding.kind == "crash" for finding in findings):
        yield from (Line(line, "dim", "    | ") for line in model.output.splitlines()[-_OUTPUT_LINES:])


@contextmanager
def live() -> Iterator[Callable[[ModelResult, int], None]]:
    """On stderr. A terminal gets a table that is redrawn, and a CI log a line for each model."""
    finished: list[ModelResult] = []

    def log(model: ModelResult, total: int) -> None:
        finished.append(model)
        label = f"[{len(finished):>{len(str(total))}}/{total}] {wording.status(model):<{_LABEL_WIDTH}}"
        show([Line(f"{model.name} ({_time(model)})", label=label)], sys.stderr)
        sys.stderr.flush()

    if not sys.stderr.isatty():
        yield log
        return

    from rich import progress
    from rich.console import Console, Group
    from rich.live import Live

    console = Console(stderr=True)
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
    bar = progress.Progress("Checking", *columns, console=console)
    task = bar.add_task("", total=None)

    def draw(model: ModelResult, total: int) -> None:
        finished.append(model)
        bar.update(task, completed=len(finished), total=total)

    with Live(console=console, transient=True, get_renderable=lambda: Group(*_table(finished), bar)):
        yield draw


def _table(finished: list[ModelResult]) -> Iterator[Any]:
    """The latest rows that fit, under which failures stay in view."""
    from rich.text import Text

    columns = _columns(sys.stderr)
    room = max(shutil.get_terminal_size().lines - 4, 2)
    failing = [model for model in finished if model.exit_code][-(room // 2) :]
    rows = [model for model in finished[-room:] if not model.exit_code][len(failing) - room :] + failing
    if rows:
        yield Text(f"{'result':<{_LABEL_WIDTH}}{' '.join(columns)}  model", "bold", no_wrap=True)
    for model in rows:
        word = wording.status(model)
        cells = (
            (f"{cell} ", _STYLES[lv.status])
            for cell, lv in zip(_cells(model, columns), model.levels, strict=True)
        )
        name = f" {printable(model.name)}"
        yield Text.assemble(
            (word.ljust(_LABEL_WIDTH), _STYLES[word]), *cells, name, no_wrap=True, overflow="ellipsis"
        )


def _time(model: ModelResult) -> str:
    return "cached" if model.cached else f"{model.seconds:.1f} s"

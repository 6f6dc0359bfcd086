"""What each report looks like as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ckptcompat.cli.lines import Line
from ckptcompat.engine.releases import describe_range
from ckptcompat.errors import CheckpointError
from ckptcompat.formats.checkpoint import CONTAINERS
from ckptcompat.reports import Change, Grade, MigrationReport, Origin
from ckptcompat.text import count, size, summarize_keys

if TYPE_CHECKING:
    from ckptcompat.catalogue import RuleInfo

COLOURS = {
    **dict.fromkeys(("exact", "passed", "pass"), "green"),
    **dict.fromkeys(("assumed", "warn", "not run"), "yellow"),
    **dict.fromkeys(("lossy", "failed", "fail"), "red"),
    **dict.fromkeys(("undecided", "inconclusive"), "magenta"),
}
_LABEL_WIDTH = 12
INDENT = " " * _LABEL_WIDTH
_CHANGES_PER_RULE = 6


def migration(report: MigrationReport, checks: Sequence[Line]) -> Iterator[Line]:
    yield from file_summary(report)
    yield Line()
    yield from change_list(f"Changes for PyTorch {report.to}", report.changes)
    if report.missing_keys:
        yield Line(f"Not in the file, as allowed: {summarize_keys(report.missing_keys)}", "yellow")
    if checks:
        yield from (Line(), *checks)
    yield Line()
    tally = tally_of(report.changes)
    if report.destination:
        yield Line(f"Wrote {report.destination} ({tally})", "bold green")
        if report.backup:
            yield Line(f"The original is kept as {report.backup}")
    else:
        state = "The file needs migrating" if report.needs_migration else "Migrating would change nothing"
        yield Line(f"{state} ({tally}). Nothing was written.", "bold")


def tally_of(changes: Sequence[Change]) -> str:
    grades = Counter(change.grade for change in changes)
    return ", ".join(f"{grades[grade]} {grade}" for grade in Grade if grades[grade]) or "no changes"


def rule_list(rules: Sequence[RuleInfo]) -> Iterator[Line]:
    width = max(len(info.id) for info in rules) + 2
    for heading, is_optional in (("Rules", True), ("Steps of reading, writing and loading", False)):
        yield Line(heading, "bold")
        for info in rules:
            if info.optional == is_optional:
                yield Line(
                    info.title,
                    label=f"  {info.id:<{width}}{info.release or '':<7}{info.grade:<11}",
                    label_style="cyan",
                )
        yield Line()
    yield Line("`ckptcompat rules ID` explains one.", "dim")


def rule(info: RuleInfo) -> Iterator[Line]:
    yield Line(f"{info.id}: {info.title}", "bold")
    yield Line()
    for paragraph in filter(None, info.explanation.split("\n\n")):
        yield Line(paragraph)
        yield Line()
    facts = {
        "since": info.release and f"{info.library} {info.release}",
        "grade": info.grade.value,
        "reversible": "yes" if info.reversible else "no",
        "turn off": f"--skip-rule {info.id}" if info.optional else "not possible",
        "source": info.source,
    }
    for name, value in facts.items():
        if value:
            yield Line(value, label=f"{name:<{_LABEL_WIDTH}}", label_style="dim")
    for name, entries in info.example.items():
        for index, (key, value) in enumerate(entries.items()):
            yield Line(f"{key}  {value}", label=f"{'' if index else name:<{_LABEL_WIDTH}}", label_style="dim")


def error(failure: CheckpointError) -> Iterator[Line]:
    first, *rest = str(failure).splitlines()
    yield Line(first, label="error: ", label_style="bold red")
    yield from (Line(line, label=" " * len("error: ")) for line in rest)


def graded(word: str, text: str) -> Line:
    return Line(text, label=f"  {word}".ljust(_LABEL_WIDTH - 1) + " ", label_style=COLOURS[word])


def file_summary(report: MigrationReport) -> Iterator[Line]:
    container = CONTAINERS[report.container]
    yield Line(report.source, "bold")
    yield Line(f"{container}, {count(report.tensors, 'tensor')}, {size(report.tensor_bytes)}", label="  ")
    yield Line(_dating(report.origin), label="  ")
    if report.origin.rules:
        yield Line(f"migrated before, by {', '.join(report.origin.rules)}", label="  ")


def _dating(origin: Origin) -> str:
    if not (origin.earliest or origin.latest):
        return "the release that wrote it cannot be told"
    # The evidence for the two bounds; --json has the rest.
    floor = [seen.seen for seen in origin.evidence if seen.earliest and seen.earliest == origin.earliest]
    ceiling = [seen.seen for seen in origin.evidence if seen.latest and seen.latest == origin.latest]
    reasons = "; ".join(dict.fromkeys(floor[:1] + ceiling[:1]))
    return f"from PyTorch {describe_range(origin.earliest, origin.latest)} ({reasons})"


def change_list(heading: str, changes: Sequence[Change]) -> Iterator[Line]:
    yield Line(heading if changes else f"{heading}: none", "bold")
    seen: Counter[tuple[str, Grade]] = Counter()
    totals = Counter((change.rule, change.grade) for change in changes)
    for change in changes:
        kind = change.rule, change.grade
        seen[kind] += 1
        if seen[kind] <= _CHANGES_PER_RULE:
            yield graded(change.grade, f"{change.rule}: {change.message}")
            if change.keys or change.path:
                place = f"in {change.path}: " if change.path else ""
                yield Line((place + summarize_keys(change.keys)).removesuffix(": "), "cyan", INDENT)
            if change.hint:
                yield Line(change.hint, "dim", INDENT)
        elif seen[kind] == totals[kind]:
            yield graded(
                change.grade, f"{change.rule}: {totals[kind] - _CHANGES_PER_RULE} more, which --json lists"
            )

"""What each report looks like as text."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ckptcompat.cli.lines import Line
from ckptcompat.core.errors import CheckpointError
from ckptcompat.core.releases import describe_range
from ckptcompat.core.reports import Change, Grade, MigrationReport, Origin
from ckptcompat.core.text import count, size, summarize_keys
from ckptcompat.formats.registry import label_of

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


def error(failure: CheckpointError) -> Iterator[Line]:
    first, *rest = CheckpointError.__str__(
        failure
    ).splitlines()  # Without what a subclass tells Python callers.
    yield Line(first, label="error: ", label_style="bold red")
    yield from (Line(line, label=" " * len("error: ")) for line in rest)


def graded(word: str, text: str) -> Line:
    return Line(text, label=f"  {word}".ljust(_LABEL_WIDTH - 1) + " ", label_style=COLOURS[word])


def file_summary(report: MigrationReport) -> Iterator[Line]:
    container = label_of(report.container)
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

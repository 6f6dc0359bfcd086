"""What a migration looks like as text, with the parts that other views share."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ckptcompat.cli.lines import Line
from ckptcompat.core.releases import describe_range
from ckptcompat.core.reports import Change, Grade, MigrationReport, Origin
from ckptcompat.core.text import count, size, summarize_keys
from ckptcompat.formats.registry import label_of

if TYPE_CHECKING:
    from ckptcompat.api.migrate_all import BatchReport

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
    if report.built and not checks:
        yield Line(f"Model: {report.built}")
    if checks:
        yield from (Line(), *checks)
    yield Line()
    tally = _tally(report.changes)
    if report.destination:
        yield Line(f"Wrote {report.destination} ({tally})", "bold green")
        if report.backup:
            yield Line(f"The original is kept as {report.backup}")
    else:
        state = "The file needs migrating" if report.needs_migration else "Migrating would change nothing"
        yield Line(f"{state} ({tally}). Nothing was written.", "bold")


def batch(report: "BatchReport") -> Iterator[Line]:
    for one in report.migrations:
        word = "wrote" if one.destination else "outdated" if one.needs_migration else "current"
        text = f"{one.destination} from {one.source}" if one.destination else one.source
        text = f"{one.destination}, and kept the original as {one.backup}" if one.backup else text
        colour = "yellow" if word == "outdated" else "green"
        yield Line(f"{text} ({_tally(one.changes)})", label=word.ljust(len(INDENT)), label_style=colour)
        # Exact changes need no attention, and would bury those that do.
        _heading, *lines = change_list(
            "", [change for change in one.changes if change.grade is not Grade.EXACT]
        )
        yield from lines
        if one.missing_keys:
            yield Line(f"Not in the file, as allowed: {summarize_keys(one.missing_keys)}", "yellow", INDENT)
        if one.verification:
            yield from (Line(f"{f.kind}: {f.message}", "yellow", INDENT) for f in one.verification.findings)
    for refusal in report.refusals:
        first, *rest = f"{refusal.source}: {refusal.cause}\n{refusal.next_step}".splitlines()
        yield Line(first, label="error".ljust(len(INDENT)), label_style="bold red")
        yield from (Line(line, "dim", INDENT) for line in rest)

    total = count(len(report.migrations) + len(report.refusals), "checkpoint")
    if written := sum(one.destination is not None for one in report.migrations):
        summary = f"Wrote {written:,} of {total}"
    else:
        outdated = sum(one.needs_migration for one in report.migrations)
        summary = f"Nothing was written. Of {total}, {outdated:,} would change"
    failed = f"; {len(report.refusals):,} failed" if report.refusals else ""
    yield from (Line(), Line(f"{summary}{failed}.", "bold red" if failed else "bold"))


def _tally(changes: Sequence[Change]) -> str:
    grades = Counter(change.grade for change in changes)
    return ", ".join(f"{grades[grade]} {grade}" for grade in Grade if grades[grade]) or "no changes"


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

"""What migrating many checkpoints looks like as text."""

from collections.abc import Iterator

from ckptcompat.api.migrate_all import BatchReport
from ckptcompat.cli.lines import Line
from ckptcompat.cli.views.views import INDENT, change_list, tally_of
from ckptcompat.core.reports import Grade
from ckptcompat.core.text import count, summarize_keys


def batch(report: BatchReport) -> Iterator[Line]:
    for one in report.migrations:
        word = "wrote" if one.destination else "outdated" if one.needs_migration else "current"
        text = f"{one.destination} from {one.source}" if one.destination else one.source
        text = f"{one.destination}, and kept the original as {one.backup}" if one.backup else text
        colour = "yellow" if word == "outdated" else "green"
        yield Line(f"{text} ({tally_of(one.changes)})", label=word.ljust(len(INDENT)), label_style=colour)
        # Exact changes need no attention, and would bury those that do.
        _heading, *lines = change_list(
            "", [change for change in one.changes if change.grade is not Grade.EXACT]
        )
        yield from lines
        if one.missing_keys:
            yield Line(f"Not in the file, as allowed: {summarize_keys(one.missing_keys)}", "yellow", INDENT)
        for finding in one.verification.findings if one.verification else ():
            yield Line(f"{finding.kind}: {finding.message}", "yellow", INDENT)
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

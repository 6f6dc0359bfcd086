"""What a verification looks like as text."""

from collections.abc import Iterator

from ckptcompat.cli.lines import Line
from ckptcompat.cli.views import COLOURS, change_list, file_summary, graded
from ckptcompat.reports import VerificationReport


def verification(report: VerificationReport) -> Iterator[Line]:
    if migrated := report.migration:
        yield from file_summary(migrated)
        yield Line()
        if migrated.changes:
            yield from change_list("Migrated in memory; the file is unchanged", migrated.changes)
        else:
            yield Line("The weights load without migration.")
        yield Line()
    yield from checks(report)


def checks(report: VerificationReport) -> Iterator[Line]:
    yield Line(f"Checks with {report.model}", "bold")
    for check in report.checks:
        yield graded(check.status, f"{check.name}: {check.detail}")
    if report.findings:
        yield Line()
        yield Line("Findings", "bold")
    for finding in report.findings:
        yield graded(finding.severity, f"{finding.kind}: {finding.message}")
    yield Line()
    yield Line(f"Verdict: {report.verdict}", f"bold {COLOURS[report.verdict]}")

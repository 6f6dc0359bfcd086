"""Turns what was found out about a model, however far that got, into its row of the report."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ckptcompat.core.options import spell
from ckptcompat.core.reports import Change, Check, Finding, Grade, Verdict, VerificationReport
from ckptcompat.core.text import count
from ckptcompat.zoo.manifest.addresses import shown
from ckptcompat.zoo.manifest.entries import Entry
from ckptcompat.zoo.results import LEVELS, ModelResult

_LEVEL_OF_STEP = {
    "read": "readable",
    "weights": "migrated",
    "migrate": "migrated",
    "forward": "finite",
    "backward": "gradients",
    "ddp": "replicas",
}
_BREAKDOWNS = "model-error", "crash", "timeout"
_BAD_VALUES = "non-finite-weight", "negative-variance"


@dataclass
class Notes:
    """The model's process sends these at each step, so that they outlive a crash."""

    running: str = "read"
    # Empty until all of the file has been read.
    summary: str = ""
    data_findings: tuple[Finding, ...] = ()
    verification: VerificationReport | None = None
    changes: tuple[Change, ...] = ()
    # Whether `changes` are those of the whole file.
    is_planned: bool = False
    destination: str | None = None
    # What ended the step that was running.
    stopped_by: Finding | None = None
    # What the result depends on; None if that is not known.
    read: dict[str, str] | None = None

    def stop(self, finding: Finding) -> None:
        self.stopped_by = finding


def unchecked(entry: Entry, kind: str, message: str, fix: str = "") -> ModelResult:
    """The row of a model that never ran, through no fault of its own."""
    return result_of(entry, Notes(stopped_by=Finding(kind, (), message, Verdict.INCONCLUSIVE, fix=fix)))


def result_of(entry: Entry, notes: Notes) -> ModelResult:
    notes = replace(notes, verification=notes.verification and _hardened(notes.verification))
    report, changes = notes.verification, notes.changes
    if report and not notes.is_planned:
        changes = tuple(dict.fromkeys((*changes, *report.migration.changes))) if report.migration else ()
    elif not notes.is_planned:
        changes = ()
    found = {level.name: level for level in _levels(entry, notes, changes)}
    findings = [*_findings(entry, notes, changes)]
    if stop := notes.stopped_by:
        findings.append(stop)
        name = _LEVEL_OF_STEP.get(notes.running, notes.running)
        name = "reference" if stop.kind == "unreadable-reference" else name
        status = "failed" if stop.severity is Verdict.FAIL else "not run"
        if stop.kind != "write-failed":
            found[name] = Check(name, status, stop.kind.replace("-", " "))
    reason = "an earlier step stopped it" if entry.factory or stop else "no factory was given"
    levels = (found.get(name, Check(name, "not run", reason)) for name in LEVELS)
    return ModelResult(
        entry.name,
        shown(entry.checkpoint),
        entry.factory,
        levels=tuple(levels),
        findings=tuple(map(_tidied, findings)),
        changes=changes,
        layers=report.layers if report else (),
        devices=report.devices if report else (),
        destination=notes.destination,
    )


def requiring_no_migration(result: ModelResult) -> ModelResult:
    if not result.needs_migration:
        return result
    rules = _rules(result.changes)
    message, fix = f"it needs migrating: {', '.join(rules)}", f"{spell('output')} writes the migrated zoo."
    return replace(
        result,
        levels=tuple(replace(lv, status="failed") if lv.name == "as-is" else lv for lv in result.levels),
        findings=(*result.findings, Finding("needs-migration", rules, message, fix=fix)),
    )


def _hardened(report: VerificationReport) -> VerificationReport:
    """To `verify`, an input or a time limit may be a bad guess. In a manifest they are requirements."""
    findings = (
        replace(finding, severity=Verdict.FAIL)
        if finding.kind in _BREAKDOWNS and finding.severity is Verdict.INCONCLUSIVE
        else finding
        for finding in report.findings
    )
    checks = (
        replace(check, status="failed") if check.detail.replace(" ", "-").startswith(_BREAKDOWNS) else check
        for check in report.checks
    )
    return replace(report, findings=tuple(findings), checks=tuple(checks))


def _tidied(finding: Finding) -> Finding:
    location = finding.location and os.path.normpath(finding.location)
    return replace(
        finding,
        message=finding.message.removeprefix("[undecided] "),
        location=location,
    )


def _rules(changes: tuple[Change, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(change.rule for change in changes if change.applied))


def _findings(entry: Entry, notes: Notes, changes: tuple[Change, ...]) -> Iterator[Finding]:
    for change in changes if notes.destination else ():
        if change.grade in (Grade.ASSUMED, Grade.LOSSY):
            yield Finding("inexact-change", change.keys, str(change), Verdict.WARN)
    if not entry.factory:
        yield from notes.data_findings
        for change in changes:
            if not change.applied:
                yield Finding("undecided-change", change.keys, str(change), Verdict.WARN)
        return
    findings = notes.verification.findings if notes.verification else ()
    yield from findings
    if not any(finding.kind in _BAD_VALUES for finding in findings):  # So it lies outside this model.
        for finding in notes.data_findings:
            if finding.severity is Verdict.FAIL:
                yield replace(finding, severity=Verdict.WARN)


def _levels(entry: Entry, notes: Notes, changes: tuple[Change, ...]) -> Iterator[Check]:
    if notes.summary:
        yield Check("readable", "passed", notes.summary)
    if notes.verification:
        yield from _of_model(entry, notes.verification, changes)
    elif notes.summary and not entry.factory:
        yield _of_values(notes.data_findings) or Check("finite", "passed", "no NaN in the file; no model ran")
        if notes.is_planned:
            yield _as_is(changes)


def _of_model(entry: Entry, report: VerificationReport, changes: tuple[Change, ...]) -> Iterator[Check]:
    checks = {check.name: check for check in report.checks}
    if report.migration and not any(finding.kind == "not-loaded" for finding in report.findings):
        yield _as_is(changes)
        is_whole = checks["weights"].status == "passed"
        yield Check("migrated", "passed", checks["weights"].detail if is_whole else "every tensor loaded")
    elif checks["weights"].status == "failed":
        yield from (replace(checks["weights"], name=name) for name in ("as-is", "migrated"))
    yield _of_values(report.findings) or replace(checks["forward"], name="finite")
    yield replace(checks["backward"], name="gradients")
    yield from (checks["reference"], checks["resume"])
    yield _of_replicas(entry, report, checks["replicas"], checks["ddp"])


def _as_is(changes: tuple[Change, ...]) -> Check:
    if rules := _rules(changes):
        applied = sum(change.applied for change in changes)
        return Check("as-is", "unmet", f"needs {count(applied, 'change')}: {', '.join(rules)}")
    return Check("as-is", "passed", "migrating would change nothing")


def _of_values(findings: tuple[Finding, ...]) -> Check | None:
    bad = [
        finding for finding in findings if finding.kind in _BAD_VALUES and finding.severity is Verdict.FAIL
    ]
    return Check("finite", "failed", bad[0].message) if bad else None


def _of_replicas(entry: Entry, report: VerificationReport, replicas: Check, ddp: Check) -> Check:
    request = entry.verify_call()
    asked = [replicas] if request.ddp is None else [ddp] if request.devices == "cpu" else [replicas, ddp]
    detail = "; ".join(dict.fromkeys(check.detail for check in asked))
    statuses = {check.status for check in asked}
    if "failed" in statuses:
        is_allowed = ddp.status != "failed" and request.devices == "auto"
        return Check("replicas", "unmet" if is_allowed else "failed", detail)
    if "not run" in statuses:
        return Check("replicas", "not run", detail)
    is_real = sum(device.startswith("cuda") for device in report.devices) > 1
    return Check("replicas", "passed" if is_real else "simulated", detail)

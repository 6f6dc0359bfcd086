"""Turns what was found out about a model, however far that got, into its row of the report."""

import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from ckptcompat.core.options import spell
from ckptcompat.core.reports import Change, Check, Finding, Grade, Verdict
from ckptcompat.core.text import count, shown
from ckptcompat.verification.check_table import CHECKS, LEVELS
from ckptcompat.verification.report_builder import ReportBuilder
from ckptcompat.zoo.manifest.entries import Entry
from ckptcompat.zoo.results import ModelResult

_LEVEL_OF_STEP = {"read": "readable", "record": "reference", "migrate": "migrated"}
_LEVEL_OF_STEP |= {name: c.level for name, c in CHECKS.items()}
MODEL_NOT_WRITTEN = "model-not-written"
_BAD_VALUES = "non-finite-weight", "negative-variance"


@dataclass
class ModelProgress:
    """What has been found out about a model so far."""

    running: str = "read"
    # Empty until all of the file has been read.
    summary: str = ""
    data_findings: tuple[Finding, ...] = ()
    verification: ReportBuilder | None = None
    changes: tuple[Change, ...] = ()
    # Whether `changes` are those of the whole file.
    is_planned: bool = False
    destination: str | None = None
    # Whether the migrated file no longer tells `auto` what its model is.
    lacks_model: bool = False
    # What ended the step that was running.
    stopped_by: Finding | None = None


def unchecked(entry: Entry, kind: str, message: str, fix: str = "") -> ModelResult:
    """The row of a model that never ran, through no fault of its own."""
    return result_of(
        entry, ModelProgress(stopped_by=Finding(kind, (), message, Verdict.INCONCLUSIVE, fix=fix))
    )


def result_of(entry: Entry, progress: ModelProgress) -> ModelResult:
    """Make a model's row, with a status for every level."""
    report, changes = progress.verification, progress.changes
    if report and not progress.is_planned:
        changes = tuple(dict.fromkeys((*changes, *report.migration.changes))) if report.migration else ()
    elif not progress.is_planned:
        changes = ()
    found = {level.name: level for level in _levels(entry, progress, changes)}
    findings = [*_findings(entry, progress, changes)]
    if stop := progress.stopped_by:
        findings.append(stop)
        name = _LEVEL_OF_STEP[progress.running]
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
        findings=tuple(replace(f, location=f.location and os.path.normpath(f.location)) for f in findings),
        changes=changes,
        layers=report.layers if report else (),
        devices=report.finished().devices if report else (),
        destination=progress.destination,
    )


def requiring_no_migration(result: ModelResult) -> ModelResult:
    """The result as a failure if its checkpoint needs migrating."""
    if not result.needs_migration:
        return result
    rules = _rules(result.changes)
    message, fix = f"it needs migrating: {', '.join(rules)}", f"{spell('output')} writes the migrated zoo."
    return replace(
        result,
        levels=tuple(replace(lv, status="failed") if lv.name == "as-is" else lv for lv in result.levels),
        findings=(*result.findings, Finding("needs-migration", rules, message, fix=fix)),
    )


def accepting(result: ModelResult, kinds: Collection[str]) -> ModelResult:
    """The result with its warnings of these kinds set aside. Where such a kind fails the model, it stays."""
    accepted = tuple(f for f in result.findings if f.severity is Verdict.WARN and f.kind in kinds)
    return replace(result, findings=tuple(f for f in result.findings if f not in accepted), accepted=accepted)


def _rules(changes: tuple[Change, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(change.rule for change in changes if change.applied))


def _findings(entry: Entry, progress: ModelProgress, changes: tuple[Change, ...]) -> Iterator[Finding]:
    for change in changes:
        if progress.destination and change.grade in (Grade.ASSUMED, Grade.LOSSY):
            yield Finding("inexact-change", change.keys, str(change), Verdict.WARN)
    if progress.lacks_model:
        message = "the migrated file holds only the weights, so the new manifest checks only the file"
        yield Finding(
            MODEL_NOT_WRITTEN, (), message, Verdict.WARN, fix=f"Give it a {spell('factory')} there."
        )
    if not entry.factory:
        yield from progress.data_findings
        for change in changes:
            if not change.applied:
                yield Finding("undecided-change", change.keys, str(change), Verdict.WARN)
        return
    findings = progress.verification.findings if progress.verification else ()
    yield from findings
    if not any(finding.kind in _BAD_VALUES for finding in findings):  # So it lies outside this model.
        for finding in progress.data_findings:
            if finding.severity is Verdict.FAIL:
                yield replace(finding, severity=Verdict.WARN)


def _levels(entry: Entry, progress: ModelProgress, changes: tuple[Change, ...]) -> Iterator[Check]:
    if progress.summary:
        yield Check("readable", "passed", progress.summary)
    if progress.verification:
        yield from _of_model(entry, progress.verification, changes)
    elif progress.summary and not entry.factory:
        yield _of_values(progress.data_findings) or Check(
            "finite", "passed", "no NaN in the file; no model ran"
        )
        if progress.is_planned:
            yield _as_is(changes)


def _of_model(entry: Entry, report: ReportBuilder, changes: tuple[Change, ...]) -> Iterator[Check]:
    """Give each level the status of its checks. A later one for the same level replaces it."""
    checks, call = {check.name: check for check in report.finished().checks}, entry.verify_call()
    for level in dict.fromkeys(spec.level for spec in CHECKS.values()):
        specs = [spec for spec in CHECKS.values() if spec.level == level and spec.name in checks]
        asked = [spec for spec in specs if not spec.skipped_because(call)] or specs[:1]
        yield _of_checks(level, [checks[spec.name] for spec in asked], report)
    weights = checks["weights"]
    if report.migration and not any(finding.kind == "not-loaded" for finding in report.findings):
        yield _as_is(changes)
        # Values that are not finite fail the weights check, but belong to another level.
        detail = weights.detail if weights.status == "passed" else "every tensor loaded"
        if not report.has_failed("settings"):
            yield Check("migrated", "passed", detail)
    elif weights.status == "failed" and not report.broke_down:
        yield replace(weights, name="as-is")
    if bad_values := _of_values(report.findings):
        yield bad_values


def _as_is(changes: tuple[Change, ...]) -> Check:
    if rules := _rules(changes):
        applied = sum(change.applied for change in changes)
        return Check("as-is", "unmet", f"needs {count(applied, 'change')}: {', '.join(rules)}")
    return Check("as-is", "passed", "migrating would change nothing")


def _of_values(findings: Sequence[Finding]) -> Check | None:
    bad = [
        finding for finding in findings if finding.kind in _BAD_VALUES and finding.severity is Verdict.FAIL
    ]
    return Check("finite", "failed", bad[0].message) if bad else None


def _of_checks(level: str, checks: list[Check], report: ReportBuilder) -> Check:
    """The worst status among the checks that share a level."""
    statuses = {check.status for check in checks}
    if "failed" in statuses:
        status = "failed" if any(check.name in report.fatal for check in checks) else "unmet"
    elif "not run" in statuses:
        status = "not run"
    elif level == "replicas" and sum(device.startswith("cuda") for device in set(report.devices)) < 2:
        status = "simulated"
    else:
        status = "passed"
    return Check(level, status, "; ".join(dict.fromkeys(check.detail for check in checks)))

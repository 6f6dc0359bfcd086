"""The words that every form of the report shares."""

from collections import Counter
from collections.abc import Iterator

from ckptcompat.core.reports import Finding, Verdict
from ckptcompat.core.text import count
from ckptcompat.zoo.results import ModelResult, ZooReport

# Worst first.
STATUSES = "failed", "not checked", "known", "fixed", "warned", "passed"
CELLS = {"passed": "yes", "simulated": "sim", "unmet": "no", "failed": "FAIL", "not run": "-"}
LEGEND = "no: not met, which is allowed. sim: passed, but not on several real GPUs. -: not run."

_BY_VERDICT = {"fail": "failed", "inconclusive": "not checked", "warn": "warned", "pass": "passed"}
_COUNTED_AS = {"known": "known to fail", "warned": "passed with warnings"}


def status(model: ModelResult) -> str:
    return model.baseline or _BY_VERDICT[model.verdict]


def worst_first(report: ZooReport) -> list[ModelResult]:
    return sorted(report.models, key=lambda model: STATUSES.index(status(model)))


def findings(model: ModelResult) -> list[Finding]:
    order = Verdict.FAIL, Verdict.INCONCLUSIVE, Verdict.WARN, Verdict.PASS
    return sorted(model.findings, key=lambda finding: order.index(finding.severity))


def tally(report: ZooReport) -> str:
    numbers = Counter(map(status, report.models))
    parts = [f"{numbers[word]:,} {_COUNTED_AS.get(word, word)}" for word in STATUSES if numbers[word]]
    return f"{count(len(report.models), 'model')}: {', '.join(parts)}"


def run_details(report: ZooReport) -> str:
    devices = sorted({device for model in report.models for device in model.devices})
    cached = sum(model.cached for model in report.models)
    parts = (
        report.torch and f"torch {' and '.join(report.torch)}",
        devices and f"on {', '.join(devices)}",
        cached and f"{cached:,} from the cache",
        f"{report.seconds:.1f} s",
    )
    return "; ".join(str(part) for part in parts if part)


def remarks(report: ZooReport) -> Iterator[str]:
    """These hold no name, so they need no escaping."""
    models = report.models
    if report.interrupted:
        yield "The run was interrupted."
    if needy := sum(model.needs_migration for model in models):
        yield f"{count(needy, 'checkpoint')} {'needs' if needy == 1 else 'need'} migrating."
    if written := sum(model.destination is not None for model in models):
        yield f"Wrote {count(written, 'migrated checkpoint')}."
    if bare := sum(model.factory is None for model in models):
        yield f"For {count(bare, 'checkpoint')} no factory was given, so only the file was checked."
    if stale := sum(model.baseline == "fixed" for model in models) + len(report.obsolete):
        yield f"The baseline lists {count(stale, 'model')} now fixed or gone. Updating it drops them."

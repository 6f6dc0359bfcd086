"""The words that every form of the report shares."""

from collections import Counter
from collections.abc import Iterator

from ckptcompat.core.reports import Finding, Verdict
from ckptcompat.core.text import count, size
from ckptcompat.zoo.results import ModelResult, ZooReport

# Worst first.
STATUSES = "failed", "not checked", "known", "fixed", "warned", "passed"
CELLS = {"passed": "yes", "simulated": "sim", "unmet": "no", "failed": "FAIL", "not run": "-"}
LEGEND = "no: not met, which is allowed. sim: passed, but not on several real GPUs. -: not run."

_COMMIT_DIGITS = 12
_BY_VERDICT = {"fail": "failed", "inconclusive": "not checked", "warn": "warned", "pass": "passed"}
_COUNTED_AS = {"known": "known to fail", "warned": "passed with warnings"}


def status(model: ModelResult) -> str:
    return model.baseline or _BY_VERDICT[model.verdict]


def worst_first(report: ZooReport) -> list[ModelResult]:
    return sorted(report.models, key=lambda model: STATUSES.index(status(model)))


def findings(model: ModelResult) -> list[Finding]:
    order = Verdict.FAIL, Verdict.INCONCLUSIVE, Verdict.WARN, Verdict.PASS
    return sorted(model.findings, key=lambda finding: order.index(finding.severity))


def versions(model: ModelResult) -> str:
    parts = [f"{name} {version}" for name, version in model.libraries.items()]
    return ", ".join(parts + [f"revision {model.revision}"] * bool(model.revision))


def since_pinned(model: ModelResult) -> str:
    """For a pinned model that fails, what it has now that it did not have then."""
    if not (model.verdict is Verdict.FAIL and (pin := model.pin) and pin.libraries and not pin.is_new):
        return ""
    changes = [
        f"{name} {then} is now {model.libraries.get(name, 'not found')}"
        for name, then in pin.libraries.items()
        if then != model.libraries.get(name)
    ]
    if pin.revision and model.revision and pin.revision != model.revision:
        changes.append(f"revision {pin.revision[:_COMMIT_DIGITS]} is now {model.revision[:_COMMIT_DIGITS]}")
    if changes:
        return f"Since it was pinned, {', '.join(changes)}."
    return f"It was pinned under the same {versions(model)}. Look for a change in its files, code or machine."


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
    if new := [model.pin.size for model in models if model.pin and model.pin.is_new]:
        yield f"Pinned {count(len(new), 'model')}, in {size(sum(new))}."
    if loose := sum(map(is_unpinned, models)):
        yield f"For {count(loose, 'model')} there is no pin or reference, so changed outputs go unseen."
    if report.unused_pins:
        yield f"No model uses {len(report.unused_pins):,} of the pins."
    if accepted := sum(len(model.accepted) for model in models):
        yield f"The manifest accepts {count(accepted, 'warning')}."
    if stale := sum(model.baseline == "fixed" for model in models) + len(report.obsolete):
        yield f"The baseline lists {count(stale, 'model')} now fixed or gone. Updating it drops them."


def is_unpinned(model: ModelResult) -> bool:
    is_compared = any(level.name == "reference" and level.status != "not run" for level in model.levels)
    return not (model.pin or is_compared or model.exit_code or model.baseline == "known")

"""The failures that a zoo has accepted for now. A model is excused only for failing in the same way."""

import json
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

from ckptcompat.core.errors import UsageError, errors_name_file
from ckptcompat.core.options import spell
from ckptcompat.core.reports import Verdict
from ckptcompat.core.toml import read_text
from ckptcompat.verification.gpus.troubles import is_trouble
from ckptcompat.zoo.results import ModelResult

FORMAT = 1

# By model and kind of finding, the names at fault.
Known = dict[str, dict[str, list[str]]]

# After these nothing is known of the model, so they excuse nothing and leave its entry as it is.
_NOT_CHECKED = {"download-failed", "cluster-error", "interrupted", "write-failed"}


def read(path: Path, is_updated: bool) -> Known:
    """Read a baseline. One that is about to be updated need not exist yet."""
    if not path.exists():
        if is_updated:
            return {}
        raise UsageError(
            "there is no such baseline", f"Make it with {spell(update_baseline=True)}.", file=str(path)
        )
    with errors_name_file(str(path)):
        try:
            values = json.loads(read_text(path, "baseline"))
            if values["format"] != FORMAT:
                raise UsageError(f"baseline format {values['format']!r} is unknown", "Upgrade ckptcompat.")
            return {
                model: {kind: sorted(names) for kind, names in kinds.items()}
                for model, kinds in values["known_failures"].items()
            }
        except UsageError:
            raise
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            detail = f": {error}" if isinstance(error, json.JSONDecodeError) else ""
            raise UsageError(
                f"this is not a baseline{detail}",
                f"Mend it, or delete it and write it anew with {spell(update_baseline=True)}.",
            ) from None


def judged(result: ModelResult, known: Known) -> ModelResult:
    """The result, marked as a known failure or as fixed if the baseline lists its model."""
    if result.name not in known:
        return result
    accepted, failures = known[result.name], _failures(result)
    if not failures:
        return replace(result, baseline="fixed")
    is_known = _was_checked(result) and all(
        kind in accepted and set(names) <= set(accepted[kind]) for kind, names in failures.items()
    )
    return replace(result, baseline="known" if is_known else None)


def updated(known: Known, results: Iterable[ModelResult], names: Collection[str]) -> Known:
    """The baseline after a run. Models that it left out keep their entries, so that shards can share it."""
    merged = known | {result.name: _failures(result) for result in results if _was_checked(result)}
    return {name: merged[name] for name in sorted(merged) if merged[name] and name in names}


def as_text(known: Known) -> str:
    return json.dumps({"format": FORMAT, "known_failures": known}, indent=2) + "\n"


def _was_checked(result: ModelResult) -> bool:
    grave = (finding for finding in result.findings if finding.severity is not Verdict.WARN)
    return not any(finding.kind in _NOT_CHECKED or is_trouble(finding) for finding in grave)


def _failures(result: ModelResult) -> dict[str, list[str]]:
    failures: dict[str, set[str]] = {}
    for finding in result.findings:
        if finding.severity is not Verdict.WARN:
            failures.setdefault(finding.kind, set()).update(finding.names)
    return {kind: sorted(failures[kind]) for kind in sorted(failures)}

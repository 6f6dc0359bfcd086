"""What checking a zoo returns, and what `--json` prints."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ckptcompat.core.reports import Change, Check, Finding, LayerComparison, Record, Verdict, verdict_of

INTERRUPTED = 130


@dataclass(frozen=True)
class Pin(Record):
    """The reference that a zoo has recorded for one of its models."""

    # Relative to the manifest.
    reference: str
    # In bytes.
    size: int
    # Whether this run recorded it.
    is_new: bool = False
    # What it was recorded under. Empty, or None, if its note is lost.
    libraries: Mapping[str, str] = field(default_factory=dict, hash=False)
    revision: str | None = None
    inputs: tuple[str, ...] | None = None


@dataclass(frozen=True)
class ModelResult(Record):
    name: str
    checkpoint: str
    # None if only the file was checked.
    factory: str | None
    # One for each level, as "passed", "simulated", "unmet" (which is allowed), "failed" or "not run".
    levels: tuple[Check, ...]
    findings: tuple[Finding, ...] = ()
    changes: tuple[Change, ...] = ()
    layers: tuple[LayerComparison, ...] = ()
    devices: tuple[str, ...] = ()
    # The migrated file, if one was written.
    destination: str | None = None
    # The end of what the model printed.
    output: str = ""
    seconds: float = 0.0
    cached: bool = False
    # "known" if the baseline excuses its failure; "fixed" if the baseline lists it and it passes.
    baseline: str | None = None
    # The warnings that the manifest accepts. They are not among `findings`.
    accepted: tuple[Finding, ...] = ()
    # By package, the versions of torch and of the libraries whose layers the model's code imported.
    libraries: Mapping[str, str] = field(default_factory=dict, hash=False)
    # The commit on the hub that the checkpoint came from.
    revision: str | None = None
    pin: Pin | None = None
    # Why the cache did not keep this result. Empty if it did, or is turned off.
    not_cached: str = ""

    _derived = ("verdict", "needs_migration")

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.findings)

    @property
    def needs_migration(self) -> bool:
        return any(change.applied for change in self.changes)

    @property
    def exit_code(self) -> int:
        return 0 if self.baseline == "known" else {"fail": 1, "inconclusive": 4}.get(self.verdict, 0)


@dataclass(frozen=True)
class ZooReport(Record):
    # The manifest or the folder.
    source: str
    models: tuple[ModelResult, ...]
    # The releases of torch that did the checking. A cluster may have several.
    torch: tuple[str, ...]
    seconds: float
    interrupted: bool = False
    # The baseline's entries for models that the zoo no longer has.
    obsolete: tuple[str, ...] = ()
    # The pins that no model of the zoo uses, relative to the manifest.
    unused_pins: tuple[str, ...] = ()

    _derived = ("verdict",)

    @property
    def verdict(self) -> Verdict:
        codes = {model.exit_code for model in self.models}
        if 1 in codes:
            return Verdict.FAIL
        if 4 in codes or not codes:
            return Verdict.INCONCLUSIVE
        return Verdict.PASS if all(model.verdict is Verdict.PASS for model in self.models) else Verdict.WARN

    @property
    def exit_code(self) -> int:
        return INTERRUPTED if self.interrupted else {"fail": 1, "inconclusive": 4}.get(self.verdict, 0)

    def __getitem__(self, name: str) -> ModelResult:
        return {model.name: model for model in self.models}[name]

    def __contains__(self, model: object) -> bool:
        """Whether it has this result, or a model of this name."""
        return any(model in (own.name, own) for own in self.models)

    def __iter__(self) -> Iterator[ModelResult]:
        return iter(self.models)

    def __reversed__(self) -> Iterator[ModelResult]:
        return reversed(self.models)

    def __len__(self) -> int:
        return len(self.models)


class ZooInterrupted(KeyboardInterrupt):
    """Ctrl-C ended the run. `report` holds what was finished."""

    def __init__(self, report: ZooReport) -> None:
        super().__init__()
        self.report = report

"""What the calls that run or load a model return. A plain migration never imports these."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ckptcompat.reports import Change, Finding, MigrationReport, Record, Verdict


@dataclass(frozen=True)
class LoadReport(Record):
    """Like the result of torch's `load_state_dict`, it unpacks into missing and unexpected keys."""

    missing_keys: list[str]
    unexpected_keys: list[str]
    migration: MigrationReport

    @property
    def changes(self) -> tuple[Change, ...]:
        return self.migration.changes

    def __iter__(self) -> Iterator[list[str]]:
        return iter((self.missing_keys, self.unexpected_keys))

    def __getitem__(self, index: int) -> list[str]:
        return (self.missing_keys, self.unexpected_keys)[index]


def verdict_of(findings: tuple[Finding, ...]) -> Verdict:
    severities = {finding.severity for finding in findings}
    worst_first = Verdict.FAIL, Verdict.INCONCLUSIVE, Verdict.WARN
    return next((verdict for verdict in worst_first if verdict in severities), Verdict.PASS)


@dataclass(frozen=True)
class Check(Record):
    name: str
    # "passed", "failed" or "not run".
    status: str
    detail: str


@dataclass(frozen=True)
class LayerComparison(Record):
    """One call of a layer, against the same call in a reference."""

    # Empty for the model itself.
    name: str
    type: str
    # The largest difference in its outputs; infinite (null in JSON) if a shape differs or NaN appears.
    error: float
    # `error`, divided by the largest recorded magnitude.
    relative_error: float
    matches: bool


@dataclass(frozen=True)
class VerificationReport(Record):
    model: str
    checks: tuple[Check, ...]
    findings: tuple[Finding, ...]
    # What ran: `cpu`, real GPUs as `cuda:0`, and simulated ones as `sim:0`.
    devices: tuple[str, ...]
    # How the checkpoint was migrated in memory; None without one, or if it did not fit.
    migration: MigrationReport | None = None
    # In the order in which the layers returned. Empty unless the reference holds layers.
    layers: tuple[LayerComparison, ...] = ()

    _derived = ("verdict",)

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.findings)

    @property
    def exit_code(self) -> int:
        return {Verdict.FAIL: 1, Verdict.INCONCLUSIVE: 4}.get(self.verdict, 0)


@dataclass(frozen=True)
class RecordingReport(Record):
    source: str
    model: str
    destination: str
    # The versions that ran the model.
    torch: str
    python: str
    # The path of the state dict that was loaded.
    selected: str
    # The names of the inputs, the outputs and the inputs' gradients.
    arrays: tuple[str, ...]
    # How many calls of layers, and how many parameters' gradients, it holds.
    layers: int
    parameter_gradients: int

"""What the library returns, and what `--json` prints."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from enum import StrEnum
from typing import Any

from ckptcompat.core.text import printable, summarize_keys


class Grade(StrEnum):
    EXACT = "exact"
    ASSUMED = "assumed"
    LOSSY = "lossy"
    UNDECIDED = "undecided"


class Verdict(StrEnum):
    PASS = "pass"
    WARN = "warn"
    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"


# The checks that are about a model's code. All others are about its checkpoint.
REPLICATION_CHECKS = "replicas", "ddp"


class Record:
    _derived: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """The record as JSON values."""
        assert is_dataclass(self)
        names = (*(each.name for each in fields(self)), *self._derived)
        return {name: _to_json(getattr(self, name)) for name in names}


def _to_json(value: Any) -> Any:
    if isinstance(value, Record):
        return value.to_dict()
    if isinstance(value, list | tuple):
        return [_to_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value.value if isinstance(value, StrEnum) else value


@dataclass(frozen=True)
class Layout(Record):
    """How a training run spread a checkpoint over its ranks."""

    # In words, such as `DeepSpeed ZeRO stage 3`.
    name: str
    # None if the files do not show it.
    world_size: int | None = None
    missing_ranks: tuple[int, ...] = ()


@dataclass(frozen=True)
class Change(Record):
    """What one rule did, or left undecided, in one part of a checkpoint."""

    rule: str
    grade: Grade
    message: str
    # The dotted path of the dict that holds `keys`; empty for the root.
    path: str = ""
    # The names as the rule found them; for an addition, the new names.
    keys: tuple[str, ...] = ()
    # How to decide it, or to turn it off.
    hint: str = ""

    _derived = ("applied",)

    @property
    def applied(self) -> bool:
        return self.grade is not Grade.UNDECIDED

    def __str__(self) -> str:
        place = f" in {self.path}" if self.path else ""
        keys = f": {summarize_keys(self.keys)}" if self.keys else ""
        return printable(f"[{self.grade}] {self.rule}{place}: {self.message}{keys}. {self.hint}".rstrip())


@dataclass(frozen=True)
class Evidence(Record):
    """Something seen in a file that bounds its release. Bounds are inclusive; None is open."""

    seen: str
    earliest: str | None = None
    latest: str | None = None
    # Saving again renews the container but not the contents, so the two are dated apart.
    about: str = "container"


@dataclass(frozen=True)
class Origin(Record):
    """The range of releases that wrote the original file. Migrated files carry it along."""

    earliest: str | None
    latest: str | None
    evidence: tuple[Evidence, ...]
    # The rules that earlier migrations applied.
    rules: tuple[str, ...] = ()


@dataclass(frozen=True)
class Layer(Record):
    """A layer of a pickled or scripted model."""

    path: str
    type: str


@dataclass(frozen=True)
class EmbeddedSource(Record):
    """Code that a file carries as text."""

    name: str
    text: str


@dataclass(frozen=True)
class MigrationReport(Record):
    """What a file was, and what was or would be done to it."""

    source: str
    container: str
    tensors: int
    tensor_bytes: int
    origin: Origin
    to: str
    changes: tuple[Change, ...]
    # The path of the state dict that was fitted to the model, if there was a model.
    selected: str | None = None
    # The model's keys that the file does not fill, where that was allowed.
    missing_keys: tuple[str, ...] = ()
    # None unless a file was written.
    destination: str | None = None
    # Where the input is kept, if it was replaced.
    backup: str | None = None
    verification: VerificationReport | None = None
    # What a search found, as the text of a rule file.
    proposal: str | None = None
    # How the model was built, if the checkpoint had a say in that.
    built: str = ""

    _derived = ("needs_migration",)

    @property
    def needs_migration(self) -> bool:
        return any(change.applied for change in self.changes)


@dataclass(frozen=True)
class Finding(Record):
    """One fault, or one reason for doubt."""

    kind: str
    names: tuple[str, ...]
    message: str
    # The verdict that this finding alone would give.
    severity: Verdict = Verdict.FAIL
    # The line of the user's code, as `path:number`, where it is known.
    location: str | None = None
    fix: str = ""
    # The check of a verification that found it.
    check: str = field(default="", compare=False)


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


def with_fix(finding: Finding) -> str:
    """The finding as one text, for where there is no list of them."""
    return f"{finding.message}. {finding.fix}" if finding.fix else finding.message


def verdict_of(findings: Iterable[Finding]) -> Verdict:
    severities = {finding.severity for finding in findings}
    worst_first = Verdict.FAIL, Verdict.INCONCLUSIVE, Verdict.WARN
    return next((verdict for verdict in worst_first if verdict in severities), Verdict.PASS)


@dataclass(frozen=True)
class Check(Record):
    """How one check of a verification ended."""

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
    """What `verify` checked, and what it found."""

    model: str
    checks: tuple[Check, ...]
    findings: tuple[Finding, ...]
    # What ran: `cpu`, real GPUs as `cuda:0`, and simulated ones as `sim:0`.
    devices: tuple[str, ...]
    # How the checkpoint was migrated in memory; None without one, or if it did not fit.
    migration: MigrationReport | None = None
    # In the order in which the layers returned. Empty unless the reference holds layers.
    layers: tuple[LayerComparison, ...] = ()
    # If no input was given: the one that was worked out, as the options of these names take it.
    inputs: tuple[str, ...] = ()
    batch_dim: int | None = None

    # It is of the file that `migrate` wrote, and so has no `migration` of its own.
    is_of_output: bool = False

    _derived = ("verdict", "checkpoint_verdict", "replication_verdict")

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.findings)

    @property
    def checkpoint_verdict(self) -> Verdict | None:
        """Whether the checkpoint is right for this model, on one device. None if none was loaded."""
        is_refused = any(check.name == "weights" and check.status == "failed" for check in self.checks)
        found = verdict_of(finding for finding in self.findings if finding.check not in REPLICATION_CHECKS)
        return found if self.migration or self.is_of_output or is_refused else None

    @property
    def replication_verdict(self) -> Verdict | None:
        """Whether the model's code survives replication. None if that was not tried."""
        statuses = {check.status for check in self.checks if check.name in REPLICATION_CHECKS}
        findings = [finding for finding in self.findings if finding.check in REPLICATION_CHECKS]
        if "failed" in statuses:  # Also where nobody asked for replicas, and `verdict` only warns.
            return Verdict.FAIL
        return verdict_of(findings) if findings or "passed" in statuses else None

    @property
    def exit_code(self) -> int:
        return {Verdict.FAIL: 1, Verdict.INCONCLUSIVE: 4}.get(self.verdict, 0)


@dataclass(frozen=True)
class RecordingReport(Record):
    """What `record` wrote."""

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
    # The plain tensors of a pickled model that could not be restored, so that the model ran with its own.
    lost_attributes: tuple[str, ...] = ()
    # The rules and options that changed the weights first, since the model could not load them as they were.
    migrated: tuple[str, ...] = ()
    # How the model was built, if the checkpoint had a say in that, and what was assumed or differs from it.
    built: str = ""
    doubts: tuple[str, ...] = ()
    # If no input was given: the one that was worked out, as the option of this name takes it.
    inputs: tuple[str, ...] = ()

"""Collects the checks and findings of one verification. It travels from stage to stage."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ckptcompat.core.reports import (
    Check,
    Finding,
    LayerComparison,
    MigrationReport,
    Verdict,
    VerificationReport,
)
from ckptcompat.verification.check_table import BUILDING, CHECKS
from ckptcompat.verification.gpus.troubles import is_trouble
from ckptcompat.verification.guess import Guess

# These say that a check could not be made, which is more than a warning even where the check is advice.
_BREAKDOWNS = "crash", "timeout", "out-of-memory", "replicas-unavailable", "gpus-unavailable"

Gradients = Literal["all", "parameters", "none"]
# For each random fill of a build in turn: its shape and the generator's state after it, with which all that
# is drawn later stays the same. None for a fill that has to be made.
NeedlessFills = Sequence[tuple[tuple[int, ...], bytes] | None]


@dataclass
class ModelTraits:
    """What the run on one device found out, so that later stages need not."""

    gpus: int = 0
    # The model's code insists on CUDA, so even the run on one device is simulated.
    needs_gpu: bool = False
    # No simulated one will do, as for a kernel of its own.
    needs_real_gpu: bool = False
    # It raised on one device, for whatever reason.
    has_raised: bool = False
    trains: bool = False
    # What the model lets gradients be taken for.
    gradients: Gradients = "all"
    # In train mode it refuses an input that requires grad.
    trains_on_plain_inputs: bool = False
    # False if the backward pass works in train mode only.
    has_eval_backward: bool = True
    # The input, if it was worked out: in the first stage, or when the reference was recorded.
    guess: Guess | None = None
    is_guess_recorded: bool = False
    # Where random floats are drawn from, if the model does not take normal ones.
    input_range: tuple[float, float] | None = None
    # The highest value of each random integer input that feeds an embedding.
    index_limits: dict[str, int] | None = None
    # Set once a build without these fills has proved to differ from a full one in its weights alone.
    needless_fills: NeedlessFills = ()
    # The keys that the file lacks, and that the eval output of its own model does not use.
    idle_keys: tuple[str, ...] = ()
    # The text of each warning that the model has raised.
    warnings: set[str] = field(default_factory=set)


@dataclass
class ReportBuilder:
    model: str
    traits: ModelTraits = field(default_factory=ModelTraits)
    # To `verify`, an input or a limit may be a bad guess. In a strict verification they are requirements.
    is_strict: bool = False
    # The checks whose findings are only warnings.
    advisory: tuple[str, ...] = ()
    findings: list[Finding] = field(default_factory=list)
    devices: list[str] = field(default_factory=list)
    migration: MigrationReport | None = None
    layers: tuple[LayerComparison, ...] = ()
    # The checks that cleared the way for those that need them, and the checks that fail the model.
    cleared: set[str] = field(default_factory=set)
    fatal: set[str] = field(default_factory=set)
    # The check in progress, and whether a crash or a hang ended it.
    running: str = next(iter(CHECKS))
    broke_down: bool = False
    # The machine's first trouble in this stage.
    trouble: Finding | None = None
    # A rank ended its process on purpose, with its findings made.
    has_given_up: bool = False
    on_begin: Callable[[ReportBuilder], object] | None = None
    _checks: dict[str, Check] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"on_begin": None}

    def finished(self) -> VerificationReport:
        listed = (name for name, spec in CHECKS.items() if spec.is_always_listed)
        names = sorted({*listed, *self._checks}, key=[BUILDING, *CHECKS].index)
        checks = (
            self._checks.get(name, Check(name, "not run", "an earlier check stopped it")) for name in names
        )
        devices = tuple(dict.fromkeys(self.devices))
        report = VerificationReport(
            self.model, tuple(checks), tuple(self.findings), devices, self.migration, self.layers
        )
        if (guess := self.traits.guess) and guess.inputs and not self.traits.is_guess_recorded:
            return replace(report, inputs=guess.inputs, batch_dim=guess.batch_dim)
        return report

    def begin(self, check: str) -> None:
        self.running = check
        if self.on_begin:
            self.on_begin(self)

    def check(self, name: str) -> Check | None:
        return self._checks.get(name)

    def has_failed(self, check: str) -> bool:
        return check in self._checks and self._checks[check].status == "failed"

    def passed(self, check: str, detail: str) -> None:
        self._conclude(check, "passed", detail)

    def skipped(self, check: str, reason: str) -> None:
        self._conclude(check, "not run", reason)

    def add(self, check: str, finding: Finding, where: str = "") -> None:
        """Record a check's finding. A warning leaves its status as it is. `where` names the devices."""
        if (guess := self.traits.guess) and not is_trouble(finding):
            finding = guess.tempered(
                check or self.running, finding, is_recorded=self.traits.is_guess_recorded
            )
        severity = finding.severity
        if self.is_strict and severity is Verdict.INCONCLUSIVE and finding.kind == "model-error":
            severity = Verdict.FAIL
        if is_trouble(finding):
            self.trouble = self.trouble or finding
        if severity is not Verdict.WARN:
            status = "failed" if severity is Verdict.FAIL else "not run"
            self._conclude(check, status, f"{finding.kind.replace('-', ' ')} {where}".rstrip())
        if check in self.advisory and finding.kind not in _BREAKDOWNS:
            severity = Verdict.WARN
        if severity is Verdict.FAIL:
            self.fatal.add(check)
        if not any((known.kind, known.names) == (finding.kind, finding.names) for known in self.findings):
            self.findings.append(replace(finding, severity=severity, check=check or self.running))

    def retract(self, kind: str) -> str | None:
        """Drop the findings of a kind and what they concluded. Gives the check of the first."""
        checks = [finding.check for finding in self.findings if finding.kind == kind]
        self.findings = [finding for finding in self.findings if finding.kind != kind]
        self.fatal -= set(checks)
        self._checks = {name: check for name, check in self._checks.items() if name not in checks}
        return next(iter(checks), None)

    def failed(self, check: str, kind: str, names: Iterable[str], message: str, **more: Any) -> None:
        self.add(check, Finding(kind, tuple(names), message, **more))

    def undecided(self, check: str, kind: str, names: Iterable[str], message: str, **more: Any) -> None:
        self.failed(check, kind, names, message, severity=Verdict.INCONCLUSIVE, **more)

    def warn(self, kind: str, names: Iterable[str], message: str, **more: Any) -> None:
        self.failed("", kind, names, message, severity=Verdict.WARN, **more)

    def _conclude(self, check: str, status: str, detail: str) -> None:
        if not self.has_failed(check):
            self._checks[check] = Check(check, status, detail)

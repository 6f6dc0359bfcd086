"""Collects the checks and findings of one verification."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ckptcompat.reports import Check, Finding, Verdict

_ORDER = "weights", "forward", "backward", "reference", "replicas"


@dataclass
class Log:
    findings: list[Finding] = field(default_factory=list)
    _checks: dict[str, Check] = field(default_factory=dict)

    @property
    def checks(self) -> tuple[Check, ...]:
        return tuple(
            self._checks.get(name, Check(name, "not run", "an earlier check stopped it")) for name in _ORDER
        )

    def passed(self, check: str, detail: str) -> None:
        """A failure that is already logged stands."""
        if check not in self._checks or self._checks[check].status != "failed":
            self._checks[check] = Check(check, "passed", detail)

    def skipped(self, check: str, reason: str) -> None:
        self._checks[check] = Check(check, "not run", reason)

    def failed(self, check: str, kind: str, names: Iterable[str], message: str) -> None:
        self._checks[check] = Check(check, "failed", kind.replace("-", " "))
        self.findings.append(Finding(kind, tuple(names), message))

    def undecided(self, check: str, kind: str, names: Iterable[str], message: str) -> None:
        self.skipped(check, kind.replace("-", " "))
        self.findings.append(Finding(kind, tuple(names), message, Verdict.INCONCLUSIVE))

    def warn(self, kind: str, names: Iterable[str], message: str) -> None:
        self.findings.append(Finding(kind, tuple(names), message, Verdict.WARN))

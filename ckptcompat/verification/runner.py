"""The order of a verification's stages. Nothing here imports torch.

Each stage sees other devices, and a model's code may look at the devices as it is imported. So each stage
runs in a process of its own, whether `verify`, `migrate` or a zoo asks for it.
"""

import pkgutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckptcompat.core.options import spell
from ckptcompat.core.reports import Finding, Verdict, VerificationReport
from ckptcompat.core.text import count
from ckptcompat.models.sources.factory import name_of
from ckptcompat.verification.call import VerifyCall
from ckptcompat.verification.check_table import CHECKS
from ckptcompat.verification.packing import packed
from ckptcompat.verification.ranks import check_group_size, plan_ranks
from ckptcompat.verification.report_builder import ModelTraits, ReportBuilder
from ckptcompat.workers.jobs import Job, JobOutcome, Supervisor

_ONE_DEVICE = f"{__package__}.checks.single:check"
_WAITING = "timeout", "stopped"
# What the model's processes need. Importing it does not count against the time limit.
MODULES = tuple(target.partition(":")[0] for target in (_ONE_DEVICE, *(c.target for c in CHECKS.values())))


def run_verification(call: VerifyCall) -> VerificationReport:
    runner = Runner(call, Supervisor(call.timeout, MODULES))
    runner.run()
    return runner.report.finished()


class Runner:
    """Runs one verification. Whatever ends it, `report` holds what was found out until then."""

    def __init__(self, call: VerifyCall, supervisor: Supervisor, *, is_strict: bool = False) -> None:
        self.call, self.supervisor, self.is_strict = packed(call), supervisor, is_strict
        self.report = self._new_report(ModelTraits())

    def run(self) -> None:
        call = self.call
        check_group_size(call.ddp)
        self._stage(_ONE_DEVICE)
        if self.report.traits.needs_gpu:
            self.report = self._new_report(ModelTraits(self.report.traits.gpus, needs_gpu=True))
            self._stage(_ONE_DEVICE)
        if self.report.broke_down:
            return
        if (found := self.report.traits.gpus) < call.gpus_needed:
            message = f"this needs {count(call.gpus_needed, 'real GPU')}, and torch finds {found or 'none'}"
            fix = f"Run it on a machine that has them, or simulate them with {spell(devices='sim:2')}."
            self.report.undecided("replicas", "gpus-unavailable", [call.devices], message, fix=fix)
            return
        for is_simulated, indices in self._replica_devices():
            if self._begins("replicas"):
                self._stage(CHECKS["replicas"].target, is_simulated, indices)
        if self._begins("ddp"):
            self._ddp()

    def _new_report(self, traits: ModelTraits) -> ReportBuilder:
        # Under `auto` a fault on replicas lies in the model's code, and nobody asked for replicas.
        advisory = ("replicas",) if self.call.devices == "auto" else ()
        report = ReportBuilder(name_of(self.call.factory), traits, self.is_strict, advisory)
        for check in CHECKS.values():
            if reason := check.skipped_because(self.call):
                report.skipped(check.name, reason)
        return report

    def _begins(self, name: str) -> bool:
        """Begin a check, unless the call leaves it out or an earlier one stands in its way."""
        check, report = CHECKS[name], self.report
        if check.skipped_because(self.call) or check.needs not in report.cleared or report.broke_down:
            return False
        report.begin(name)
        return True

    def _stage(self, target: str, *arguments: Any) -> None:
        (outcome,) = self.supervisor.run(Job(_run_stage, (target, self.call, self.report, *arguments)))
        self.report = outcome.value or self.report
        if outcome.ending:
            self._blame(outcome, "the model's process")

    def _blame(self, outcome: JobOutcome, who: str) -> None:
        if outcome.error:
            raise outcome.error
        check = self.report.running
        self.report.add(check, breakdown(outcome, who, check, f"during the {check} check", self.call.timeout))
        self.report.broke_down = True

    def _replica_devices(self) -> list[tuple[bool, list[int]]]:
        """For each run on replicas, whether its GPUs are simulated, and their numbers."""
        call, found = self.call, self.report.traits.gpus
        if call.gpus:
            return [(False, call.gpus)]
        if call.devices.startswith("sim:"):
            return [(True, list(range(int(call.devices.removeprefix("sim:")))))]
        if found >= 2:
            return [(False, list(range(max(2, call.require_gpus))))]
        return [(True, [0, 1]), (False, [0, 0])] if found else [(True, [0, 1])]

    def _ddp(self) -> None:
        with tempfile.TemporaryDirectory(prefix="ckptcompat-", ignore_cleanup_errors=True) as folder:
            ranks = plan_ranks(self.call, self.report.traits.gpus, Path(folder))
            if self.report.traits.needs_gpu and ranks[0].gpu is None:
                message = "the model's code needs a real GPU for each rank"
                self.report.undecided("ddp", "gpus-unavailable", ["ddp"], message)
                return
            shared = CHECKS["ddp"].target, self.call, self.report
            outcomes = self.supervisor.run(
                *(
                    Job(_run_stage, (*shared, rank.number, rank.meeting, rank.gpu), rank.environment)
                    for rank in ranks
                )
            )
        if unfinished := [pair for pair in zip(ranks, outcomes, strict=True) if pair[1].ending]:
            # The other ranks only notice that one has gone, or wait for it.
            rank, outcome = min(
                unfinished, key=lambda pair: (pair[1].ending in _WAITING, not pair[1].location)
            )
            if outcome.ending == "stopped":
                outcome = replace(outcome, ending="timeout", cause="ran out of time")
            self._blame(outcome, f"rank {rank.number}")
        else:
            reports = [outcome.value for outcome in outcomes]
            self.report = max(reports, key=lambda report: (report.has_failed("ddp"), len(report.findings)))
            self.report.devices = [device for report in reports for device in report.devices]


def breakdown(outcome: JobOutcome, who: str, step: str, when: str, timeout: float | None) -> Finding:
    """The finding for a process that did not come back from a step."""
    fix = ""
    if outcome.ending == "timeout" and timeout:
        fix = f"If it is only slow, give it more than {spell(timeout=timeout)}."
    elif outcome.ending == "out-of-memory":
        fix = f"If it needs that much, raise {spell('memory')}."
    message = f"{who} {outcome.cause} {when}"
    return Finding(outcome.ending, (step,), message, Verdict.INCONCLUSIVE, outcome.location, fix)


def _run_stage(
    publish: Callable[[ReportBuilder], object],
    target: str,
    call: VerifyCall,
    report: ReportBuilder,
    *more: Any,
) -> ReportBuilder:
    report.on_begin = publish
    pkgutil.resolve_name(target)(call, report, *more)
    return report

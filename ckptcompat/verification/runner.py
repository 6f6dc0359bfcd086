"""The order of a verification's stages. Nothing here imports torch.

Each stage sees other devices, and a model's code may look at the devices as it is imported. So each stage
runs in a process of its own, whether `verify`, `migrate` or a zoo asks for it.
"""

import math
import pkgutil
import tempfile
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ckptcompat.core.options import spell
from ckptcompat.core.reports import Finding, Verdict, VerificationReport
from ckptcompat.core.text import count
from ckptcompat.models.sources.factory import name_of
from ckptcompat.verification.branching import with_libraries
from ckptcompat.verification.call import VerifyCall
from ckptcompat.verification.check_table import CHECKS
from ckptcompat.verification.gpu_variables import FULL_PRECISION, Environment, showing
from ckptcompat.verification.gpus.access import GpuAccess
from ckptcompat.verification.gpus.troubles import no_connection
from ckptcompat.verification.packing import packed
from ckptcompat.verification.ranks import check_group_size, gpus_for_ranks, plan_ranks, torchrun_size
from ckptcompat.verification.report_builder import ModelTraits, ReportBuilder
from ckptcompat.workers.jobs import Job, JobOutcome, Supervisor
from ckptcompat.workers.launching import Forker

_ONE_DEVICE = f"{__package__}.checks.single:check"
_WAITING = "timeout", "stopped"
# What the model's processes need. Importing it does not count against the time limit.
MODULES = tuple(target.partition(":")[0] for target in (_ONE_DEVICE, *(c.target for c in CHECKS.values())))


def run_verification(call: VerifyCall) -> VerificationReport:
    runner = Runner(call, Supervisor(call.timeout, MODULES))
    with with_libraries(call, runner.supervisor) as runner.server:
        runner.run()
    return runner.report.finished()


class Runner:
    """Runs one verification. Whatever ends it, `report` holds what was found out until then."""

    def __init__(self, call: VerifyCall, supervisor: Supervisor, *, is_strict: bool = False) -> None:
        self.call, self.supervisor, self.is_strict = packed(call), supervisor, is_strict
        self.report = self._new_report(ModelTraits())
        # Forks the stages that use no real GPU, with the model's libraries imported.
        self.server: Forker | None = None

    def run(self) -> None:
        call = self.call
        check_group_size(call.ddp)
        self._one_device()
        if self.report.broke_down:
            return
        if (found := self.report.traits.gpus) < call.gpus_needed:
            message = f"this needs {count(call.gpus_needed, 'real GPU')}, and torch finds {found or 'none'}"
            fix = f"Run it on a machine that has them, or simulate them with {spell(devices='sim:2')}."
            self.report.undecided("replicas", "gpus-unavailable", [call.devices], message, fix=fix)
            return
        self._replicas()
        if self._begins("ddp"):
            self._ddp()

    @cached_property
    def gpus(self) -> GpuAccess:
        """For after the first stage, which counts them."""
        return GpuAccess(self.call, self.report.traits.gpus, self.supervisor)

    @property
    def _are_gpus_optional(self) -> bool:
        """Whether nobody asked for real GPUs, and the model does without."""
        call = self.call
        return call.devices == "auto" and not call.require_gpus and not self.report.traits.needs_real_gpu

    def _one_device(self) -> None:
        """Try the CPU, a simulated GPU and a real one, until the model runs."""
        self._stage(_ONE_DEVICE, server=self.server)
        found = self.report.traits.gpus
        if self.report.traits.needs_gpu:
            self.report = self._new_report(ModelTraits(found, needs_gpu=True))
            self._stage(_ONE_DEVICE, environment=self._hiding(), server=self.server)
        earlier, indices = self.report, self.gpus.for_one_device
        if not (indices and _has_not_run(earlier)):
            return
        # Any error may come from a kernel that was handed CPU tensors, and so may a crash.
        self.report = self._new_report(ModelTraits(found, needs_gpu=True, needs_real_gpu=True))
        trouble = self._on_gpus(indices, partial(self._stage, _ONE_DEVICE, indices[0]))
        if not earlier.traits.needs_real_gpu:
            if trouble or self.report.broke_down or self.report.traits.has_raised:
                self.report = earlier
        elif trouble:
            self.report = earlier
            earlier.add(earlier.retract("gpus-unavailable") or "forward", trouble)

    def _replicas(self) -> None:
        """Simulated GPUs compare exactly and know which tensor strayed, so `auto` uses both kinds."""
        call, target = self.call, CHECKS["replicas"].target
        if not (call.gpus or self.report.traits.needs_real_gpu) and self._begins("replicas"):
            size = 2 if call.devices == "auto" else int(call.devices.removeprefix("sim:"))
            self._stage(target, True, list(range(size)), environment=self._hiding(), server=self.server)
        indices = self.gpus.for_replicas
        if not (indices and self._begins("replicas")):
            return
        if trouble := self._on_gpus(indices, partial(self._stage, target, False, indices)):
            self._note("replicas", trouble, "only simulated GPUs ran it" * self._are_gpus_optional)

    def _ddp(self) -> None:
        gpus, traits = gpus_for_ranks(self.call, self.report.traits.gpus), self.report.traits
        if traits.needs_gpu and not gpus:
            message = "the model's code needs a real GPU for each rank"
            self.report.undecided("ddp", "gpus-unavailable", ["ddp"], message)
        elif not gpus:
            self._ranks([], environment=self._hiding())
        elif torchrun_size():  # A rank that kept its GPU from the others would wait for them for ever.
            self._ranks(gpus, environment=FULL_PRECISION)
        elif trouble := self._on_gpus(gpus, partial(self._ranks, gpus)):
            has_time = self.supervisor.seconds < (self.supervisor.timeout or math.inf)
            has_other_way = self._are_gpus_optional and has_time and not traits.needs_gpu
            self._note("ddp", trouble, "the ranks ran on the CPU" * has_other_way)
            if has_other_way:
                self._ranks([], environment=self._hiding())

    def _on_gpus(self, indices: list[int], stage: Callable[..., None]) -> Finding | None:
        """Run a stage on real GPUs. If they have a trouble, nothing that it found counts."""
        before = self.report
        with self.gpus.reserved(indices) as environment:
            if trouble := self.gpus.trouble(indices, environment):
                return trouble
            self.report = deepcopy(replace(before, trouble=None))
            stage(environment=environment)
        if trouble := self.report.trouble:
            self.report = before
        return trouble

    def _note(self, check: str, trouble: Finding, instead: str) -> None:
        """Record a trouble of the GPUs. It is only a warning if something was done `instead`."""
        if instead:
            trouble = replace(trouble, severity=Verdict.WARN, message=f"{instead}, since {trouble.message}")
        self.report.add(check, trouble)

    def _hiding(self) -> Environment:
        """So that a stage runs just as on a machine without GPUs, and keeps off those of others."""
        return showing([]) if self.report.traits.gpus else {}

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

    def _stage(
        self,
        target: str,
        *arguments: Any,
        environment: Environment | None = None,
        server: Forker | None = None,
    ) -> None:
        job = Job(_run_stage, (target, self.call, self.report, *arguments), environment, server)
        (outcome,) = self.supervisor.run(job)
        self.report = outcome.value or self.report
        if outcome.ending:
            self._blame(outcome, "the model's process")

    def _blame(self, outcome: JobOutcome, who: str) -> None:
        if outcome.error:
            raise outcome.error
        check = self.report.running
        finding = breakdown(outcome, who, check, f"during the {check} check", self.call.timeout)
        self.report.add(check, replace(finding, severity=Verdict.FAIL) if self.is_strict else finding)
        # Running past a limit or dying is no trouble of the GPUs.
        self.report.broke_down, self.report.trouble = True, None

    def _ranks(self, gpus: list[int], *, environment: Environment) -> None:
        assert self.call.ddp is not None
        with tempfile.TemporaryDirectory(prefix="ckptcompat-", ignore_cleanup_errors=True) as folder:
            ranks = plan_ranks(self.call.ddp, gpus, Path(folder))
            # Without devices, so that a rank's report shows whether it has joined the others.
            shared = CHECKS["ddp"].target, self.call, replace(self.report, devices=[], trouble=None)
            server = None if gpus else self.server
            outcomes = self.supervisor.run(
                *(
                    Job(
                        _run_stage, (*shared, r.number, r.meeting, r.gpu), environment | r.environment, server
                    )
                    for r in ranks
                )
            )
        reports = [outcome.value for outcome in outcomes if outcome.value]
        unfinished = [pair for pair in zip(ranks, outcomes, strict=True) if pair[1].ending]
        if not unfinished or any(report.has_given_up for report in reports):
            devices = [device for report in (self.report, *reports) for device in report.devices]
            worst = max(reports, key=lambda r: (r.has_failed("ddp"), bool(r.trouble), len(r.findings)))
            self.report = replace(worst, devices=devices, has_given_up=False)
            return
        # The other ranks only notice that one has gone, or wait for it.
        rank, outcome = min(unfinished, key=lambda pair: (pair[1].ending in _WAITING, not pair[1].location))
        if outcome.ending == "stopped":
            outcome = replace(outcome, ending="timeout", cause="ran out of time")
        if gpus and not outcome.error and not any(report.devices for report in reports):
            self.report.add("ddp", no_connection("nccl", rank.number, f"it {outcome.cause} while joining"))
        else:
            self._blame(outcome, f"rank {rank.number}")


def _has_not_run(report: ReportBuilder) -> bool:
    """Whether the model raised or crashed on one device."""
    return report.traits.has_raised or any(finding.kind == "crash" for finding in report.findings)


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

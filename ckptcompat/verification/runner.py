"""The order of a verification's stages, and where they run. Nothing here imports torch.

A stage is a function of the request and the log. Each sees other devices, and a model's code may look at
the devices as it is imported, so each imports that code afresh.
"""

import pkgutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckptcompat.core.options import spell
from ckptcompat.core.reports import VerificationReport
from ckptcompat.core.text import count
from ckptcompat.models.sources.factory import name_of
from ckptcompat.verification.call import VerifyCall
from ckptcompat.verification.packing import packed
from ckptcompat.verification.replicas.ranks import check_group_size, plan_ranks
from ckptcompat.verification.report_builder import ModelTraits, ReportBuilder
from ckptcompat.workers.jobs import Call, Outcome, run_jobs

_SINGLE = "ckptcompat.verification.checks.single:check"
_REPLICAS = "ckptcompat.verification.replicas.checks:check"
_DDP = "ckptcompat.verification.replicas.ddp:check"
_RUN_STAGE = f"{__name__}:run_stage"


def verify_apart(request: VerifyCall) -> VerificationReport:
    """Each stage runs in a process of its own."""
    return _Apart(packed(request)).run()


def verify_here(
    request: VerifyCall, on_check: Callable[[str, VerificationReport], object] | None = None
) -> VerificationReport:
    """For a process that is already isolated: only the ranks of `ddp` run elsewhere.

    The caller deals with hangs and crashes, and `timeout` holds for those ranks alone. To that end
    `on_check` is told the name of each check as it begins, and the report so far. Random seeds are reset.
    """
    return _Here(request, on_check).run()


def run_stage(
    publish: Callable[[ReportBuilder], object],
    stage: str,
    request: VerifyCall,
    log: ReportBuilder,
    *arguments: Any,
) -> ReportBuilder:
    log.on_begin = publish
    pkgutil.resolve_name(stage)(request, log, *arguments)
    return log


class _Apart:
    def __init__(self, request: VerifyCall) -> None:
        self.request, self.seconds_left = request, request.timeout
        self.log = ReportBuilder(name_of(request.factory))

    def run(self) -> VerificationReport:
        check_group_size(self.request.ddp)
        self.stage(_SINGLE)
        if self.log.facts.needs_gpu:
            self.log = ReportBuilder(self.log.model, facts=ModelTraits(self.log.facts.gpus, needs_gpu=True))
            self.stage(_SINGLE)
        if self.request.reference is None:
            self.log.skipped("reference", "none was given, so equality with the original was not checked")
        has_devices = self._has_devices()
        if self.request.devices == "cpu":
            self.log.skipped("replicas", f"{spell(devices='cpu')} runs no replica")
        elif has_devices and self.log.facts.runs:
            self._replicas()
        if self.request.ddp is None:
            self.log.skipped("ddp", f"not asked for; {spell(ddp=2)} runs it")
        elif has_devices and self.log.facts.runs:
            self._ddp()
        return self.log.report()

    def stage(self, stage: str, *arguments: Any) -> None:
        call = Call(_RUN_STAGE, (stage, self.request, self.log, *arguments))
        (outcome,) = self._jobs([call])
        self.log = outcome.value or self.log
        if outcome.ending:
            self._blame(outcome, "the model's process")

    def _jobs(self, calls: list[Call]) -> list[Outcome]:
        outcomes = run_jobs(calls, self.seconds_left)
        if self.seconds_left is not None:
            self.seconds_left = max(self.seconds_left - max(outcome.seconds for outcome in outcomes), 0.01)
        return outcomes

    def _blame(self, outcome: Outcome, who: str) -> None:
        check = self.log.running
        message = f"{who} {outcome.cause} during the {check} check"
        if outcome.ending == "timeout":
            fix = f"If it is only slow, give it more than {spell(timeout=self.request.timeout)}."
            self.log.undecided(check, "timeout", [check], message, location=outcome.location, fix=fix)
        else:
            self.log.undecided(check, "crash", [check], message, location=outcome.location)
        self.log.facts.runs = False

    def _has_devices(self) -> bool:
        found, needed = (
            self.log.facts.gpus,
            max(self.request.require_gpus, max(self.request.gpus, default=-1) + 1),
        )
        if found < needed:
            message = f"this needs {count(needed, 'real GPU')}, and torch finds {found or 'none'}"
            fix = f"Run it on a machine that has them, or simulate them with {spell(devices='sim:2')}."
            self.log.undecided("replicas", "gpus-unavailable", [self.request.devices], message, fix=fix)
        return found >= needed

    def _replicas(self) -> None:
        request, gpus, start = self.request, self.log.facts.gpus, len(self.log.findings)
        if request.gpus:
            plans = [(False, request.gpus)]
        elif request.devices != "auto":
            plans = [(True, list(range(int(request.devices.removeprefix("sim:")))))]
        elif gpus >= 2:
            plans = [(False, list(range(max(2, request.require_gpus))))]
        else:
            plans = [(True, [0, 1]), *[(False, [0, 0])] * gpus]
        for is_simulated, indices in plans:
            if self.log.facts.runs:
                self.log.begin("replicas")
                self.stage(_REPLICAS, is_simulated, indices)
        if request.devices == "auto":  # Such a fault lies in the model's code, and nobody asked for replicas.
            self.log.soften(start)

    def _ddp(self) -> None:
        self.log.begin("ddp")
        request = packed(self.request)
        with tempfile.TemporaryDirectory(prefix="ckptcompat-", ignore_cleanup_errors=True) as folder:
            ranks = plan_ranks(request, self.log.facts.gpus, Path(folder))
            if self.log.facts.needs_gpu and ranks[0].gpu is None:
                self.log.undecided(
                    "ddp", "gpus-unavailable", ["ddp"], "the model's code needs a real GPU for each rank"
                )
                return
            outcomes = self._jobs(
                [
                    Call(
                        _RUN_STAGE,
                        (_DDP, request, self.log, rank.number, rank.meeting, rank.gpu),
                        rank.environment,
                    )
                    for rank in ranks
                ]
            )
        # The other ranks only notice that one has gone, or wait for it.
        unfinished = [
            (rank, outcome) for rank, outcome in zip(ranks, outcomes, strict=True) if outcome.ending
        ]
        if unfinished:
            rank, outcome = min(
                unfinished, key=lambda pair: (pair[1].ending != "crash", not pair[1].location)
            )
            if outcome.ending == "stopped":
                outcome = replace(outcome, ending="timeout", cause="ran out of time")
            self._blame(outcome, f"rank {rank.number}")
            return
        logs = [outcome.value for outcome in outcomes]
        self.log = max(logs, key=lambda log: (log.has_failed("ddp"), len(log.findings)))
        self.log.devices = [device for log in logs for device in log.devices]


class _Here(_Apart):
    def __init__(
        self, request: VerifyCall, on_check: Callable[[str, VerificationReport], object] | None
    ) -> None:
        super().__init__(request)
        self.on_check = on_check

    def stage(self, stage: str, *arguments: Any) -> None:
        with _forgetting_imports(self.request.factory):
            run_stage(self._announce, stage, self.request, self.log, *arguments)

    def _announce(self, log: ReportBuilder) -> None:
        if self.on_check:
            self.on_check(log.running, log.report())


@contextmanager
def _forgetting_imports(factory: object) -> Iterator[None]:
    """Of the model's own modules only. Installed packages may not bear being imported twice."""
    from ckptcompat.models.sources.factory import folder_of
    from ckptcompat.workers.locations import is_users

    known = set(sys.modules)
    try:
        yield
    finally:
        for name in sys.modules.keys() - known if isinstance(factory, str) else ():
            file = str(getattr(sys.modules[name], "__dict__", {}).get("__file__"))
            is_own = file.endswith(".py") and is_users(file) and "-packages" not in file
            if is_own and Path(file).resolve().is_relative_to(folder_of(str(factory))):
                del sys.modules[name]

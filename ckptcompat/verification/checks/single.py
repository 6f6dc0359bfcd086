"""The first stage: the checks on one device."""

import pkgutil
import re

import torch

from ckptcompat.core.errors import UsageError
from ckptcompat.core.text import describe_exception
from ckptcompat.verification.call import VerifyCall
from ckptcompat.verification.check_table import CHECKS
from ckptcompat.verification.model_under_test import ModelUnderTest
from ckptcompat.verification.report_builder import ReportBuilder
from ckptcompat.verification.simulation import hidden_gpus, simulated_gpus
from ckptcompat.verification.simulation.self_test import require_working

_WANTS_CUDA = re.compile(r"cuda|nvidia", re.IGNORECASE)


def check(request: VerifyCall, log: ReportBuilder) -> None:
    """On the CPU. If the model's code insists on CUDA, it asks to be run again on a simulated GPU."""
    is_simulated = log.facts.needs_gpu
    log.facts.gpus = torch.cuda.device_count()
    if is_simulated and not _can_simulate(log):
        return
    log.devices.append("sim:0" if is_simulated else "cpu")
    with simulated_gpus(1, request.package) if is_simulated else hidden_gpus() as machine:
        subject = ModelUnderTest(request, log.facts, "cuda:0" if is_simulated else "cpu", machine)
        try:
            with subject.running():
                _run(subject, log)
        except UsageError as error:
            if is_simulated or not _WANTS_CUDA.search(str(error.__cause__)):
                raise
            log.facts.needs_gpu = True
    errors = (finding.message for finding in log.findings if finding.kind == "model-error")
    log.facts.needs_gpu |= any(map(_WANTS_CUDA.search, errors))


def _can_simulate(log: ReportBuilder) -> bool:
    try:
        with simulated_gpus(2):
            require_working()
    except Exception as error:
        message = f"the model's code needs a GPU, and none can be simulated with torch {torch.__version__}"
        fix = "Let the model take its device from its input."
        log.undecided(
            "forward", "replicas-unavailable", ["sim:0"], f"{message}: {describe_exception(error)}", fix=fix
        )
        return False
    return True


def _run(subject: ModelUnderTest, log: ReportBuilder) -> None:
    """Run each check on one device whose way the earlier ones have cleared."""
    results: dict[str | None, object] = {None: None}
    for spec in CHECKS.values():
        if spec.is_on_one_device and spec.needs in results and not spec.skipped_because(subject.request):
            log.begin(spec.name)
            result = pkgutil.resolve_name(spec.target)(subject, log, results[spec.needs])
            if result is not None:
                results[spec.name] = result
                log.cleared.add(spec.name)

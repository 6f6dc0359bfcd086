"""The first stage: the checks on one device."""

import pkgutil
from contextlib import ExitStack

import torch

from ckptcompat.core.errors import UsageError
from ckptcompat.core.text import describe_exception
from ckptcompat.verification.call import VerifyCall
from ckptcompat.verification.check_table import CHECKS
from ckptcompat.verification.model_under_test import WANTS_CUDA, ModelUnderTest, use_devices
from ckptcompat.verification.report_builder import ReportBuilder


def check(call: VerifyCall, report: ReportBuilder) -> None:
    """Run the checks on the CPU; or on a simulated GPU, if an earlier run found that the model needs one."""
    is_simulated = report.traits.needs_gpu
    report.traits.gpus = torch.cuda.device_count()
    with ExitStack() as stack:
        try:
            devices = stack.enter_context(
                use_devices([0] if is_simulated else [], is_simulated, call.package)
            )
        except Exception as error:
            cause = f"none can be simulated with torch {torch.__version__}: {describe_exception(error)}"
            message = f"the model's code needs a GPU, and {cause}"
            fix = "Let the model take its device from its input."
            report.undecided("forward", "replicas-unavailable", ["sim:0"], message, fix=fix)
            return
        report.devices.append("sim:0" if is_simulated else "cpu")
        tested = ModelUnderTest(call, report.traits, devices)
        try:
            with tested.running():
                _run(tested, report)
        except UsageError as error:
            if is_simulated or not WANTS_CUDA.search(str(error.__cause__)):
                raise
            report.traits.needs_gpu = True


def _run(tested: ModelUnderTest, report: ReportBuilder) -> None:
    """Run each check on one device whose way the earlier ones have cleared."""
    results: dict[str | None, object] = {None: None}
    for spec in CHECKS.values():
        if spec.is_on_one_device and spec.needs in results and not spec.skipped_because(tested.call):
            report.begin(spec.name)
            result = pkgutil.resolve_name(spec.target)(tested, report, results[spec.needs])
            if result is not None:
                results[spec.name] = result
                report.cleared.add(spec.name)

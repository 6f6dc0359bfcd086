"""The first stage: the checks on one device."""

import pkgutil
from contextlib import ExitStack

import torch

from ckptcompat.core.errors import CheckpointError, UsageError
from ckptcompat.core.options import spell
from ckptcompat.core.text import describe_exception
from ckptcompat.verification.call import VerifyCall
from ckptcompat.verification.check_table import CHECKS
from ckptcompat.verification.devices import exhausted_gpu
from ckptcompat.verification.gpus import troubles
from ckptcompat.verification.model_under_test import WANTS_CUDA, ModelUnderTest, use_devices
from ckptcompat.verification.report_builder import ReportBuilder
from ckptcompat.workers import locations


class _Watched(ModelUnderTest):
    """Keeps the first error that says that the model needs a real GPU."""

    for_want_of_gpu: BaseException | None = None

    def note_error(self, error: BaseException | None) -> None:
        super().note_error(error)
        if error and not isinstance(error, CheckpointError):
            self.traits.has_raised = True
            if troubles.wants_real_gpu(error):
                self.traits.needs_gpu, self.for_want_of_gpu = True, self.for_want_of_gpu or error


def check(call: VerifyCall, report: ReportBuilder, gpu: int | None = None) -> None:
    """Run the checks on a real `gpu`. Else on the CPU, or on a simulated GPU if the model needs one."""
    traits = report.traits
    if not traits.needs_gpu:
        traits.gpus = torch.cuda.device_count()
    is_simulated = traits.needs_gpu and gpu is None
    indices = [gpu or 0] if traits.needs_gpu else []
    with ExitStack() as stack:
        try:
            devices = stack.enter_context(use_devices(indices, is_simulated, call.package))
        except Exception as error:
            _report_no_device(report, gpu, error)
            return
        report.devices.append("sim:0" if is_simulated else devices.first)
        tested = _Watched(call, traits, devices)
        try:
            with tested.running():
                _run(tested, report)
        except UsageError as error:
            if not _may_lie_with_the_device(tested, error.__cause__, gpu):
                raise
    if gpu is not None:
        _conclude_on_real_gpu(report, gpu)
    elif is_simulated and tested.for_want_of_gpu:
        _ask_for_real_gpu(call, report, tested.for_want_of_gpu)


def _report_no_device(report: ReportBuilder, gpu: int | None, error: Exception) -> None:
    if gpu is not None:
        report.add("forward", troubles.unusable([gpu], describe_exception(error)))
        return
    cause = f"none can be simulated with torch {torch.__version__}: {describe_exception(error)}"
    message = f"the model's code needs a GPU, and {cause}"
    fix = "Let the model take its device from its input."
    report.undecided("forward", "replicas-unavailable", ["sim:0"], message, fix=fix)
    report.traits.has_raised = True


def _may_lie_with_the_device(tested: _Watched, error: BaseException | None, gpu: int | None) -> bool:
    """Whether the factory, the input function or the loss might get past this error on another device."""
    if gpu is not None:
        return bool(exhausted_gpu([gpu]))
    wants_any_gpu = not tested.devices.indices and bool(WANTS_CUDA.search(str(error)))
    tested.note_error(error)
    tested.traits.needs_gpu |= wants_any_gpu
    return wants_any_gpu or bool(tested.for_want_of_gpu)


def _conclude_on_real_gpu(report: ReportBuilder, gpu: int) -> None:
    if exhausted := exhausted_gpu([gpu]):
        report.add(report.running, troubles.out_of_memory(exhausted))
    elif (forward := report.check("forward")) and forward.status == "passed":
        report.passed("forward", f"{forward.detail}, on cuda:{gpu}, since it runs only on a real GPU")


def _ask_for_real_gpu(call: VerifyCall, report: ReportBuilder, error: BaseException) -> None:
    """Take back the blame for `error`. The runner goes on to a real GPU, if it may use one."""
    report.traits.needs_real_gpu = True
    step = report.retract("model-error") or report.retract("no-input") or report.running
    report.cleared.discard("backward")
    if not report.traits.gpus:
        lack, fix = "torch finds none", "Run it on a machine that has one."
    else:
        lack, fix = f"{spell(devices=call.devices)} gives it none", f"Give {spell(devices='auto')}."
    message = (
        f"the model needs a real GPU, and {lack}. On a simulated one it raised {describe_exception(error)}"
    )
    location = locations.of_error(error)
    report.undecided(step, "gpus-unavailable", [step], message, location=location, fix=fix)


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

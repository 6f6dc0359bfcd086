"""The first stage: the checks on one device."""

import re

import torch
from torch import nn

from ckptcompat.core.errors import IncompatibleError, PartialLoadError, UsageError
from ckptcompat.core.options import spell
from ckptcompat.core.text import describe_exception
from ckptcompat.verification.call import VerifyCall
from ckptcompat.verification.checks import forward_backward, resume, weights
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
    log.begin("weights")
    model = subject.build()
    _ = subject.given, subject.loss_function  # So that a mistake in them is told before any verdict.
    if subject.request.source is None:
        log.passed("weights", "no checkpoint was given, so these are the freshly built weights")
        log.skipped("resume", "no checkpoint was given")
    elif not _load(subject, model, log):
        return
    with subject.unobserved():
        weights.check_finite(model, log)
    if subject.given is None:
        fix = f"Give it one, such as {spell(inputs=['5x3x8x8'])}, or give {spell('reference')}."
        log.undecided(
            "forward", "no-input", ["forward"], "the model was not run, since it has no input", fix=fix
        )
        return
    forward_backward.check(subject, model, log)
    if log.facts.runs and subject.request.source is not None:
        log.begin("resume")
        resume.check(subject, log)


def _load(subject: ModelUnderTest, model: nn.Module, log: ReportBuilder) -> bool:
    try:
        prepared = subject.load(model)
    except IncompatibleError as error:
        for finding in error.findings:
            log.failed("weights", finding.kind, finding.names, finding.message)
        if not error.findings:
            log.failed("weights", "incompatible", [], error.cause)
        return False
    except PartialLoadError as error:
        log.failed("weights", "model-error", ["load_state_dict"], error.cause)
        return False
    with subject.unobserved():
        weights.check_loaded(model, prepared, log)
    for change in prepared.report.changes:
        if not change.applied:
            log.warn("undecided-change", change.keys, str(change))
    log.migration = prepared.report.migration
    return True

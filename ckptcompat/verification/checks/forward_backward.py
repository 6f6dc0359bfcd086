"""Runs a model forward and backward on one device."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from torch import nn

from ckptcompat.core.errors import CheckpointError
from ckptcompat.core.options import spell
from ckptcompat.core.reports import Finding, Verdict
from ckptcompat.core.text import count, describe_exception, summarize_keys
from ckptcompat.tensors.bridge import is_lazy
from ckptcompat.verification.checks.nan_sources import explain_non_finite, find_input_range
from ckptcompat.verification.gpus.troubles import wants_real_gpu
from ckptcompat.verification.guess import Guess, no_input
from ckptcompat.verification.guessing.search import work_out
from ckptcompat.verification.guessing.trials import Trials
from ckptcompat.verification.model_under_test import GRADIENT_REFUSED, WANTS_CUDA, ModelUnderTest
from ckptcompat.verification.out_of_memory import out_of_memory
from ckptcompat.verification.passes import MODEL_ERRORS, Pass, forward, non_finite, raised, with_nan
from ckptcompat.verification.reference import match
from ckptcompat.verification.replicas.diagnosis import lengths_on_gpu
from ckptcompat.verification.report_builder import Gradients, ReportBuilder
from ckptcompat.workers import locations


@dataclass(frozen=True)
class FirstPass:
    result: Pass
    # Its outputs are finite, but for masks.
    is_sound: bool


def check_forward(tested: ModelUnderTest, report: ReportBuilder, model: nn.Module) -> FirstPass | None:
    """Run the loaded model in eval mode, and return that pass if it gave any output."""
    if tested.given is None and not _work_out_input(tested, report, model):
        return None
    report.traits.gradients, result = _first_pass(tested, model)
    if isinstance(result, BaseException):
        if finding := out_of_memory("the forward pass", result, "forward"):
            report.add("forward", finding)
            return None
        if finding := lengths_on_gpu(result):  # The model insists on a GPU, so all its input went there.
            is_asked = tested.call.devices not in ("cpu", "auto")
            report.add("forward", finding if is_asked else replace(finding, severity=Verdict.INCONCLUSIVE))
            return None
        tested.note_error(result)
        if tested.traits.guess and not tested.reference:
            shown, cause = spell(inputs=list(tested.call.inputs)), describe_exception(result)
            message = f"no input was given, and on the guess {shown} the model raised {cause}"
            report.add("forward", no_input(message, locations.of_error(result)))
            return None
        if tested.reference:  # The original took this very input.
            severity, fix = Verdict.FAIL, match.explain_error(tested)
        else:
            severity, fix = Verdict.INCONCLUSIVE, f"Check the shape and dtype of {spell('inputs')}."
        report.add("forward", raised("the forward pass", result, "model-error", "forward", severity, fix))
        return None
    if not result.outputs:
        message = "the model returns no tensor, so there is nothing to check"
        report.undecided("forward", "no-output", ["forward"], message)
        return None
    if non_finite(result.outputs) and find_input_range(tested, report):
        result = tested.run()
    is_finite = not non_finite(result.outputs)
    is_sound = is_finite or explain_non_finite(tested, result, report, training=False)
    if is_sound:
        report.passed("forward", "finite in eval mode" if is_finite else "finite in eval mode but for masks")
    return FirstPass(result, is_sound)


def _work_out_input(tested: ModelUnderTest, report: ReportBuilder, model: nn.Module) -> bool:
    """Try inputs on other models than the one that the checks go on with."""

    def build() -> nn.Module:
        if not any(map(is_lazy, model.parameters())):
            return tested.fresh()
        lazy = tested.build()  # `fresh` would need the input to complete it.
        if tested.call.source is not None:
            tested.load(lazy)
        return lazy.to(tested.devices.first)

    def needs_other_device(error: BaseException) -> bool:
        is_wanted = wants_real_gpu(error) or (not tested.devices.indices and WANTS_CUDA.search(str(error)))
        if is_wanted:
            tested.note_error(error)
        return bool(is_wanted)

    if not any(map(is_lazy, model.parameters())):
        tested.fresh(model=model)  # So that later ones take its weights, and need no loading.
    report.traits.guess = Guess(batch_dim=tested.call.batch_dim)
    report.begin("forward")  # If a trial hangs or crashes, the caller knows by now that it was one.
    found = work_out(Trials(build, tested.devices.first, needs_other_device), tested.call.batch_dim)
    if isinstance(found, Finding):
        report.traits.has_raised = True
        report.add("forward", found)
        return False
    tested.take(found)
    return True


def _first_pass(tested: ModelUnderTest, model: nn.Module) -> tuple[Gradients, Pass | BaseException]:
    """Run with as many gradients as the model allows. Returns the last mode tried, and its pass or error."""
    modes: list[Gradients] = ["all", "parameters", "none"]
    if tested.reference:
        modes = ["all"] if tested.reference.input_grads else ["parameters", "none"]
    arguments = tested.arguments(model)
    for mode in modes:
        try:
            model = tested.fresh(model=model if mode == modes[0] else None)
            return mode, forward(model, arguments, mode, tested.devices.first)
        except MODEL_ERRORS as error:
            failure = error
            if GRADIENT_REFUSED not in str(error):
                break
    return mode, failure


def _can_train(tested: ModelUnderTest) -> bool:
    with suppress(*MODEL_ERRORS):
        return bool(tested.gradients(tested.run(training=True)))
    return False


def check_backward(tested: ModelUnderTest, report: ReportBuilder, first: FirstPass) -> Literal[True] | None:
    """Take gradients in eval and in train mode. True if that went well enough to go on."""
    if not first.is_sound:
        return None
    modes, reached = [], set[str]()
    for mode in ("eval", "train"):
        try:
            result = first.result if mode == "eval" else tested.run(training=True)
            gradients = tested.gradients(result)
        except MODEL_ERRORS as error:
            who = f"a pass in {mode} mode"
            if finding := out_of_memory(who, error, "backward"):
                report.add("backward", finding)
                return None
            if mode == "train":  # BatchNorm needs more than one row, and detection models need targets.
                report.add("backward", raised(who, error, "train-mode-error", "forward", Verdict.WARN))
                break
            if isinstance(error, CheckpointError):
                raise
            if _can_train(tested):
                report.traits.has_eval_backward = False
                fix = (
                    "Inference and training do without. A cache that is written in place is the usual cause."
                )
                who = "in eval mode only, the backward pass"
                report.add(
                    "backward", raised(who, error, "eval-backward-error", "backward", Verdict.WARN, fix)
                )
                continue
            tested.note_error(error)
            report.add("backward", raised(who, error, "model-error", "backward"))
            return None
        if mode == "train" and with_nan(result.outputs):
            explain_non_finite(tested, result, report, training=True)
            return None
        if broken := non_finite(gradients):
            if not report.traits.input_range and find_input_range(tested, report):
                return check_backward(tested, report, FirstPass(tested.run(), is_sound=True))
            message = f"in {mode} mode the gradient is not finite for {summarize_keys(broken)}"
            fix = "Look for a square root, norm, logarithm or division at zero."
            report.failed("backward", "non-finite-gradient", broken, message, fix=fix)
            return None
        report.traits.trains = mode == "train"
        if gradients:
            modes.append(mode)
            reached |= gradients.keys() & dict(result.model.named_parameters()).keys()
    if modes:
        parameters = count(len(reached), "parameter")
        report.passed("backward", f"finite gradients for {parameters} in {' and '.join(modes)} mode")
    else:
        report.skipped("backward", "no output has a gradient")
        message = "no output of the model has a gradient, so no backward pass ran"
        report.warn("no-gradient", ["backward"], message)
    return True

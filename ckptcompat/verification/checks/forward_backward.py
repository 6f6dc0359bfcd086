"""Runs a model forward and backward on one device."""

from dataclasses import dataclass
from typing import Literal

from torch import nn

from ckptcompat.core.errors import CheckpointError
from ckptcompat.core.options import spell
from ckptcompat.core.text import count, describe_exception, summarize_keys
from ckptcompat.verification.checks.nan_sources import explain_non_finite, find_input_range
from ckptcompat.verification.model_under_test import ModelUnderTest
from ckptcompat.verification.passes import MODEL_ERRORS, Pass, non_finite, with_nan
from ckptcompat.verification.reference import match
from ckptcompat.verification.report_builder import Gradients, ReportBuilder
from ckptcompat.workers import locations


@dataclass(frozen=True)
class FirstPass:
    model: nn.Module
    result: Pass
    # Its outputs are finite, but for masks.
    is_sound: bool


def check_forward(subject: ModelUnderTest, log: ReportBuilder, model: nn.Module) -> FirstPass | None:
    """Run the loaded model in eval mode, and return that pass if it gave any output."""
    if subject.given is None:
        fix = f"Give it one, such as {spell(inputs=['5x3x8x8'])}, or give {spell('reference')}."
        log.undecided(
            "forward", "no-input", ["forward"], "the model was not run, since it has no input", fix=fix
        )
        return None
    if not (found := _forward(subject, model, log)):
        return None
    model, result = found
    if not result.outputs:
        log.undecided(
            "forward", "no-output", ["forward"], "the model returns no tensor, so there is nothing to check"
        )
        return None
    if non_finite(result.outputs) and find_input_range(subject, log):
        model = subject.fresh()
        result = subject.forward(model, subject.arguments(model))
    is_sound = not non_finite(result.outputs) or explain_non_finite(subject, result, log, training=False)
    if is_sound:
        log.passed("forward", "finite in eval mode" + " but for masks" * bool(non_finite(result.outputs)))
    return FirstPass(model, result, is_sound)


def check_backward(subject: ModelUnderTest, log: ReportBuilder, first: FirstPass) -> Literal[True] | None:
    """Take gradients in eval and in train mode. True if that went well enough to go on."""
    return (first.is_sound and _backward(subject, first.model, first.result, log)) or None


def _forward(subject: ModelUnderTest, model: nn.Module, log: ReportBuilder) -> tuple[nn.Module, Pass] | None:
    """With as many gradients as the model allows: one that calls `.numpy()` on a tensor allows it none."""
    attempts: list[Gradients] = ["all", "parameters", "none"]
    if subject.reference:
        attempts = attempts[:1] if subject.reference.input_grads else attempts[1:]
    arguments = subject.arguments(model)
    for log.facts.gradients in attempts:
        try:
            model = subject.fresh(model=model if log.facts.gradients == attempts[0] else None)
            return model, subject.forward(model, arguments)
        except MODEL_ERRORS as error:
            failure = error
            if "grad" not in str(error):
                break
    message, location = f"the forward pass raised {describe_exception(failure)}", locations.of_error(failure)
    if subject.reference:  # The original took this very input.
        fix = match.explain_error(subject)
        log.failed("forward", "model-error", ["forward"], message, location=location, fix=fix)
    else:
        fix = f"Check the shape and dtype of {spell('inputs')}."
        log.undecided("forward", "model-error", ["forward"], message, location=location, fix=fix)
    return None


def _backward(subject: ModelUnderTest, model: nn.Module, result: Pass, log: ReportBuilder) -> bool:
    modes, reached = [], set[str]()
    for mode in ("eval", "train"):
        try:
            if mode == "train":
                model = subject.fresh(training=True)
                result = subject.forward(model, subject.arguments(model))
            gradients = result.backward(subject.loss(result), [model]) if result.is_differentiable else {}
        except MODEL_ERRORS as error:
            if mode == "eval" and isinstance(error, CheckpointError):
                raise
            message, location = (
                f"a pass in {mode} mode raised {describe_exception(error)}",
                locations.of_error(error),
            )
            if mode == "eval":
                log.failed("backward", "model-error", ["backward"], message, location=location)
                return False
            # BatchNorm needs more than one row, and detection models need targets.
            log.warn("train-mode-error", ["forward"], message, location=location)
            break
        if mode == "train" and with_nan(result.outputs):
            explain_non_finite(subject, result, log, training=True)
            return False
        if broken := non_finite(gradients):
            if not log.facts.input_range and find_input_range(subject, log):
                model = subject.fresh()
                return _backward(subject, model, subject.forward(model, subject.arguments(model)), log)
            message = f"in {mode} mode the gradient is not finite for {summarize_keys(broken)}"
            fix = "Look for a square root, norm, logarithm or division at zero."
            log.failed("backward", "non-finite-gradient", broken, message, fix=fix)
            return False
        log.facts.trains = mode == "train"
        if gradients:
            modes.append(mode)
            reached |= gradients.keys() & dict(model.named_parameters()).keys()
    if modes:
        log.passed(
            "backward",
            f"finite gradients for {count(len(reached), 'parameter')} in {' and '.join(modes)} mode",
        )
    else:
        log.skipped("backward", "no output has a gradient")
        log.warn(
            "no-gradient", ["backward"], "no output of the model has a gradient, so no backward pass ran"
        )
    return True

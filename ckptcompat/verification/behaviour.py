"""Runs a model and judges what it computes."""

from typing import Any

import torch
from torch import nn

from ckptcompat.text import count, describe_exception, summarize_keys
from ckptcompat.verification.inputs import floating_dtype
from ckptcompat.verification.log import Log
from ckptcompat.verification.passes import Pass, non_finite
from ckptcompat.verification.reference import Reference, compare

_MODEL_ERRORS = Exception, SystemExit


def reference_input(reference: Reference, model: nn.Module) -> torch.Tensor:
    # NumPy makes float64 unless told otherwise.
    return (
        reference.input.to(floating_dtype(model)) if reference.input.is_floating_point() else reference.input
    )


def check_forward(
    model: nn.Module, arguments: list[Any], reference: Reference | None, log: Log
) -> Pass | None:
    try:
        model.eval()
        result = Pass.forward(model, arguments)
    except _MODEL_ERRORS as error:
        message = f"the forward pass raised {describe_exception(error)}"
        if reference:  # The original took this very input.
            log.failed("forward", "model-error", ["forward"], message)
        else:
            log.undecided(
                "forward", "model-error", ["forward"], f"{message}. Check the shape and dtype of --input"
            )
        return None
    if not result.outputs:
        log.undecided(
            "forward", "no-output", ["forward"], "the model returns no tensor, so there is nothing to check"
        )
        return None
    # Masked logits may be infinite, and the comparison holds them to the reference.
    is_masked = reference is not None and bool(reference.output.isinf().any())
    broken = [
        name for name in non_finite(result.outputs) if not is_masked or result.outputs[name].isnan().any()
    ]
    if broken:
        log.failed(
            "forward", "non-finite-output", broken, f"there is NaN or an infinity in {summarize_keys(broken)}"
        )
    log.passed("forward", "finite in eval mode")
    return result


def check_reference(
    model: nn.Module,
    result: Pass,
    reference: Reference,
    tolerances: tuple[float | None, float | None],
    log: Log,
) -> None:
    if len(result.outputs) > 1:
        message = f"the reference holds one output and the model gives {len(result.outputs)}"
        log.undecided(
            "reference", "several-outputs", result.outputs, f"{message}. Wrap it to return that one"
        )
        return
    pairs = {"output": (*result.outputs.values(), reference.output)}
    if reference.input_grad is not None:
        try:
            gradients = result.backward(model, of_sum=True) if result.is_differentiable else {}
        except _MODEL_ERRORS as error:
            log.failed(
                "reference",
                "model-error",
                ["backward"],
                f"the backward pass raised {describe_exception(error)}",
            )
            return
        pairs["input_grad"] = gradients.get("input", torch.zeros(reference.input.shape)), reference.input_grad

    summaries = []
    for name, (actual, recorded) in pairs.items():
        comparison = compare(actual, recorded, *tolerances)
        summaries.append(f"{name} {comparison.summary}")
        if not comparison.matches:
            log.failed("reference", "reference-mismatch", [name], f"against the reference, {summaries[-1]}")
        elif comparison.is_vacuous and name == "output":
            log.warn(
                "weak-reference",
                [name],
                "the recorded output is so small that zeros would match it. Lower --atol",
            )
    log.passed("reference", "; ".join(summaries))


def check_backward(model: nn.Module, arguments: list[Any], log: Log) -> None:
    modes, reached = [], set()
    # Training comes last, because it moves running statistics.
    for mode in ("eval", "train"):
        try:
            model.train(mode == "train")
            result = Pass.forward(model, arguments)
            gradients = result.backward(model) if result.is_differentiable else {}
        except _MODEL_ERRORS as error:
            message = f"a pass in {mode} mode raised {describe_exception(error)}"
            if mode == "eval":
                log.failed("backward", "model-error", ["backward"], message)
                return
            # BatchNorm needs more than one row, and detection models need targets.
            log.warn("train-mode-error", ["forward"], message)
            continue
        if broken := non_finite(gradients):
            message = f"in {mode} mode the gradient is not finite for {summarize_keys(broken)}"
            log.failed("backward", "non-finite-gradient", broken, message)
            return
        if mode == "train" and (
            broken := [name for name, output in result.outputs.items() if output.isnan().any()]
        ):
            log.failed(
                "forward",
                "non-finite-output",
                broken,
                f"in train mode there is NaN in {summarize_keys(broken)}",
            )
        if gradients:
            modes.append(mode)
            reached |= gradients.keys() - result.inputs.keys()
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

"""What runs under DataParallel, but not as the model's author would expect."""

from collections.abc import Iterator
from contextlib import suppress

from torch import nn

from ckptcompat.core.reports import Finding, Verdict
from ckptcompat.core.text import summarize_keys
from ckptcompat.verification import attributes
from ckptcompat.verification.model_under_test import ZERO_GRAD_WARNING
from ckptcompat.verification.passes import MODEL_ERRORS, forward
from ckptcompat.verification.replicas.runs import ReplicaRuns, RunResult
from ckptcompat.verification.report_builder import ModelTraits


def scalars(alone: RunResult) -> Iterator[Finding]:
    if names := tuple(name for name, output in alone.outputs.items() if not output.dim()):
        message = f"{summarize_keys(names)} is one number, and comes back as one for each replica"
        fix = "Average them before backward, weighted by their rows; or return a value for each row."
        yield Finding("scalar-output", names, message, Verdict.WARN, fix=fix)


def unused_parameters(model: nn.Module) -> Iterator[Finding]:
    """Warn of parameters that a backward pass on one device left without a gradient, not even zeros."""
    if names := tuple(name for name, p in model.named_parameters() if p.requires_grad and p.grad is None):
        message = (
            f"the loss does not depend on {summarize_keys(names)}. DataParallel turns such a gradient from "
            "None into zeros, so weight decay and momentum move it, and DistributedDataParallel raises"
        )
        fix = (
            "Remove or freeze it; or call ckptcompat.keep_unused_gradients_none(model) for DataParallel, "
            "and pass find_unused_parameters=True to DistributedDataParallel."
        )
        yield Finding("unused-parameter", names, message, Verdict.WARN, fix=fix)


def lost_state(runs: ReplicaRuns, alone: RunResult, split: RunResult) -> Iterator[Finding]:
    """Warn of what forward changes in the model on one device, but not under DataParallel."""
    if not (lost := alone.changed - split.changed):
        return
    # What another batch of the same shape leaves as it is is a cache, which replicas merely fill again.
    # A flag is not: it stops something from being done twice.
    before = attributes.snapshot(alone.model)
    flags = {name for name, value in before.items() if isinstance(value, bool)}
    other = runs.arguments.take([0, *range(runs.arguments.rows(runs.dim) - 1)], runs.dim)
    with suppress(*MODEL_ERRORS):
        forward(alone.model, other, "none", runs.devices.first)
        lost &= attributes.changed(before, alone.model) | flags
    if names := tuple(sorted(lost)):
        message = f"forward assigns to {summarize_keys(names)}, which changes only a short-lived replica"
        fix = "Return the value, or keep it in a buffer and update that in place."
        yield Finding("state-lost", names, message, Verdict.WARN, fix=fix)


def zero_grad(traits: ModelTraits) -> Iterator[Finding]:
    if any(text.startswith(ZERO_GRAD_WARNING) for text in traits.warnings):
        message = "forward calls zero_grad(), which does nothing in a replica"
        fix = "Call it on the optimizer."
        yield Finding("zero-grad-in-forward", ("zero_grad",), message, Verdict.WARN, fix=fix)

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
from ckptcompat.verification.replicas.scratch import watching_uses
from ckptcompat.verification.report_builder import ModelTraits

_ZEROS = "from None into zeros, so weight decay and momentum move it, and DistributedDataParallel raises"
_KEEP_NONE = (
    "ckptcompat.keep_unused_gradients_none(model) for DataParallel, "
    "and pass find_unused_parameters=True to DistributedDataParallel."
)


def scalars(alone: RunResult) -> Iterator[Finding]:
    if names := tuple(name for name, output in alone.outputs.items() if not output.dim()):
        message = f"{summarize_keys(names)} is one number, and comes back as one for each replica"
        fix = "Average them before backward, weighted by their rows; or return a value for each row."
        yield Finding("scalar-output", names, message, Verdict.WARN, fix=fix)


def without_gradient(model: nn.Module) -> list[str]:
    return [name for name, p in model.named_parameters() if p.requires_grad and p.grad is None]


def unused_parameters(model: nn.Module) -> Iterator[Finding]:
    """Warn of what the last backward pass did not reach, where no other step can be tried."""
    if names := without_gradient(model):
        yield unused(names)


def unused(names: list[str]) -> Finding:
    message = (
        f"the loss does not depend on {summarize_keys(names)}. DataParallel turns such a gradient {_ZEROS}"
    )
    fix = f"If no step ever trains it, freeze it with requires_grad_(False). Otherwise call {_KEEP_NONE}"
    return Finding("unused-parameter", tuple(names), message, Verdict.WARN, fix=fix)


def skipped(names: list[str]) -> Finding:
    message = (
        f"some steps skip {summarize_keys(names)}, by chance or for their input. "
        f"In those, DataParallel turns its gradient {_ZEROS}"
    )
    return Finding("skipped-parameter", tuple(names), message, Verdict.WARN, fix=f"Call {_KEEP_NONE}")


def lost_state(runs: ReplicaRuns, alone: RunResult, split: RunResult) -> Iterator[Finding]:
    """Warn of what forward changes in the model on one device, but not under DataParallel."""
    if not (lost := alone.changed - split.changed):
        return
    # What another batch of the same shape leaves as it is is a cache, which replicas merely fill again.
    # A flag is not: it stops something from being done twice.
    before = attributes.snapshot(alone.model)
    flags = {name for name, value in before.items() if isinstance(value, bool)}
    other = runs.arguments.take([0, *range(runs.arguments.rows(runs.dim) - 1)], runs.dim)
    with watching_uses(alone.model, lost) as uses, suppress(*MODEL_ERRORS):
        forward(alone.model, other, "none", runs.devices.first)
        lost -= {name for name, use in uses.items() if use.is_scratch}
        lost &= attributes.changed(before, alone.model) | flags
    if names := tuple(sorted(lost)):
        message = f"forward assigns to {summarize_keys(names)}, which changes only a short-lived replica"
        fix = "Return the value, or keep it in a buffer and update that in place."
        yield Finding("state-lost", names, message, Verdict.WARN, uses[names[0]].assigned_at, fix)


def zero_grad(traits: ModelTraits) -> Iterator[Finding]:
    if any(text.startswith(ZERO_GRAD_WARNING) for text in traits.warnings):
        message = "forward calls zero_grad(), which does nothing in a replica"
        fix = "Call it on the optimizer."
        yield Finding("zero-grad-in-forward", ("zero_grad",), message, Verdict.WARN, fix=fix)

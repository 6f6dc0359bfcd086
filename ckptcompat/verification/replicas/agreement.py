"""Whether replicas compute what one device does."""

from ckptcompat.verification.arguments import Tensors
from ckptcompat.verification.closeness import beyond_tolerance
from ckptcompat.verification.replicas.runs import ReplicaRuns, RunResult

# How far each output or gradient that differs is from the expected one, by its name.
Distances = dict[str, float]


def differences(
    runs: ReplicaRuns, actual: RunResult, expected: RunResult, is_strict: bool = False
) -> Distances:
    """The outputs that differ; or else the gradients, first of the first order and then of the second."""
    with runs.devices.paused():
        # A tie that rounding breaks the other way changes an index at will.
        floats = {name: t for name, t in expected.outputs.items() if t.is_floating_point() or t.is_complex()}
        outputs = floats if floats and not is_strict else expected.outputs
        if found := beyond_tolerance(actual.outputs, outputs, is_strict=is_strict):
            return found
        found = beyond_tolerance(
            actual.gradients, expected.gradients, are_gradients=True, is_strict=is_strict
        )
        if not found and actual.order == expected.order == 2:
            return beyond_tolerance(_both(actual), _both(expected), are_gradients=True)
        return found


def _both(run: RunResult) -> Tensors:
    """The gradients of both orders, so that the first gives a scale where the second is truly zero."""
    return run.gradients | {f"{name} (second order)": t for name, t in run.second_gradients.items()}


def per_replica(whole: RunResult, split: RunResult) -> list[str]:
    """The outputs that are one number for the batch, and so come back as one for each replica."""
    scalars = [name for name, output in whole.outputs.items() if output.numel() == 1]
    return [name for name in scalars if name in split.outputs and split.outputs[name].numel() > 1]

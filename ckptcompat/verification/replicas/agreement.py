"""Whether replicas compute what one device does."""

from collections.abc import Iterator
from functools import partial

import torch

from ckptcompat.core.options import spell
from ckptcompat.core.reports import Finding, Verdict
from ckptcompat.core.text import summarize_keys
from ckptcompat.verification.closeness import beyond_tolerance
from ckptcompat.verification.passes import MODEL_ERRORS, Pass
from ckptcompat.verification.replicas.runs import ReplicaRuns, RunResult, Tensors


def differences(
    runs: ReplicaRuns, actual: RunResult, expected: RunResult, *, is_strict: bool = False
) -> dict[str, float]:
    """The outputs that differ; or else the gradients, first of the first order and then of the second."""
    far = partial(beyond_tolerance, is_strict=is_strict)
    have_second = actual.second_gradients is not None and expected.second_gradients is not None
    with runs.subject.unobserved():
        # A tie that rounding breaks the other way changes an index at will.
        exact = {name: t for name, t in expected.outputs.items() if t.is_floating_point() or t.is_complex()}
        return (
            far(actual.outputs, exact if exact and not is_strict else expected.outputs)
            or far(actual.gradients, expected.gradients, are_gradients=True)
            or (beyond_tolerance(_both(actual), _both(expected), are_gradients=True) if have_second else {})
        )


def _both(run: RunResult) -> Tensors:
    """Together, so that the first order gives a scale where the second is truly zero."""
    return run.gradients | {f"{name} (second order)": t for name, t in (run.second_gradients or {}).items()}


def mismatch(found: dict[str, float], mode: str) -> Finding:
    what = "" if next(iter(found)).startswith("output") else "the gradient of "
    message = f"in {mode} mode, replicas give other values than one device for {what}{summarize_keys(found)}"
    fix = "In a replica, parameters() is empty and plain attributes still refer to the original model."
    return Finding("replica-mismatch", tuple(found), f"{message} ({_worst(found)})", fix=fix)


def per_replica(whole: RunResult, split: RunResult) -> list[str]:
    """The outputs that are one number for the batch, and so come back as one for each replica."""
    outputs = whole.outputs.items()
    return [
        name
        for name, t in outputs
        if t.numel() == 1 and name in split.outputs and split.outputs[name].numel() > 1
    ]


def explain_split(runs: ReplicaRuns, whole: RunResult, found: dict[str, float]) -> Finding:
    """The replicas are sound, and yet the chunks give another result than the whole batch."""
    if finding := wrong_dimension(runs, whole):
        return finding
    if reshaped := [
        name for name, distance in found.items() if distance == float("inf") and name in whole.outputs
    ]:
        message = f"{summarize_keys(reshaped)} is gathered along dimension {runs.dim}, not along its batch"
        fix = "Put the batch in that dimension of every output, as by transposing an RNN's hidden state."
        return Finding("output-not-batched", tuple(reshaped), message, fix=fix)
    message = (
        f"even in eval mode rows affect each other, so splitting the batch changes {summarize_keys(found)}"
    )
    fix = "Compute what spans the batch outside the replicas, or the number of GPUs will matter."
    return Finding("batch-dependent", tuple(found), f"{message} ({_worst(found)})", Verdict.WARN, fix=fix)


def wrong_dimension(runs: ReplicaRuns, whole: RunResult) -> Finding | None:
    """If splitting the batch dimension changes the result, and splitting another does not."""
    if whole.error or _splits(runs, whole, runs.dim):
        return None
    other = next((dim for dim in (0, 1) if dim != runs.dim and _splits(runs, whole, dim)), None)
    if other is None:
        return None
    layers = [
        name or type(layer).__name__
        for name, layer in whole.model.named_modules()
        if getattr(layer, "batch_first", None) is (other == 0)
    ]
    message = (
        f"splitting dimension {runs.dim} changes the result and splitting dimension {other} does not, "
        f"so the batch lies in dimension {other}" + (f" (see {summarize_keys(layers)})" if layers else "")
    )
    fix = f"Use DataParallel(model, dim={other}) and {spell(batch_dim=other)}, or change batch_first."
    return Finding("wrong-batch-dimension", tuple(layers or ["input"]), message, fix=fix)


def _splits(runs: ReplicaRuns, whole: RunResult, dim: int) -> bool:
    rows = runs.arguments.rows(dim)
    if rows < 2:
        return False
    halves = list(range(rows // 2)), list(range(rows // 2, rows))
    try:
        parts = [
            Pass.forward(
                runs.fresh(False), runs.arguments.take(half, dim), "none", runs.subject.device
            ).outputs
            for half in halves
        ]
    except MODEL_ERRORS:
        return False
    with runs.subject.unobserved():
        batched = {name: output for name, output in whole.outputs.items() if output.numel() > 1}
        return bool(batched) and all(
            any(not beyond_tolerance({name: joined}, {name: output}) for joined in _joinings(parts, name))
            for name, output in batched.items()
        )


def _joinings(parts: list[Tensors], name: str) -> Iterator[torch.Tensor]:
    if all(name in part for part in parts):
        first, second = (part[name] for part in parts)
        for dim in range(first.dim()) if first.dim() == second.dim() else ():
            if first.shape[:dim] == second.shape[:dim] and first.shape[dim + 1 :] == second.shape[dim + 1 :]:
                yield torch.cat([first, second], dim)


def _worst(found: dict[str, float]) -> str:
    worst = max(found.values())
    return "in shape or finiteness" if worst == float("inf") else f"by up to {100 * worst:.3g}%"

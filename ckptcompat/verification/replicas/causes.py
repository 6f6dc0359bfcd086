"""Why replicas gave other values than one device."""

import math
from collections.abc import Iterator

import torch

from ckptcompat.core.options import spell
from ckptcompat.core.reports import Finding, Verdict
from ckptcompat.core.text import summarize_keys
from ckptcompat.verification.arguments import Tensors
from ckptcompat.verification.closeness import beyond_tolerance
from ckptcompat.verification.passes import MODEL_ERRORS, forward
from ckptcompat.verification.replicas.agreement import Distances
from ckptcompat.verification.replicas.runs import ReplicaRuns, RunResult


def mismatch(found: Distances, mode: str) -> Finding:
    what = "" if next(iter(found)).startswith("output") else "the gradient of "
    message = f"in {mode} mode, replicas give other values than one device for {what}{summarize_keys(found)}"
    fix = "In a replica, parameters() is empty and plain attributes still refer to the original model."
    return Finding("replica-mismatch", tuple(found), f"{message} ({_worst(found)})", fix=fix)


def explain_split(runs: ReplicaRuns, whole: RunResult, found: Distances) -> Finding:
    """Say why the chunks give another result than the whole batch, although the replicas are sound."""
    if finding := wrong_dimension(runs, whole):
        return finding
    if reshaped := [name for name in found if found[name] == math.inf and name in whole.outputs]:
        message = f"{summarize_keys(reshaped)} is gathered along dimension {runs.dim}, not along its batch"
        fix = "Put the batch in that dimension of every output, as by transposing an RNN's hidden state."
        return Finding("output-not-batched", tuple(reshaped), message, fix=fix)
    changed = f"{summarize_keys(found)} ({_worst(found)})"
    message = f"even in eval mode rows affect each other, so splitting the batch changes {changed}"
    fix = "Compute what spans the batch outside the replicas, or the number of GPUs will matter."
    return Finding("batch-dependent", tuple(found), message, Verdict.WARN, fix=fix)


def wrong_dimension(runs: ReplicaRuns, whole: RunResult) -> Finding | None:
    """A finding if splitting the batch dimension changes the result, and splitting another does not."""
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
    """Whether the two halves of the input along `dim` give the outputs of the whole."""
    rows = runs.arguments.rows(dim)
    if rows < 2:
        return False
    halves = (runs.arguments.take(list(half), dim) for half in (range(rows // 2), range(rows // 2, rows)))
    try:
        parts = [forward(runs.fresh(False), half, "none", runs.devices.first).outputs for half in halves]
    except MODEL_ERRORS:
        return False
    with runs.devices.paused():
        batched = {name: output for name, output in whole.outputs.items() if output.numel() > 1}
        return bool(batched) and all(
            any(not beyond_tolerance({name: joined}, {name: output}) for joined in _joinings(parts, name))
            for name, output in batched.items()
        )


def _joinings(parts: list[Tensors], name: str) -> Iterator[torch.Tensor]:
    if all(name in part for part in parts):
        first, second = (part[name] for part in parts)
        for dim in range(min(first.dim(), second.dim())):
            if first.shape[:dim] == second.shape[:dim] and first.shape[dim + 1 :] == second.shape[dim + 1 :]:
                yield torch.cat([first, second], dim)


def _worst(found: Distances) -> str:
    worst = max(found.values())
    return "in shape or finiteness" if worst == math.inf else f"by up to {100 * worst:.3g}%"

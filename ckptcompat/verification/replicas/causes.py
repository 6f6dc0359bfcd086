"""Why replicas raised, or gave other values than one device. A suspicion is tried by running them again."""

import math
import traceback
from dataclasses import replace

from ckptcompat.core.reports import Finding, Verdict
from ckptcompat.core.text import describe_exception, summarize_keys
from ckptcompat.verification.out_of_memory import out_of_memory
from ckptcompat.verification.passes import raised
from ckptcompat.verification.replicas.agreement import Distances, differences
from ckptcompat.verification.replicas.diagnosis import compiled, diagnose
from ckptcompat.verification.replicas.gathering import ungatherable
from ckptcompat.verification.replicas.parameter_lists import parameters_listed
from ckptcompat.verification.replicas.runs import ReplicaRuns, RunResult
from ckptcompat.verification.replicas.splitting import misplaced_batch
from ckptcompat.workers import locations


def of_error(runs: ReplicaRuns, split: RunResult, whole: RunResult) -> Finding:
    """The finding for the error of a run on replicas. `whole` is the batch on one device, in eval mode."""
    error = split.error
    assert error is not None
    if finding := out_of_memory("a pass on replicas", error, split.phase):
        return finding
    if split.phase == "double backward":
        who = "on replicas only, a gradient penalty"
        return raised(who, error, "double-backward-error", "backward", Verdict.WARN)
    finding = compiled(whole.model, error) or diagnose(runs.tested, split, is_replicated=True)
    if finding.kind in ("replica-error", "created-on-cpu") and (listing := _lacks_parameters(runs, split)):
        return listing
    if finding.kind != "replica-error" and split.phase != "gather":
        return finding
    training, order = split.model.training, int(split.phase == "backward")
    if not runs.replicated(training, order=order, warmed=True).error:
        return _set_up_late(f"replicas raise {describe_exception(error)}", locations.of_error(error))
    if misplaced := misplaced_batch(runs, whole):
        return misplaced
    if finding.kind == "replica-error" and not runs.per_chunk(training, order=order).error:
        fix = (
            "Each chunk runs on one device. Look for what this line takes from its GPU or from shared state."
        )
        return replace(finding, fix=fix)
    return finding


def of_outputs(runs: ReplicaRuns, split: RunResult) -> list[Finding]:
    """The findings for what the replicas returned, if `gather` cannot put it together."""
    if findings := list(ungatherable(split.returned)):
        warm = runs.replicated(split.model.training, order=0, warmed=True)
        if not (warm.error or any(ungatherable(warm.returned))):
            return [_set_up_late(findings[0].message)]
    return findings


def _set_up_late(effect: str, location: str | None = None) -> Finding:
    message = (
        "the model's first call sets something up, such as hooks or rescaled weights, "
        f"and each replica does so again: {effect}"
    )
    fix = "Call the model once before you wrap it, in the mode that it will run in. Or set up in __init__."
    return Finding("set-up-in-forward", ("forward",), message, location=location, fix=fix)


def _lacks_parameters(runs: ReplicaRuns, split: RunResult) -> Finding | None:
    """A finding if the model lists its parameters, and this error goes away once replicas have them."""
    error = split.error
    assert error is not None
    with parameters_listed() as places:
        again = runs.replicated(split.model.training).error
    if not places or (
        type(again) is type(error) and again and locations.of_error(again) == locations.of_error(error)
    ):
        return None
    passed = {frame.f_code.co_filename + f":{line}" for frame, line in traceback.walk_tb(error.__traceback__)}
    place = next((place for place in places if passed.intersection(place)), places[0])
    message = f"parameters() is empty in a replica, so the model raised {describe_exception(error)}"
    fix = "Take the dtype or device from the input, or from a weight by its name."
    return _at(Finding("parameters-in-forward", ("parameters",), message, fix=fix), place)


def mismatch(runs: ReplicaRuns, found: Distances, training: bool, order: int) -> Finding:
    """Say why replicas give other values than the same chunks do on one device.

    `order` is that of the gradients that were compared.
    """
    mode, what = (
        "train" if training else "eval",
        "" if next(iter(found)).startswith("output") else "the gradient of ",
    )
    message = f"in {mode} mode, replicas give other values than one device for {what}{summarize_keys(found)}"
    message += f" ({_worst(found)})"
    order = order if what else 0
    with parameters_listed() as places:
        runs.replicated(training, order=order)
    if not places:
        warm = runs.replicated(training, order=order, warmed=True)
        if not (warm.error or differences(runs, warm, runs.per_chunk(training, order=order), is_strict=True)):
            return _set_up_late(message)
        fix = "Let forward depend neither on its GPU's number nor on state that another replica changes."
        return Finding("replica-mismatch", tuple(found), message, fix=fix)
    fix = "Reach each weight by its name, as self.fc.weight, or compute the term outside DataParallel."
    message += ": the model lists its parameters(), which is empty in a replica"
    return _at(Finding("replica-mismatch", tuple(found), message, fix=fix), places[0])


def _at(finding: Finding, place: list[str]) -> Finding:
    line, *callers = place
    message = finding.message + "".join(f"; forward gets there from {caller}" for caller in callers)
    fix = finding.fix
    if locations.is_installed(line):
        fix += " The line is a library's: override it in a subclass, or use DistributedDataParallel."
    return replace(finding, message=message, location=line, fix=fix)


def explain_split(runs: ReplicaRuns, whole: RunResult, found: Distances) -> Finding:
    """Say why the chunks give another result than the whole batch, although the replicas are sound."""
    if finding := misplaced_batch(runs, whole):
        return finding
    if reshaped := [name for name in found if found[name] == math.inf and name in whole.outputs]:
        message = f"{summarize_keys(reshaped)} comes back from replicas in another shape than from one device"
        fix = f"Put the batch in dimension {runs.dim} of every output."
        return Finding("output-not-batched", tuple(reshaped), message, fix=fix)
    changed = f"{summarize_keys(found)} ({_worst(found)})"
    message = f"even in eval mode rows affect each other, so splitting the batch changes {changed}"
    fix = "Compute what spans the batch outside the replicas, or the number of GPUs will matter."
    return Finding("batch-dependent", tuple(found), message, Verdict.WARN, fix=fix)


def _worst(found: Distances) -> str:
    worst = max(found.values())
    return "in shape or finiteness" if worst == math.inf else f"by up to {100 * worst:.3g}%"

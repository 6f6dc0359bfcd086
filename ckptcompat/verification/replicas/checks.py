"""The checks of a model under `nn.DataParallel`, in their order."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from ckptcompat.core.errors import CheckpointError
from ckptcompat.core.options import spell
from ckptcompat.core.reports import Finding, Verdict
from ckptcompat.core.text import describe_exception, summarize_keys
from ckptcompat.verification.passes import MODEL_ERRORS, non_finite, raised
from ckptcompat.verification.replicas import agreement, causes, sharing, warnings
from ckptcompat.verification.replicas.diagnosis import compiled, diagnose, ungatherable
from ckptcompat.verification.replicas.runs import ReplicaRuns, RunResult
from ckptcompat.workers import locations


class ReplicaChecks:
    def __init__(self, runs: ReplicaRuns) -> None:
        self.runs, self.tested, self.devices = runs, runs.tested, runs.devices
        # The modes in which values agreed, and remarks on what could not be compared.
        self.agreed: list[str] = []
        self.remarks: list[str] = []
        self.has_gradients = False

    def findings(self) -> list[Finding]:
        """The findings up to the first that is more than a warning, which later passes would only repeat."""
        found = []
        try:
            for finding in self._all():
                found.append(finding)
                if finding.severity is not Verdict.WARN:
                    break
        except MODEL_ERRORS as error:
            moving = f"moving the model raised {describe_exception(error)}"
            message = error.cause if isinstance(error, CheckpointError) else moving
            location = locations.of_error(error.__cause__ or error)
            found.append(Finding("model-error", ("replicas",), message, Verdict.INCONCLUSIVE, location))
        return found

    def summary(self) -> str:
        values = "outputs and gradients" if self.has_gradients else "outputs"
        agreed = f"{values} agree with one device in {' and '.join(self.agreed)} mode"
        return "; ".join([agreed if self.agreed else "the replicas ran", *self.remarks])

    def _all(self) -> Iterator[Finding]:
        """Make the checks in turn. It is resumed only after a warning, so each can rely on the last."""
        runs = self.runs
        whole = self._fill_batch()
        if whole.error and whole.phase != "double backward":
            yield diagnose(self.tested, whole, is_replicated=False)
        if runs.arguments.rows(runs.dim) < 2:
            message = f"the input has no two rows in dimension {runs.dim}, so there is nothing to split"
            fix = f"Give it five rows, or set {spell('batch_dim')}."
            yield Finding("batch-too-small", ("input",), message, Verdict.INCONCLUSIVE, fix=fix)
        split = runs.replicated(False, order=whole.order)
        yield from self._faults(split, whole)
        yield from self._compare_eval(whole, split)
        yield from self._faults(runs.replicated(False, order=0), whole)
        if self.tested.traits.trains:
            alone = runs.single_device(True)
            if alone.error:
                yield diagnose(self.tested, alone, is_replicated=False)
            split = runs.replicated(True)
            yield from self._faults(split, whole)
            yield from self._compare_per_chunk(split, training=True)
            yield from warnings.scalars(alone)
            if alone.gradients:
                yield from warnings.unused_parameters(alone.model)
            yield from warnings.lost_state(runs, alone, split)
        else:
            self.remarks.append("train mode was not tried")
        yield from warnings.zero_grad(self.tested.traits)
        if self.devices.has_cuda_kernels:
            with torch.autocast("cuda"):
                if not runs.single_device(False).error:
                    yield from self._faults(runs.replicated(False), whole, may_overflow=True)

    def _fill_batch(self) -> RunResult:
        """Choose the batch and run it on one device. Rows may repeat, as BatchNorm needs two in a replica."""
        runs, replicas = self.runs, len(self.devices.indices)
        given = runs.arguments = self.tested.arguments(self.tested.build())
        rows = given.rows(runs.dim)
        if rows and (rows < 2 * replicas or rows % -(-rows // replicas) == 1):
            wanted = 3 * replicas - 1
            runs.arguments = given.take([row % rows for row in range(wanted)], runs.dim)
            whole = runs.single_device(False, order=2)
            if not whole.error or whole.phase != "forward":
                self.remarks.append(f"the batch was made {wanted} rows long")
                return whole
            runs.arguments = given
        return runs.single_device(False, order=2)

    def _faults(self, split: RunResult, whole: RunResult, may_overflow: bool = False) -> Iterator[Finding]:
        if split.returned and split.device is None:
            yield from ungatherable(split.returned)
        if split.error and split.phase == "double backward":
            who = "on replicas only, a gradient penalty"
            yield raised(who, split.error, "double-backward-error", "backward", Verdict.WARN)
        elif split.error:
            finding = compiled(whole.model, split.error) or diagnose(self.tested, split, is_replicated=True)
            if finding.kind in ("replica-error", "output-not-gatherable"):
                finding = causes.wrong_dimension(self.runs, _forward_only(whole)) or finding
            yield finding
        else:
            yield from sharing.leftovers(split.model, split.stacks, self.devices.indices[0])
        if not may_overflow and (broken := non_finite(split.gradients)):
            message = f"on replicas the gradient is not finite for {summarize_keys(broken)}"
            fix = "Look for a statistic of too few rows."
            yield Finding("non-finite-gradient", tuple(broken), message, fix=fix)

    def _compare_eval(self, whole: RunResult, split: RunResult) -> Iterator[Finding]:
        runs, whole = self.runs, _forward_only(whole)
        self.has_gradients = bool(split.gradients)
        yield from warnings.scalars(whole)
        if single := agreement.per_replica(whole, split):  # Then the losses differ too, and their gradients.
            batched = {name: output for name, output in whole.outputs.items() if name not in single}
            whole = RunResult(whole.model, batched)
        found = agreement.differences(runs, split, whole)
        if single or found:
            yield from self._compare_per_chunk(split, training=False)
        else:
            self.agreed.append("eval")
        outputs = RunResult(whole.model, whole.outputs)
        if found and agreement.differences(runs, runs.single_device(False, seed=1), outputs):
            self.remarks.append("eval mode is random, so it was not compared with the whole batch")
        elif found:
            yield causes.explain_split(runs, whole, found)

    def _compare_per_chunk(self, split: RunResult, *, training: bool) -> Iterator[Finding]:
        """Compare with the chunks run in turn, since BatchNorm and dropout rightly make the batch differ."""
        runs, mode = self.runs, "train" if training else "eval"
        expected = runs.per_chunk(training, order=split.order)
        differences = partial(agreement.differences, runs, expected=expected, is_strict=self.devices.is_exact)
        # Unless replicas draw the very random numbers that the chunks do, any use of them would differ.
        seed = 0 if self.devices.is_exact else 1
        if expected.error:
            self.remarks.append(f"{mode} mode could not be compared")
        elif not (found := differences(split)):
            self.agreed.append(mode)
        elif differences(runs.per_chunk(training, seed=seed)):
            self.remarks.append(f"{mode} mode is random, so its values were not compared")
        else:
            yield causes.mismatch(found, mode)


def _forward_only(run: RunResult) -> RunResult:
    """The run without an error in its second derivative, which many operations lack through no fault."""
    return replace(run, error=None) if run.phase == "double backward" else run

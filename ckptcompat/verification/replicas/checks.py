"""The checks of a model under `nn.DataParallel`, in their order."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from unittest.mock import patch

import torch

from ckptcompat.core.options import spell
from ckptcompat.core.reports import Finding, Verdict
from ckptcompat.core.text import summarize_keys
from ckptcompat.verification.out_of_memory import memory_error
from ckptcompat.verification.passes import MODEL_ERRORS, non_finite
from ckptcompat.verification.replicas import agreement, causes, sharing, warnings
from ckptcompat.verification.replicas.diagnosis import diagnose, unmovable
from ckptcompat.verification.replicas.runs import ReplicaRuns, RunResult
from ckptcompat.verification.replicas.unused import unused_or_skipped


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
            found.append(unmovable(error))
        return found

    def summary(self) -> str:
        values = "outputs and gradients" if self.has_gradients else "outputs"
        agreed = f"{values} agree with one device in {' and '.join(self.agreed)} mode"
        return "; ".join([agreed if self.agreed else "the replicas ran", *self.remarks])

    def _all(self) -> Iterator[Finding]:
        """Make the checks in turn. It is resumed only after a warning, so each can rely on the last."""
        runs = self.runs
        whole = self._fill_batch()
        if whole.error and (whole.phase != "double backward" or memory_error(whole.error)):
            yield diagnose(self.tested, whole, is_replicated=False)
        if runs.arguments.rows(runs.dim) < 2:
            message = f"the input has no two rows in dimension {runs.dim}, so there is nothing to split"
            fix = f"Give it five rows, or set {spell('batch_dim')}."
            yield Finding("batch-too-small", ("input",), message, Verdict.INCONCLUSIVE, fix=fix)
        split = runs.replicated(False, order=whole.order)
        yield from self._faults(split, whole)
        yield from self._compare_eval(whole, split)
        whole.release()
        split.release()
        yield from self._faults(runs.replicated(False, order=0), whole)
        if self.tested.traits.trains:
            alone = runs.single_device(True)
            if alone.error:
                yield diagnose(self.tested, alone, is_replicated=False)
            alone.release()
            split = runs.replicated(True)
            yield from self._faults(split, whole)
            yield from self._compare_per_chunk(split, training=True)
            split.release()
            yield from warnings.scalars(alone)
            if alone.gradients:
                yield from unused_or_skipped(self.tested, alone.model)
            yield from warnings.lost_state(runs, alone, split)
        else:
            self.remarks.append("train mode was not tried")
        yield from warnings.zero_grad(self.tested.traits)
        if self.devices.has_cuda_kernels:
            with torch.autocast("cuda"):
                if not runs.single_device(False).error:
                    yield from self._faults(runs.replicated(False), whole, may_overflow=True)
        rows, replicas = runs.arguments.rows(runs.dim), len(self.devices.indices)
        if (busy := len(_chunks(rows, replicas))) < replicas:
            message = f"{rows} rows reach only {busy} of the {replicas} GPUs, and the model takes no more"
            fix = "Give it an input whose rows divide among them, or name fewer GPUs."
            yield Finding("batch-too-small", ("input",), message, Verdict.INCONCLUSIVE, fix=fix)

    def _fill_batch(self) -> RunResult:
        """Choose the batch and run it on one device. Rows may repeat, as BatchNorm needs two in a replica."""
        runs, replicas = self.runs, len(self.devices.indices)
        given = runs.arguments = self.tested.arguments(runs.fresh(False))
        rows = given.rows(runs.dim)
        if rows and not _fills(rows, replicas):
            wanted = next(length for length in count(max(rows, 3 * replicas - 1)) if _fills(length, replicas))
            runs.arguments = given.take([row % rows for row in range(wanted)], runs.dim)
            whole = runs.single_device(False, order=2)
            if not whole.error or whole.phase != "forward":
                self.remarks.append(f"the batch was made {wanted} rows long")
                return whole
            runs.arguments = given
        return runs.single_device(False, order=2)

    def _faults(self, split: RunResult, whole: RunResult, may_overflow: bool = False) -> Iterator[Finding]:
        if split.returned and split.device is None:
            yield from causes.of_outputs(self.runs, split)
        if split.error:
            yield causes.of_error(self.runs, split, _forward_only(whole))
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
        if single or found or not self.tested.traits.trains:  # Else train mode gets the strict comparison.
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
        differences = partial(agreement.differences, runs, expected=expected)
        # Unless replicas draw the very random numbers that the chunks do, any use of them would differ.
        is_exact = self.devices.is_exact
        again = partial(runs.per_chunk, training, seed=0 if is_exact else 1)
        if expected.error and memory_error(expected.error):
            yield diagnose(self.tested, expected, is_replicated=False)
        elif expected.error:
            self.remarks.append(f"{mode} mode could not be compared")
        elif not (found := differences(split, is_strict=True)):
            self.agreed.append(mode)
        elif differences(again(), is_strict=is_exact):
            expected.release()
            yield from self._compare_without_dropout(training)
        elif is_exact or differences(split) or not differences(again(nudged=True), is_strict=True):
            yield causes.mismatch(runs, found, training, split.order)
        else:  # Real GPUs may choose other kernels for a replica, and this model shows their rounding.
            self.agreed.append(mode)
            self.remarks.append(f"rounding moves {mode} mode, so it was held to the wider tolerance")

    def _compare_without_dropout(self, training: bool) -> Iterator[Finding]:
        """Compare a mode that has turned out to be random, if only dropout makes it so."""
        runs, mode = self.runs, "train" if training else "eval"
        if training and runs.has_dropout and not self.devices.is_exact:
            with patch.object(runs, "has_dropout", False):
                if not (split := runs.replicated(True)).error:
                    yield from self._compare_per_chunk(split, training=True)
                    if mode in self.agreed:
                        self.remarks.append("train mode was compared with dropout at p=0")
                    return
        self.remarks.append(f"{mode} mode is random, so its values were not compared")


def _chunks(rows: int, replicas: int) -> list[int]:
    """The rows that each replica gets. There may be fewer chunks than replicas, as of 9 rows for 4."""
    length = -(-rows // replicas)
    return [min(length, rows - start) for start in range(0, rows, length)]


def _fills(rows: int, replicas: int) -> bool:
    chunks = _chunks(rows, replicas)
    return len(chunks) == replicas and min(chunks) > 1


def _forward_only(run: RunResult) -> RunResult:
    """The run without an error in its second derivative, which many operations lack through no fault."""
    return replace(run, error=None) if run.phase == "double backward" else run

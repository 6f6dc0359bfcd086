"""The stage that runs a model under `nn.DataParallel`."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

import torch

from ckptcompat.core.errors import CheckpointError
from ckptcompat.core.options import spell
from ckptcompat.core.reports import Finding, Verdict
from ckptcompat.core.text import count, describe_exception, summarize_keys
from ckptcompat.verification.call import VerifyCall
from ckptcompat.verification.model_under_test import ModelUnderTest
from ckptcompat.verification.passes import MODEL_ERRORS, non_finite
from ckptcompat.verification.replicas import agreement, sharing, warnings
from ckptcompat.verification.replicas.diagnosis import chosen_early, compiled, diagnose, ungatherable
from ckptcompat.verification.replicas.runs import ReplicaRuns, RunResult
from ckptcompat.verification.report_builder import ReportBuilder
from ckptcompat.verification.simulation import simulated_gpus
from ckptcompat.verification.simulation.self_test import require_working
from ckptcompat.workers import locations


def check(request: VerifyCall, log: ReportBuilder, is_simulated: bool, indices: list[int]) -> None:
    log.begin("replicas")
    names = [f"{'sim' if is_simulated else 'cuda'}:{index}" for index in indices]
    where = f"on {count(len(indices), 'simulated GPU') if is_simulated else ', '.join(names)}"
    with ExitStack() as stack:
        try:
            machine = (
                stack.enter_context(simulated_gpus(len(indices), request.package)) if is_simulated else None
            )
            if machine:
                require_working()
            else:
                stack.enter_context(torch.cuda.device(indices[0]))
                stack.enter_context(
                    torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
                )
        except Exception as error:
            message = (
                f"replicas do not work {where} with torch {torch.__version__}: {describe_exception(error)}"
            )
            fix = f"Run the other checks with {spell(devices='cpu')}."
            log.undecided("replicas", "replicas-unavailable", names, message, fix=fix)
            return
        log.devices += names
        subject = ModelUnderTest(request, log.facts, f"cuda:{indices[0]}", machine)
        checks, earlier = _Checks(ReplicaRuns(subject, indices)), log.check("replicas")
        with subject.running():
            findings = checks.findings()
    for finding in findings:
        log.add("replicas", finding, where)
    if all(finding.severity is Verdict.WARN for finding in findings):
        detail = f"{where}, {checks.summary()}"
        log.passed("replicas", f"{earlier.detail}; {detail}" if earlier else detail)


class _Checks:
    def __init__(self, runs: ReplicaRuns) -> None:
        self.runs, self.facts = runs, runs.subject.facts
        # The modes in which values agreed, and remarks on what could not be compared.
        self.agreed: list[str] = []
        self.remarks: list[str] = []
        self.has_gradients = False

    def findings(self) -> list[Finding]:
        """Up to the first that is more than a warning, since later passes would only repeat it."""
        found = []
        try:
            for finding in self._all():
                found.append(finding)
                if finding.severity is not Verdict.WARN:
                    break
        except MODEL_ERRORS as error:
            raised = f"moving the model raised {describe_exception(error)}"
            message = error.cause if isinstance(error, CheckpointError) else raised
            location = locations.of_error(error.__cause__ or error)
            found.append(Finding("model-error", ("replicas",), message, Verdict.INCONCLUSIVE, location))
        return found

    def summary(self) -> str:
        values = "outputs and gradients" if self.has_gradients else "outputs"
        agreed = (
            f"{values} agree with one device in {' and '.join(self.agreed)} mode"
            if self.agreed
            else "the replicas ran"
        )
        return "; ".join([agreed, *self.remarks])

    def _all(self) -> Iterator[Finding]:
        """It is resumed only after a warning, so each step can count on those before it."""
        runs = self.runs
        whole = self._fill_batch()
        if whole.error and whole.phase != "double backward":
            yield self._diagnose(whole)
        if runs.arguments.rows(runs.dim) < 2:
            message = f"the input has no two rows in dimension {runs.dim}, so there is nothing to split"
            fix = f"Give it five rows, or set {spell('batch_dim')}."
            yield Finding("batch-too-small", ("input",), message, Verdict.INCONCLUSIVE, fix=fix)
        split = runs.replicated(False, twice=whole.second_gradients is not None)
        yield from self._faults(split, whole)
        yield from self._compare_eval(whole, split)
        yield from self._faults(runs.replicated(False, no_grad=True), whole)
        if self.facts.trains:
            alone = runs.single_device(True)
            if alone.error:
                yield self._diagnose(alone)
            split = runs.replicated(True)
            yield from self._faults(split, whole)
            yield from self._compare_per_chunk(split, training=True)
            yield from warnings.scalars(alone)
            yield from warnings.unused_parameters(alone.model) if alone.gradients else ()
            yield from warnings.lost_state(runs, alone, split)
        else:
            self.remarks.append("train mode was not tried")
        yield from warnings.zero_grad(self.facts)
        if not runs.machine:
            with torch.autocast("cuda"):
                if not runs.single_device(False).error:
                    yield from self._faults(runs.replicated(False), whole, is_exact=False)

    def _fill_batch(self) -> RunResult:
        """One row makes one replica, and BatchNorm needs two rows in each. So rows may repeat."""
        runs, replicas = self.runs, len(self.runs.indices)
        given = runs.arguments = runs.subject.arguments(runs.subject.build())
        rows = given.rows(runs.dim)
        if rows and (rows < 2 * replicas or rows % -(-rows // replicas) == 1):
            wanted = 3 * replicas - 1
            runs.arguments = given.take([row % rows for row in range(wanted)], runs.dim)
            whole = runs.single_device(False, twice=True)
            if not whole.error or whole.phase != "forward":
                self.remarks.append(f"the batch was made {wanted} rows long")
                return whole
            runs.arguments = given
        return runs.single_device(False, twice=True)

    def _diagnose(self, run: RunResult, *, is_replicated: bool = False) -> Finding:
        is_imported_here = isinstance(self.runs.subject.request.factory, str)
        return chosen_early(run, is_imported_here) or diagnose(run, is_replicated, self.runs.indices[0])

    def _faults(self, split: RunResult, whole: RunResult, is_exact: bool = True) -> Iterator[Finding]:
        if split.returned and split.device is None:
            yield from ungatherable(split.returned)
        if split.error and split.phase == "double backward":
            message = f"on replicas only, a gradient penalty raised {describe_exception(split.error)}"
            yield Finding(
                "double-backward-error", ("backward",), message, Verdict.WARN, locations.of_error(split.error)
            )
        elif split.error:
            finding = compiled(whole.model, split.error) or self._diagnose(split, is_replicated=True)
            if finding.kind in ("replica-error", "output-not-gatherable"):
                finding = agreement.wrong_dimension(self.runs, _forward_only(whole)) or finding
            yield finding
        else:
            yield from sharing.leftovers(split.model, split.stacks, self.runs.indices[0])
        if is_exact and (broken := non_finite(split.gradients)):
            message = f"on replicas the gradient is not finite for {summarize_keys(broken)}"
            yield Finding(
                "non-finite-gradient", tuple(broken), message, fix="Look for a statistic of too few rows."
            )

    def _compare_eval(self, whole: RunResult, split: RunResult) -> Iterator[Finding]:
        runs, whole = self.runs, _forward_only(whole)
        self.has_gradients = bool(split.gradients)
        yield from warnings.scalars(whole)
        if single := agreement.per_replica(whole, split):  # Then the losses differ too, and their gradients.
            whole = RunResult(
                whole.model, {name: t for name, t in whole.outputs.items() if name not in single}
            )
        found = agreement.differences(runs, split, whole)
        if single or found:
            yield from self._compare_per_chunk(split, training=False)
        else:
            self.agreed.append("eval")
        if found and agreement.differences(
            runs, runs.single_device(False, seed=1), RunResult(whole.model, whole.outputs)
        ):
            self.remarks.append("eval mode is random, so it was not compared with the whole batch")
        elif found:
            yield agreement.explain_split(runs, whole, found)

    def _compare_per_chunk(self, split: RunResult, *, training: bool) -> Iterator[Finding]:
        """BatchNorm and dropout rightly make the whole batch differ, but not its chunks."""
        runs, mode = self.runs, "train" if training else "eval"
        expected = runs.per_chunk(training, twice=split.second_gradients is not None)
        is_strict = runs.machine is not None  # The same kernels get the same chunks.
        if expected.error:
            self.remarks.append(f"{mode} mode could not be compared")
        elif not (found := agreement.differences(runs, split, expected, is_strict=is_strict)):
            self.agreed.append(mode)
        # Simulated replicas draw the very random numbers that the chunks do. Real ones draw their own.
        elif agreement.differences(
            runs, runs.per_chunk(training, seed=0 if runs.machine else 1), expected, is_strict=is_strict
        ):
            self.remarks.append(f"{mode} mode is random, so its values were not compared")
        else:
            yield agreement.mismatch(found, mode)


def _forward_only(run: RunResult) -> RunResult:
    """Many operations have no second derivative, which is no fault."""
    return replace(run, error=None) if run.phase == "double backward" else run

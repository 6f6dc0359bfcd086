"""Examines one model: reads its file, records, verifies and migrates it. Each step has its own processes."""

import os
import shutil
import tempfile
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckptcompat.api.inspect import inspect
from ckptcompat.api.migrate import migrate
from ckptcompat.api.migrate_all import default_output
from ckptcompat.api.record import record
from ckptcompat.core.errors import (
    CheckpointError,
    IncompatibleError,
    MigrationWarning,
    UnreadableError,
    WriteError,
)
from ckptcompat.core.options.groups import ModelOptions, RuleOptions
from ckptcompat.core.reports import Finding, MigrationReport, Verdict, verdict_of
from ckptcompat.core.text import count
from ckptcompat.engine import steps
from ckptcompat.files import atomic
from ckptcompat.formats.registry import label_of
from ckptcompat.models.sources.factory import AUTO
from ckptcompat.verification.gpu_variables import Environment, showing
from ckptcompat.verification.report_builder import ModelTraits
from ckptcompat.verification.runner import MODULES, Runner, breakdown
from ckptcompat.workers import locations
from ckptcompat.workers.confinement import Confinement
from ckptcompat.workers.jobs import Job, JobOutcome
from ckptcompat.zoo.cache.dependencies import Dependencies, DependencyTracker
from ckptcompat.zoo.cache.fingerprints import fingerprint_of
from ckptcompat.zoo.manifest.entries import Entry
from ckptcompat.zoo.pins.pinning import held_to, not_pinned
from ckptcompat.zoo.reporting.levels import ModelProgress
from ckptcompat.zoo.running import libraries

Publish = Callable[[Any], object]

_KINDS = {IncompatibleError: "incompatible", UnreadableError: "unreadable", WriteError: "write-failed"}


class Examination(Confinement):
    """Supervises the processes of one model, which run in the manifest's folder."""

    def __init__(
        self, entry: Entry, threads: int, memory: int, should_stop: Callable[[], bool], *, is_cached: bool
    ) -> None:
        super().__init__(entry.timeout, (__name__, *MODULES), entry.memory or memory, should_stop)
        self.entry, self.threads, self.progress = entry, threads, ModelProgress()
        # What the result depends on, if it is to be cached.
        self.dependencies = Dependencies() if is_cached else None
        self.runner: Runner | None = None
        self.libraries: dict[str, str] = {}
        # If it is to be pinned: the new reference, or why there is none.
        self.recording: bytes | None = None
        self.refusal: Finding | None = None

    def examine(self, output: Path | None, records: bool) -> ModelProgress:
        """Go as far as the model allows. `output` is the path of the migrated file, less its suffix."""
        try:
            self.progress = self._step("read", "while reading the file", _read)
            with ExitStack() as stack:
                if records:
                    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ckptcompat-"))
                    self._record(Path(folder, "new.npz"))
                if not self.entry.factory or self._verify():
                    self._migrate(output)
        except CheckpointError as error:
            self.progress.stopped_by = (
                error.finding if isinstance(error, _StepFailed) else _finding(error, self.entry)
            )
        return self.progress

    def run(self, *jobs: Job) -> list[JobOutcome]:
        setting = self.entry, self.threads, self.dependencies
        outcomes = super().run(*(replace(job, function=_in_zoo, arguments=(*setting, job)) for job in jobs))
        for index, outcome in enumerate(outcomes):
            if not outcome.ending:
                value, self.dependencies, imported = outcome.value
                self.libraries |= imported
                outcomes[index] = replace(outcome, value=value)
        return outcomes

    def _step(
        self,
        name: str,
        when: str,
        function: Callable[..., Any],
        *arguments: Any,
        environment: Environment | None = None,
    ) -> Any:
        self.progress.running = name
        (outcome,) = self.run(Job(function, (self.entry, *arguments), environment))
        if outcome.ending:
            finding = breakdown(outcome, "the model's process", name, when, self.entry.timeout)
            raise outcome.error or _StepFailed(replace(finding, severity=Verdict.FAIL))
        return outcome.value

    def _record(self, path: Path) -> None:
        """Record first, so that one verification judges both the model and its new reference."""
        threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(self.threads))}
        self.refusal = self._step("record", "while recording", _record, path, environment=threads)
        if self.timeout:  # The checks get as long as in any other run.
            self.timeout += self.seconds
        if not self.refusal:
            self.recording, self.entry = path.read_bytes(), held_to(self.entry, str(path))

    def _verify(self) -> bool:
        """Whether the weights fit the model, so that the whole file can be migrated for it."""
        runner = self.runner = Runner(self.entry.verify_call(), self, is_strict=True)
        try:
            runner.run()
        finally:
            self.progress.verification, self.progress.running = runner.report, runner.report.running
        return runner.report.migration is not None and not runner.report.broke_down

    def _migrate(self, output: Path | None) -> None:
        """Verifying looks at the weights alone, but anything in a file can make `torch.load` refuse it."""
        progress, verification = self.progress, self.progress.verification
        if verification:
            has_failed = verdict_of(verification.findings) in (Verdict.FAIL, Verdict.INCONCLUSIVE)
        else:
            has_failed = verdict_of(progress.data_findings) is Verdict.FAIL
        loaded = verification.migration.changes if verification and verification.migration else ()
        if (has_failed or not output) and any(change.rule == steps.MOVED_ATTRIBUTE.id for change in loaded):
            return  # Only a live model takes these, so `migrate` would refuse a file that nobody asked for.
        idle = [key for change in loaded if change.rule == steps.IDLE.id for key in change.keys]
        traits = verification.traits if verification else ModelTraits()
        with ExitStack() as stack:
            gpus, environment = [], showing([]) if traits.gpus else {}
            if self.runner and traits.needs_real_gpu and (gpus := self.runner.gpus.for_one_device):
                environment = stack.enter_context(self.runner.gpus.reserved(gpus))
            arguments = None if has_failed else output, idle, traits.needs_gpu, gpus
            when = "while migrating the file"
            report, progress.lacks_model = self._step(
                "migrate", when, _migrate, *arguments, environment=environment
            )
        progress.changes, progress.destination, progress.is_planned = report.changes, report.destination, True


class _StepFailed(CheckpointError):
    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.message)
        self.finding, self.args = finding, (finding,)  # It is pickled as its arguments.


# The rest runs in the model's processes.


def _in_zoo(
    publish: Publish, entry: Entry, threads: int, known: Dependencies | None, job: Job
) -> tuple[Any, Dependencies | None, dict[str, str]]:
    """Do a job in the manifest's folder, and note what it reads."""
    import torch

    os.chdir(entry.folder)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(threads)
    tracker = DependencyTracker(known) if known else None
    if tracker:
        tracker.start()
        tracker.file(entry.checkpoint)
        tracker.files_named_by([entry.model_args, entry.inputs, entry.loss], entry.folder)
    try:
        value = job.function(publish, *job.arguments)
    except CheckpointError as error:  # Here, where its traceback still shows the model's line.
        raise error if isinstance(error, _StepFailed) else _StepFailed(_finding(error, entry)) from None
    return value, tracker.finish() if tracker else None, libraries.imported()


def _read(_: Publish, entry: Entry) -> ModelProgress:
    if entry.sha256 and entry.sha256 != (found := fingerprint_of(f"file:{entry.checkpoint}")):
        fix = "Fetch the file again. If it was replaced on purpose, update the manifest."
        message = f"its SHA-256 is {found}, and the manifest expects {entry.sha256}"
        raise _StepFailed(Finding("sha256-mismatch", (), message, fix=fix))
    report = inspect(entry.checkpoint, check_data=True)
    if report.exit_code == UnreadableError.exit_code:  # Its ranks do not make a whole.
        raise _StepFailed(report.findings[0])
    return ModelProgress(
        summary=f"{label_of(report.container)}, {count(len(report.tensors), 'tensor')}",
        data_findings=report.findings,
        # These stand in until the whole file has been planned for the model.
        changes=tuple(change for change in report.changes if change.rule.startswith("read/")),
    )


def _record(_: Publish, entry: Entry, path: Path) -> Finding | None:
    """Gives the reason if the model cannot be recorded."""
    options = entry.values_of(ModelOptions) | entry.values_of(RuleOptions)
    options["timeout"] = None  # The examination keeps the time.
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", MigrationWarning)  # The verification makes findings of these.
            record(entry.factory or AUTO, entry.checkpoint, path, **options)
    except CheckpointError as error:
        return not_pinned(f"it cannot be pinned: {_finding(error, entry).message}", error.next_step)
    return None


def _migrate(
    _: Publish, entry: Entry, output: Path | None, idle: list[str], needs_gpu: bool, gpus: list[int]
) -> tuple[MigrationReport, bool]:
    """Also says whether the written file has lost what `auto` built the model from."""
    from ckptcompat.models.load import installed_release
    from ckptcompat.models.sources.configs.reading import config_beside
    from ckptcompat.verification.builders import builder_of
    from ckptcompat.verification.devices import hidden_gpus, real_gpus
    from ckptcompat.verification.idle_keys import allowing
    from ckptcompat.verification.simulation.patches import simulated_gpus

    to, model, destination = installed_release(), None, None
    if output:
        suffix = default_output(Path(entry.checkpoint), to, entry.select).suffix
        destination = output.with_name(output.name + suffix)
        if config := entry.factory == AUTO and config_beside(Path(entry.checkpoint)):
            destination = output / f"{'adapter_' * (config.library == 'peft')}model{suffix}"
    if entry.factory:
        simulated = simulated_gpus(1, entry.verify_call().package)
        with real_gpus(gpus) if gpus else simulated if needs_gpu else hidden_gpus():
            model = builder_of(entry.verify_call(), entry.checkpoint)()
    report = migrate(
        entry.checkpoint,
        destination,
        to=str(to),
        model=model,
        select=entry.select,
        overwrite=True,
        dry_run=destination is None,
        **allowing(entry, idle).values_of(RuleOptions),
    )
    if not (destination and entry.factory == AUTO):
        return report, False
    for file in entry.configs if destination.parent == output else ():
        with atomic.as_write_error(destination):
            shutil.copyfile(file, destination.with_name(file.name))
    try:
        builder_of(entry.verify_call(), str(destination)).blueprint  # noqa: B018
    except CheckpointError:
        return report, True
    return report, False


def _finding(error: CheckpointError, entry: Entry) -> Finding:
    kind = next((name for known, name in _KINDS.items() if isinstance(error, known)), "setup-error")
    is_elsewhere = error.file not in (None, entry.checkpoint)
    message = f"{error.file}: {error.cause}" if is_elsewhere else error.cause
    finding = Finding(kind, (), message, fix=error.next_step)
    if error.file and error.file == entry.reference:
        return replace(finding, kind="unreadable-reference")
    if kind == "setup-error" and error.__cause__:  # The model's code raised, so advice on options is no help.
        return replace(finding, location=locations.of_error(error.__cause__), fix="")
    return finding

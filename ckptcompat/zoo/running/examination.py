"""Checks one model. This runs in the model's own process."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from ckptcompat.api.inspect import inspect
from ckptcompat.api.migrate import migrate
from ckptcompat.api.migrate_all import default_output
from ckptcompat.core import releases
from ckptcompat.core.errors import CheckpointError, IncompatibleError, UnreadableError, UsageError, WriteError
from ckptcompat.core.options.groups import RuleOptions
from ckptcompat.core.reports import Finding, Verdict, VerificationReport, verdict_of
from ckptcompat.core.text import count
from ckptcompat.files.atomic import make_folder
from ckptcompat.formats.registry import label_of
from ckptcompat.models.sources.factory import build
from ckptcompat.verification.runner import verify_here
from ckptcompat.verification.simulation import hidden_gpus, simulated_gpus
from ckptcompat.workers import locations
from ckptcompat.zoo.cache.dependencies import Witness
from ckptcompat.zoo.cache.fingerprints import observe
from ckptcompat.zoo.manifest.entries import Entry
from ckptcompat.zoo.reporting.levels import Notes

_KINDS = {
    IncompatibleError: "incompatible",
    UnreadableError: "unreadable",
    UsageError: "setup-error",
    WriteError: "write-failed",
}


def examine(
    publish: Callable[[Notes], object], entry: Entry, output: Path | None, threads: int, is_cached: bool
) -> Notes:
    """`output` is the path of the migrated file, less its suffix."""
    os.chdir(entry.folder)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(threads)
    witness = Witness() if is_cached else None
    if witness:
        witness.start()
        witness.file(entry.checkpoint)
        witness.files_named_by([entry.model_args, entry.inputs, entry.loss], entry.folder)
    examination = _Examination(entry, publish)
    notes = examination.notes
    try:
        if examination.read() and examination.verify():
            examination.migrate(output)
    except CheckpointError as error:
        notes.stop(_finding(error, entry))
    notes.read = witness.finish() if witness else None
    return notes


class _Examination:
    def __init__(self, entry: Entry, publish: Callable[[Notes], object]) -> None:
        self.entry, self.publish, self.notes = entry, publish, Notes()

    def read(self) -> bool:
        entry, notes = self.entry, self.notes
        if entry.sha256 and entry.sha256 != (found := observe(f"file:{entry.checkpoint}")):
            fix = "Fetch the file again. If it was replaced on purpose, update the manifest."
            message = f"its SHA-256 is {found}, and the manifest expects {entry.sha256}"
            notes.stop(Finding("sha256-mismatch", (), message, fix=fix))
            return False
        report = inspect(entry.checkpoint, check_data=True)
        notes.summary = f"{label_of(report.container)}, {count(len(report.tensors), 'tensor')}"
        notes.data_findings = report.findings
        # These stand in until the whole file has been planned for the model.
        notes.changes = tuple(change for change in report.changes if change.rule.startswith("read/"))
        return True

    def verify(self) -> bool:
        if self.entry.factory:
            self._begin("weights", None)
            self.notes.verification = verify_here(self.entry.verify_call(), self._begin)
        return not self.notes.verification or self.notes.verification.migration is not None

    def migrate(self, output: Path | None) -> None:
        """Verifying looks at the weights alone, but anything in a file can make `torch.load` refuse it."""
        entry, notes, verification = self.entry, self.notes, self.notes.verification
        self._begin("migrate", verification)
        to = releases.of_version(torch.__version__)
        has_failed = (
            verification.exit_code if verification else verdict_of(notes.data_findings) is Verdict.FAIL
        )
        destination = None
        if output and not has_failed:
            suffix = default_output(Path(entry.checkpoint), to).suffix
            destination = output.with_name(output.name + suffix)
            make_folder(destination.parent)
        report = migrate(
            entry.checkpoint,
            destination,
            to=str(to),
            model=self._model() if entry.factory else None,
            select=entry.select,
            overwrite=True,
            dry_run=destination is None,
            **entry.values_of(RuleOptions),
        )
        notes.changes, notes.destination, notes.is_planned = report.changes, report.destination, True

    def _model(self) -> torch.nn.Module:
        assert self.notes.verification is not None
        request = self.entry.verify_call()
        insists_on_cuda = "cpu" not in self.notes.verification.devices
        with simulated_gpus(1, request.package) if insists_on_cuda else hidden_gpus():
            return build(request.factory, request.model_args)

    def _begin(self, check: str, report: VerificationReport | None) -> None:
        self.notes.running, self.notes.verification = check, report
        self.publish(self.notes)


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

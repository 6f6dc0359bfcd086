"""One run over a zoo, from its options to its reports."""

from __future__ import annotations

import importlib.util
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ckptcompat.errors import UsageError
from ckptcompat.zoo import baseline, documents, local, outputs
from ckptcompat.zoo.baseline import Known
from ckptcompat.zoo.levels import requiring_no_migration, unchecked
from ckptcompat.zoo.manifest import Zoo
from ckptcompat.zoo.results import ModelResult, ZooInterrupted, ZooReport
from ckptcompat.zoo.tasks import Policy, Task


@dataclass
class Run:
    """The fields mean what the arguments of `check_zoo` do."""

    source: Path
    zoo: Zoo
    policy: Policy
    jobs: int | None
    scheduler: str | None
    fail_on_migration: bool
    output: Path | None
    overwrite: bool
    baseline: Path | None
    update_baseline: bool
    # By the name of their format.
    reports: Mapping[str, Path]
    on_result: Callable[[ModelResult, int], object] | None
    _known: Known = field(default_factory=dict)
    _results: dict[str, ModelResult] = field(default_factory=dict)
    _releases: set[str] = field(default_factory=set)

    def __call__(self) -> ZooReport:
        started, tasks = time.monotonic(), self._prepare()
        is_interrupted = False
        try:
            if self.scheduler is None:
                local.run(tasks, self.policy, self.jobs, self._deliver)
            else:
                from ckptcompat.zoo import cluster

                cluster.run(tasks, self.policy, self.jobs, self._deliver, self.scheduler)
        except KeyboardInterrupt:
            is_interrupted = True
        report = self._conclude(time.monotonic() - started, is_interrupted)
        if is_interrupted:
            raise ZooInterrupted(report)
        return report

    def _prepare(self) -> list[Task]:
        entries = self.zoo.chosen
        if self.jobs is not None and not (type(self.jobs) is int and self.jobs > 0):
            raise UsageError(f"--jobs cannot be {self.jobs!r}", "Give a whole number, 1 or more.")
        if self.update_baseline and not self.baseline:
            raise UsageError("--update-baseline needs a file to write", "Add --baseline FILE.")
        if self.scheduler is not None:
            _require("distributed", "dask", "--scheduler")
        elif any(str(place).startswith("hf://") for e in entries for place in (e.checkpoint, e.reference)):
            _require("huggingface_hub", "hub", "a file on the Hugging Face hub")
        if self.baseline:
            self._known = baseline.read(self.baseline, self.update_baseline)
        written = [
            *self.reports.values(),
            *([self.baseline] if self.baseline and self.update_baseline else []),
        ]
        outputs.check_reports(written, self.source, entries)
        stems = (
            outputs.plan_migrated(self.output, self.source, entries, self.overwrite) if self.output else {}
        )
        return [Task(entry, stems.get(entry.name)) for entry in entries]

    def _deliver(self, result: ModelResult, release: str) -> None:
        self._results[result.name] = requiring_no_migration(result) if self.fail_on_migration else result
        self._releases.add(release)
        if self.on_result:
            self.on_result(baseline.judged(self._results[result.name], self._known), len(self.zoo.chosen))

    def _conclude(self, seconds: float, is_interrupted: bool) -> ZooReport:
        entries, known = self.zoo.chosen, self._known
        results = [
            self._results.get(entry.name)
            or unchecked(entry, "interrupted", "the run was interrupted before this model was finished")
            for entry in entries
        ]
        if self.baseline and self.update_baseline and not is_interrupted:
            known = baseline.updated(known, results, set(self.zoo.names))
            outputs.write(self.baseline, baseline.as_text(known))
        report = ZooReport(
            str(self.source),
            tuple(baseline.judged(result, known) for result in results),
            tuple(sorted(filter(None, self._releases))),
            seconds,
            is_interrupted,
            obsolete=tuple(sorted(known.keys() - set(self.zoo.names))),
        )
        for form, path in self.reports.items():
            outputs.write_report(path, documents.render(form, report))
        if self.output:
            outputs.write_migrated_manifest(self.output, entries, results)
        return report


def _require(module: str, extra: str, user: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise UsageError(
            f"{user} needs the package {module}, which is not installed",
            f"Install ckptcompat with its extra '{extra}', or run `pip install {module}`.",
        )

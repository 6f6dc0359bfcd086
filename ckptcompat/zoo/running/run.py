"""One run over a zoo, from its options to its reports."""

from __future__ import annotations

import importlib.util
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ckptcompat.core.errors import UsageError
from ckptcompat.core.options import spell
from ckptcompat.zoo import baseline, outputs
from ckptcompat.zoo.baseline import Known
from ckptcompat.zoo.manifest.reading import Zoo
from ckptcompat.zoo.options import Reports, ZooOptions
from ckptcompat.zoo.reporting import documents
from ckptcompat.zoo.reporting.levels import requiring_no_migration, unchecked
from ckptcompat.zoo.results import ModelResult, ZooInterrupted, ZooReport
from ckptcompat.zoo.running import local
from ckptcompat.zoo.running.tasks import Policy, Task


@dataclass
class Run:
    source: Path
    zoo: Zoo
    options: ZooOptions
    on_result: Callable[[ModelResult, int], object] | None
    _known: Known = field(default_factory=dict)
    _results: dict[str, ModelResult] = field(default_factory=dict)
    _releases: set[str] = field(default_factory=set)

    def __call__(self) -> ZooReport:
        started, tasks = time.monotonic(), self._prepare()
        folder = str(self.options.cache_dir.absolute()) if self.options.cache_dir else None
        policy = Policy(folder, self.options.cache, self.options.offline)
        is_interrupted = False
        try:
            if self.options.scheduler is None:
                local.run(tasks, policy, self.options.jobs, self._deliver)
            else:
                from ckptcompat.zoo.running import cluster

                cluster.run(tasks, policy, self.options.jobs, self._deliver, self.options.scheduler)
        except KeyboardInterrupt:
            is_interrupted = True
        report = self._conclude(time.monotonic() - started, is_interrupted)
        if is_interrupted:
            raise ZooInterrupted(report)
        return report

    @property
    def reports(self) -> dict[str, Path]:
        """The documents to write, by the name of their format."""
        return {form: path for form, path in self.options.values_of(Reports).items() if path}

    def _prepare(self) -> list[Task]:
        entries = self.zoo.chosen
        if self.options.scheduler is not None:
            _require("distributed", "dask", spell("scheduler"))
        elif any(str(place).startswith("hf://") for e in entries for place in (e.checkpoint, e.reference)):
            _require("huggingface_hub", "hub", "a file on the Hugging Face hub")
        if self.options.baseline:
            self._known = baseline.read(self.options.baseline, self.options.update_baseline)
        written = [
            *self.reports.values(),
            *([self.options.baseline] if self.options.baseline and self.options.update_baseline else []),
        ]
        outputs.check_reports(written, self.source, entries)
        stems = (
            outputs.plan_migrated(self.options.output, self.source, entries, self.options.overwrite)
            if self.options.output
            else {}
        )
        return [Task(entry, stems.get(entry.name)) for entry in entries]

    def _deliver(self, result: ModelResult, release: str) -> None:
        self._results[result.name] = (
            requiring_no_migration(result) if self.options.fail_on_migration else result
        )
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
        if self.options.baseline and self.options.update_baseline and not is_interrupted:
            known = baseline.updated(known, results, set(self.zoo.names))
            outputs.write(self.options.baseline, baseline.as_text(known))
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
        if self.options.output:
            outputs.write_migrated_manifest(self.options.output, entries, results)
        return report


def _require(module: str, extra: str, user: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise UsageError(
            f"{user} needs the package {module}, which is not installed",
            f"Install ckptcompat with its extra '{extra}', or run `pip install {module}`.",
        )

"""One run over a zoo, from its options to its reports."""

import importlib.util
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ckptcompat.core.errors import UsageError
from ckptcompat.core.options import spell
from ckptcompat.zoo import baseline, outputs
from ckptcompat.zoo.manifest.entries import Entry
from ckptcompat.zoo.manifest.reading import read_zoo
from ckptcompat.zoo.options import CacheOptions, Reports, ZooOptions
from ckptcompat.zoo.pins.pinning import Pinning
from ckptcompat.zoo.reporting import documents
from ckptcompat.zoo.reporting.levels import accepting, requiring_no_migration, unchecked
from ckptcompat.zoo.results import ModelResult, ZooInterrupted, ZooReport
from ckptcompat.zoo.running import local
from ckptcompat.zoo.running.tasks import Outcome, Task


def run_zoo(
    source: Path, options: ZooOptions, on_result: Callable[[ModelResult, int], object] | None
) -> ZooReport:
    """Check the chosen models and write the reports, also of a run that is interrupted."""
    zoo = read_zoo(source, options)
    started, entries = time.monotonic(), zoo.chosen
    _require_extras(entries, options)
    known = baseline.read(options.baseline, options.update_baseline) if options.baseline else {}
    reports = {form: path for form, path in options.values_of(Reports).items() if path}
    new_baseline = options.baseline if options.update_baseline else None
    outputs.check_reports([path for path in (*reports.values(), new_baseline) if path], source, entries)
    stems = (
        outputs.plan_migrated(options.output, source, entries, options.overwrite) if options.output else {}
    )

    pinning, by_name = Pinning(source, zoo, options), {entry.name: entry for entry in entries}
    tasks = [
        Task(pinning.checked_as(e), stems.get(e.name), pinning.pin_of(e), e.name in pinning.to_record)
        for e in entries
    ]

    finished: dict[str, ModelResult] = {}
    releases: set[str] = set()

    def deliver(outcome: Outcome, release: str) -> None:
        entry = by_name[outcome.result.name]
        result = accepting(pinning.settled(entry, outcome.result, outcome.recording), entry.accept)
        finished[result.name] = requiring_no_migration(result) if options.fail_on_migration else result
        releases.add(release)
        if on_result:
            on_result(baseline.judged(finished[result.name], known), len(entries))

    is_interrupted = False
    try:
        _dispatch(tasks, options, deliver)
    except KeyboardInterrupt:
        is_interrupted = True
    message = "the run was interrupted before this model was finished"
    results = [finished.get(entry.name) or unchecked(entry, "interrupted", message) for entry in entries]

    if new_baseline and not is_interrupted:
        known = baseline.updated(known, results, set(zoo.names))
        outputs.write(new_baseline, baseline.as_text(known))
    report = ZooReport(
        str(source),
        tuple(baseline.judged(result, known) for result in results),
        tuple(sorted(filter(None, releases))),
        time.monotonic() - started,
        is_interrupted,
        obsolete=tuple(sorted(known.keys() - set(zoo.names))),
        unused_pins=tuple(pinning.leftovers),
    )
    for form, path in reports.items():
        outputs.write_report(path, documents.render(form, report))
    if options.output:
        outputs.write_migrated_manifest(options.output, entries, results)
    if is_interrupted:
        raise ZooInterrupted(report)
    return report


def _dispatch(tasks: list[Task], options: ZooOptions, deliver: local.Deliver) -> None:
    folder = options.cache_dir and options.cache_dir.absolute()  # A worker may run elsewhere.
    caching = replace(CacheOptions(**options.values_of(CacheOptions)), cache_dir=folder)
    if options.scheduler is None:
        local.run(tasks, caching, options.jobs, deliver)
    else:
        from ckptcompat.zoo.running import cluster  # It imports Dask.

        cluster.run(tasks, caching, options.jobs, deliver, options.scheduler)


def _require_extras(entries: list[Entry], options: ZooOptions) -> None:
    if options.scheduler is not None:
        _require("distributed", "dask", spell("scheduler"))
    elif any(str(place).startswith("hf://") for e in entries for place in (e.checkpoint, e.reference)):
        _require("huggingface_hub", "hub", "a file on the Hugging Face hub")


def _require(module: str, extra: str, user: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise UsageError(
            f"{user} needs the package {module}, which is not installed",
            f"Install ckptcompat with its extra '{extra}', or run `pip install {module}`.",
        )

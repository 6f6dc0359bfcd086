"""One model from start to end: fetch it, look it up, check it. The same here and on a cluster's worker."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from ckptcompat.core.options.declaration import spelled_by
from ckptcompat.core.reports import Finding, Verdict
from ckptcompat.core.text import is_remote, shown
from ckptcompat.pipeline.downloads import fetching
from ckptcompat.pipeline.downloads.cache import cache_folder
from ckptcompat.workers.confinement import Confinement, Stopped
from ckptcompat.workers.jobs import Job
from ckptcompat.workers.launching import warm_up
from ckptcompat.zoo.cache import machine
from ckptcompat.zoo.cache.result_cache import ResultCache
from ckptcompat.zoo.manifest.entries import Entry
from ckptcompat.zoo.manifest.keys import as_keys
from ckptcompat.zoo.options import CacheOptions
from ckptcompat.zoo.reporting.levels import result_of, unchecked
from ckptcompat.zoo.results import ModelResult, Pin
from ckptcompat.zoo.running import libraries
from ckptcompat.zoo.running.examination import Examination

# The default limit, as a share of the machine's memory.
_MEMORY_SHARE = 0.8
# A whole download may take this many times as long as its server may stay silent.
_DOWNLOAD_PATIENCE = 240
# The first optimizer imports this, which takes as long as torch itself.
_SLOW_IMPORT = "torch._dynamo"


@dataclass(frozen=True)
class Task:
    entry: Entry
    # The migrated file, less its suffix.
    output: Path | None = None
    # The pin that the entry has as its reference, or else whether to record one.
    pin: Pin | None = None
    records: bool = False

    @property
    def why_not_reusable(self) -> str:
        if self.output:
            return "a cached result would write no migrated file"
        if self.records:
            return "this run was to record it"
        return "nothing sees what the ranks of `ddp` read" if self.entry.ddp else ""


@dataclass(frozen=True)
class Outcome:
    result: ModelResult
    # A new reference that the model has passed against.
    recording: bytes | None = None


class Examiner:
    """Does the tasks that one run gives to one machine, from as many threads as there are `jobs`."""

    def __init__(self, caching: CacheOptions, jobs: int) -> None:
        self.caching, self.folder = caching, cache_folder(caching.cache_dir)
        self.threads, self.memory = max(machine.cores() // jobs, 1), int(machine.memory() * _MEMORY_SHARE)
        self.cache = ResultCache(self.folder) if caching.cache else None

    def do(self, task: Task, should_stop: Callable[[], bool]) -> Outcome:
        """Give one model its result. Raises `Stopped` soon after `should_stop` says so."""
        with spelled_by(as_keys):
            return self._do(task, should_stop)

    def _do(self, task: Task, should_stop: Callable[[], bool]) -> Outcome:
        def check_stop() -> None:
            if should_stop():
                raise Stopped

        check_stop()
        entry, started, warnings = task.entry, time.monotonic(), []
        copies: dict[str, str] = {}
        revisions: dict[str, str | None] = {}
        for address, sha256 in ((entry.checkpoint, entry.sha256), (entry.reference, None)):
            if not (address and is_remote(address)):
                continue
            fetched = self._fetch(entry, address, sha256, should_stop)
            if not fetched.path:
                message = f"cannot download {shown(address)}: {fetched.trouble}"
                result = unchecked(entry, "download-failed", message, "This says nothing about the model.")
                return Outcome(replace(result, seconds=time.monotonic() - started))
            if fetched.trouble:
                message = (
                    f"used the cached copy of {shown(address)}, which may be out of date: {fetched.trouble}"
                )
                warnings.append(Finding("cached-download", (), message, Verdict.WARN))
            copies[address], revisions[address] = fetched.path, fetched.revision
        local = replace(
            entry,
            checkpoint=copies.get(entry.checkpoint, entry.checkpoint),
            reference=entry.reference and copies.get(entry.reference, entry.reference),
        )
        slot = self.cache.slot(local, check_stop) if self.cache and not task.why_not_reusable else None
        found = self.cache.get(slot, check_stop) if self.cache and slot else None
        outcome = Outcome(found) if found else self._examine(replace(task, entry=local), slot, should_stop)
        findings = (*outcome.result.findings, *warnings)
        result = replace(outcome.result, checkpoint=shown(entry.checkpoint), findings=findings)
        return replace(outcome, result=replace(result, revision=revisions.get(entry.checkpoint)))

    def _fetch(
        self, entry: Entry, address: str, sha256: str | None, should_stop: Callable[[], bool]
    ) -> fetching.Fetched:
        assert entry.download_timeout is not None
        wanted = fetching.Download(address, sha256, self.folder, self.caching.offline, entry.download_timeout)
        if fetched := fetching.cached_copy(wanted):
            return fetched
        limit = entry.download_timeout * _DOWNLOAD_PATIENCE
        (outcome,) = Confinement(limit, (), self.memory, should_stop).run(Job(fetching.fetch, (wanted,)))
        if outcome.error:
            raise outcome.error
        return fetching.Fetched(trouble=f"the download {outcome.cause}") if outcome.ending else outcome.value

    def _examine(self, task: Task, slot: Path | None, should_stop: Callable[[], bool]) -> Outcome:
        """Examine a model, and keep its result in the cache's `slot` if there is one."""
        if task.entry.factory or task.records:
            warm_up(_SLOW_IMPORT)
        examination = Examination(
            task.entry, self.threads, self.memory, should_stop, is_cached=slot is not None
        )
        progress = examination.examine(task.output, task.records)
        result, versions = result_of(examination.entry, progress), examination.libraries
        if examination.refusal and not result.exit_code:  # Or else the checks say better what is wrong.
            result = replace(result, findings=(*result.findings, examination.refusal))
        if task.pin and result.exit_code:  # It may have broken before it imported them.
            versions = {name: v for name in task.pin.libraries if (v := libraries.installed(name))} | versions
        result = replace(result, output=examination.printed, seconds=examination.seconds, libraries=versions)
        if self.cache and slot and (read := examination.dependencies):
            result = replace(result, not_cached=read.gap or self.cache.put(slot, result, read.fingerprints))
        elif self.cache:
            result = replace(result, not_cached=task.why_not_reusable)
        return Outcome(result, None if result.exit_code else examination.recording)

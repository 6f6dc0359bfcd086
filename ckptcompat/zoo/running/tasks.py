"""One model from start to end: fetch it, look it up, check it. The same here and on a cluster's worker."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from ckptcompat.core.options import spell
from ckptcompat.core.options.declaration import spelled_by
from ckptcompat.core.reports import Finding, Verdict
from ckptcompat.workers.isolation import Stopped, run_isolated
from ckptcompat.workers.jobs import Outcome
from ckptcompat.workers.launching import expect_many_jobs
from ckptcompat.zoo import downloads
from ckptcompat.zoo.cache import machine
from ckptcompat.zoo.cache.result_cache import ResultCache
from ckptcompat.zoo.manifest.addresses import is_remote, shown
from ckptcompat.zoo.manifest.entries import Entry
from ckptcompat.zoo.manifest.keys import as_keys
from ckptcompat.zoo.reporting.levels import Notes, result_of, unchecked
from ckptcompat.zoo.results import ModelResult

# The default limit, as a share of the machine's memory.
_MEMORY_SHARE = 0.8
# A whole download may take this many times as long as its server may stay silent.
_DOWNLOAD_PATIENCE = 240
_MODELS_WORTH_WARMING = 4
_STEPS = {"read": "reading the file", "migrate": "migrating the file", "weights": "building and loading"}


@dataclass(frozen=True)
class Policy:
    """What holds for all the models of a run."""

    models: int
    cache_folder: str | None = None
    reuses_results: bool = True
    is_offline: bool = False


@dataclass(frozen=True)
class Task:
    entry: Entry
    # The migrated file, less its suffix.
    output: Path | None = None


class Station:
    """Does the tasks that one run gives to one machine, from as many threads as there are `jobs`."""

    def __init__(self, policy: Policy, jobs: int) -> None:
        self.policy, self.folder = policy, machine.cache_folder(policy.cache_folder)
        self.threads, self.memory = max(machine.cores() // jobs, 1), int(machine.memory() * _MEMORY_SHARE)
        self.cache = ResultCache(self.folder) if policy.reuses_results else None

    def do(self, task: Task, should_stop: Callable[[], bool]) -> ModelResult:
        """Give one model its result. Raises `Stopped` soon after `should_stop` says so."""
        with spelled_by(as_keys):
            return self._do(task, should_stop)

    def _do(self, task: Task, should_stop: Callable[[], bool]) -> ModelResult:
        def check_stop() -> None:
            if should_stop():
                raise Stopped

        check_stop()
        entry, started, warnings = task.entry, time.monotonic(), []
        copies: dict[str, str] = {}
        for address, sha256 in ((entry.checkpoint, entry.sha256), (entry.reference, None)):
            if not (address and is_remote(address)):
                continue
            fetched = self._fetch(entry, address, sha256, should_stop)
            if not fetched.path:
                message = f"cannot download {shown(address)}: {fetched.trouble}"
                result = unchecked(entry, "download-failed", message, "This says nothing about the model.")
                return replace(result, seconds=time.monotonic() - started)
            if fetched.trouble:
                message = (
                    f"used the cached copy of {shown(address)}, which may be out of date: {fetched.trouble}"
                )
                warnings.append(Finding("cached-download", (), message, Verdict.WARN))
            copies[address] = fetched.path
        local = replace(
            entry,
            checkpoint=copies.get(entry.checkpoint, entry.checkpoint),
            reference=entry.reference and copies.get(entry.reference, entry.reference),
        )
        # A cached result writes no file, and nobody sees what the ranks of DDP read.
        is_reusable = not (task.output or entry.ddp)
        slot = self.cache.slot(local, check_stop) if self.cache and is_reusable else None
        found = self.cache.get(slot, check_stop) if self.cache and slot else None
        if found is None:
            found, read = self._examine(replace(task, entry=local), slot is not None, should_stop)
            if self.cache and slot and read is not None:
                self.cache.put(slot, found, read)
        return replace(found, checkpoint=shown(entry.checkpoint), findings=(*found.findings, *warnings))

    def _fetch(
        self, entry: Entry, address: str, sha256: str | None, should_stop: Callable[[], bool]
    ) -> downloads.Fetched:
        assert entry.download_timeout is not None
        wanted = downloads.Download(
            address, sha256, self.folder, self.policy.is_offline, entry.download_timeout
        )
        if fetched := downloads.cached_copy(wanted):
            return fetched
        limit = entry.download_timeout * _DOWNLOAD_PATIENCE
        outcome, _ = run_isolated(f"{downloads.__name__}:fetch", (wanted,), limit, self.memory, should_stop)
        return downloads.Fetched(trouble=f"the download {outcome.cause}") if outcome.ending else outcome.value

    def _examine(
        self, task: Task, is_cached: bool, should_stop: Callable[[], bool]
    ) -> tuple[ModelResult, dict[str, str] | None]:
        entry = task.entry
        if entry.factory and self.policy.models >= _MODELS_WORTH_WARMING:
            expect_many_jobs()
        outcome, printed = run_isolated(
            "ckptcompat.zoo.running.examination:examine",
            (entry, task.output, self.threads, is_cached),
            entry.timeout,
            entry.memory or self.memory,
            should_stop,
        )
        notes = outcome.value or Notes()
        if outcome.ending:
            notes.stop(_blame(entry, outcome, notes.running))
        result = replace(result_of(entry, notes), output=printed, seconds=outcome.seconds)
        return result, notes.read


def _blame(entry: Entry, outcome: Outcome, step: str) -> Finding:
    kind, fix = {
        "timeout": ("timeout", f"If it is only slow, give it more than {spell(timeout=entry.timeout)}."),
        "memory": ("out-of-memory", f"If it needs that much, raise {spell('memory')}."),
    }.get(outcome.ending, ("crash", ""))
    during = f"while {_STEPS[step]}" if step in _STEPS else f"during the {step} check"
    message = f"the model's process {outcome.cause} {during}"
    return Finding(kind, (step,), message, location=outcome.location, fix=fix)

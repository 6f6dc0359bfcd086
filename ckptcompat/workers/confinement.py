"""A supervisor that also limits memory, can be stopped, and keeps what its jobs print."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import psutil

from ckptcompat.core.text import size
from ckptcompat.workers.jobs import Job, JobOutcome, Supervisor

_SAMPLE_SECONDS = 0.02
# Finding a process's children means reading the whole process table.
_CENSUS_SECONDS = 0.5
_PRINTED_CHARACTERS = 4000


class Stopped(Exception):
    """The run was interrupted."""


class Confinement(Supervisor):
    """Watches from outside. A limit on address space would refuse CUDA and mapped files, which use none."""

    def __init__(
        self, timeout: float | None, preload: Sequence[str], memory: int, should_stop: Callable[[], bool]
    ) -> None:
        super().__init__(timeout, preload)
        self.memory, self.should_stop = memory, should_stop
        # The end of what the jobs printed.
        self.printed = ""
        self._jobs: dict[int, psutil.Process] = {}
        # What they started, also if it has left their process group since.
        self._family: set[psutil.Process] = set()
        self._sampled = self._counted = time.monotonic()

    def run(self, *jobs: Job) -> list[JobOutcome]:
        try:
            return super().run(*jobs)
        finally:
            for process in self._family:
                with suppress(psutil.Error):
                    process.kill()  # psutil makes sure that the id still belongs to it.
            self._jobs, self._family = {}, set()

    def relay(self, text: str) -> None:
        self.printed = (self.printed + text)[-_PRINTED_CHARACTERS:]

    def watch(self, pids: list[int]) -> str:
        now = time.monotonic()
        if now - self._sampled < _SAMPLE_SECONDS:
            return ""
        self._sampled = now
        for pid in set(pids) - self._jobs.keys():
            with suppress(psutil.Error):
                self._jobs[pid] = psutil.Process(pid)
        is_exceeded = sum(map(_resident, {*self._jobs.values(), *self._family})) > self.memory
        must_stop = self.should_stop()
        if is_exceeded or must_stop or now - self._counted > _CENSUS_SECONDS:
            self._counted = now
            for job in self._jobs.values():
                with suppress(psutil.Error):
                    self._family.update(job.children(recursive=True))
        if must_stop:
            raise Stopped
        return f"took more than {size(self.memory)} of memory" if is_exceeded else ""


def _resident(process: psutil.Process) -> int:
    try:
        return int(process.memory_info().rss)
    except psutil.Error:
        return 0

"""Runs one job of a zoo in a process of its own, and adds a memory limit and a way to stop it."""

import os
import pkgutil
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from ckptcompat.core.text import size
from ckptcompat.workers.jobs import Call, Outcome, run_jobs

_POLL_SECONDS = 0.02
# Finding a process's children means reading the whole process table.
_CENSUS_SECONDS = 0.5
_OUTPUT_BYTES = 4000


class Stopped(Exception):
    """The run was interrupted."""


def run_isolated(
    function: str,
    arguments: tuple[Any, ...],
    timeout: float | None,
    memory: int,
    should_stop: Callable[[], bool],
) -> tuple[Outcome, str]:
    """The outcome, whose ending may also be "memory", and the end of what the job printed."""
    with tempfile.TemporaryDirectory(prefix="ckptcompat-", ignore_cleanup_errors=True) as name:
        folder = Path(name).resolve()
        (folder / "output").touch()
        guard = _Guard(folder / "pid", memory, should_stop)
        guard.start()
        try:
            (outcome,) = run_jobs([Call(f"{__name__}:enter", (folder, function, arguments))], timeout)
        finally:
            guard.is_over.set()
            guard.join()
        with (folder / "output").open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _OUTPUT_BYTES, 0))
            printed = file.read(_OUTPUT_BYTES).decode(errors="replace")
    if outcome.ending and should_stop():
        raise Stopped
    if outcome.ending and guard.is_exceeded:
        outcome = replace(outcome, ending="memory", cause=f"took more than {size(memory)} of memory")
    return outcome, printed


def enter(publish: Callable[[Any], None], folder: Path, function: str, arguments: tuple[Any, ...]) -> Any:
    output = os.open(folder / "output", os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    (folder / "pid.part").write_text(str(os.getpid()))
    (folder / "pid.part").replace(folder / "pid")
    return pkgutil.resolve_name(function)(publish, *arguments)


class _Guard(threading.Thread):
    """Watches from outside. A limit on address space would refuse CUDA and mapped files, which use none."""

    def __init__(self, pid_file: Path, memory: int, should_stop: Callable[[], bool]) -> None:
        super().__init__(daemon=True)
        self.pid_file, self.memory, self.should_stop = pid_file, memory, should_stop
        self.is_over, self.is_exceeded = threading.Event(), False
        self.job: psutil.Process | None = None
        # Also those that have left its process group since.
        self.family: set[psutil.Process] = set()

    def run(self) -> None:
        counted = time.monotonic()
        while not self.is_over.wait(_POLL_SECONDS):
            with suppress(OSError, psutil.Error):
                self.job = self.job or psutil.Process(int(self.pid_file.read_text()))
                self.is_exceeded |= sum(map(_resident, {self.job, *self.family})) > self.memory
                must_end = self.is_exceeded or self.should_stop()
                if must_end or time.monotonic() - counted > _CENSUS_SECONDS:
                    self.family.update(self.job.children(recursive=True))
                    counted = time.monotonic()
                if must_end:
                    self.job.kill()
        for process in self.family:
            with suppress(psutil.Error):
                process.kill()  # psutil makes sure that the id still belongs to it.


def _resident(process: psutil.Process) -> int:
    try:
        return int(process.memory_info().rss)
    except psutil.Error:
        return 0

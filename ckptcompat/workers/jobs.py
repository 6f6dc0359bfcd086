"""The caller's side of a job."""

from __future__ import annotations

import codecs
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckptcompat.core.errors import CheckpointError
from ckptcompat.core.options.declaration import current_speller
from ckptcompat.workers import launching, locations
from ckptcompat.workers.job_files import CALL, OUTPUT, PROGRESS, RESULT, STACK, STARTED, STATUS
from ckptcompat.workers.launching import Forker, Server, end, interpreter
from ckptcompat.workers.printing import Repeats

# The pause between two looks at a job grows with its age, within these bounds.
_POLL_SECONDS = 0.004, 0.02
# For a process that is out of time to write down where it is.
_GRACE_SECONDS = 0.3
_STARTUP_SECONDS = 300


@dataclass(frozen=True)
class Job:
    """A call of `function`, whose first argument is a function that reports progress."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    environment: Mapping[str, str] | None = None
    # What forks it, if not the shared server.
    server: Forker | None = None


@dataclass(frozen=True)
class JobOutcome:
    # What the function returned, or else what it last reported.
    value: Any
    # Empty if it returned; else "error", "crash", "timeout", "out-of-memory", or "stopped" with another.
    ending: str = ""
    cause: str = ""
    location: str | None = None
    # What it raised, if that is a refusal and no fault of its own.
    error: CheckpointError | None = None


class Supervisor:
    """Runs jobs, which share one time limit. Importing the modules in `preload` does not count."""

    def __init__(self, timeout: float | None, preload: Sequence[str] = ()) -> None:
        self.timeout, self.preload = timeout, preload
        # How long the jobs have taken so far.
        self.seconds = 0.0
        self.lines_shown = set[int]()

    @property
    def time_left(self) -> float | None:
        return None if self.timeout is None else max(self.timeout - self.seconds, 0.01)

    def run(self, *jobs: Job) -> list[JobOutcome]:
        """Run the jobs side by side, until all have returned or one has ended otherwise."""
        with ExitStack() as stack:
            running = [stack.enter_context(RunningJob(job, self.time_left, self)) for job in jobs]
            outcomes: list[JobOutcome | None] = [None] * len(jobs)
            while not all(outcomes) and not any(outcome and outcome.ending for outcome in outcomes):
                running[0].pause()
                outcomes = [outcome or job.poll() for job, outcome in zip(running, outcomes, strict=True)]
                if excess := self.watch([job.pid for job in running if job.pid]):
                    outcomes = [
                        done or job.ended("out-of-memory", excess)
                        for job, done in zip(running, outcomes, strict=True)
                    ]
            self.seconds += max(job.seconds for job in running)
            return [outcome or job.ended("stopped") for job, outcome in zip(running, outcomes, strict=True)]

    def relay(self, text: str) -> None:
        """Pass on what a job printed."""
        if sys.stderr:
            sys.stderr.write(text)

    def watch(self, pids: list[int]) -> str:
        """Look at the running processes. To end them for their memory, say how much they took."""
        return ""


def describe_status(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    return f"was killed by {name}" + (", as when memory runs out" if name == "SIGKILL" else "")


def _default_dtype() -> str:
    """A factory builds what it would in the caller."""
    ask = getattr(sys.modules.get("torch"), "get_default_dtype", None)
    return str(ask()).removeprefix("torch.") if ask else "float32"


class RunningJob:
    def __init__(self, job: Job, timeout: float | None, supervisor: Supervisor) -> None:
        self.job, self.timeout, self.supervisor = job, timeout, supervisor
        self.pid: int | None = None
        self.created = time.monotonic()
        self.started: float | None = None
        self.server: Forker | None = None
        self.process: subprocess.Popen[bytes] | None = None
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.repeats = Repeats(supervisor.lines_shown)

    def __enter__(self) -> RunningJob:
        with ExitStack() as stack:
            folder = tempfile.TemporaryDirectory(prefix="ckptcompat-", ignore_cleanup_errors=True)
            self.folder = Path(stack.enter_context(folder)).resolve()
            self.output = stack.enter_context((self.folder / OUTPUT).open("w+b", buffering=0))
            environment = {**os.environ, **(self.job.environment or {})}
            context = (
                Path.cwd(),
                environment,
                sys.path,
                self.timeout,
                _default_dtype(),
                self.supervisor.preload,
            )
            # Pickled apart, since unpickling it imports modules, for which the context must be in place.
            call = pickle.dumps((current_speller(), self.job.function, self.job.arguments))
            (self.folder / CALL).write_bytes(pickle.dumps((*context, call)))
            (self.folder / STATUS).touch()
            stack.callback(self._stop)
            if launching.CAN_FORK:
                own = self.job.server
                self.server = own if own and own.status() is None else Server.shared()
                self.server.send("import", *self.supervisor.preload)
                self.server.send("start", str(self.folder))
            self.cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.cleanup.close()

    def poll(self) -> JobOutcome | None:
        if self.started is None and (self.folder / STARTED).exists():
            self.started, self.pid = time.monotonic(), self._read(STARTED)
        if (
            self.started is None
            and self.process is None
            and not (self.server and self.server.status() is None)
        ):
            self.process = interpreter("work_alone", str(self.folder), output=self.output)
        status = self.status()
        self._relay_output()
        if (self.folder / RESULT).exists():
            result = self._read(RESULT)
            if isinstance(result, CheckpointError):
                return JobOutcome(self.progress(), "error", error=result)
            if isinstance(result, Exception):
                return self.ended("crash", f"stopped on {result}")
            return JobOutcome(result)
        if status is not None:
            return self.ended("crash", describe_status(status))
        if self.started is None:
            is_stuck = time.monotonic() - self.created > _STARTUP_SECONDS
            return self.ended("timeout", "did not start") if is_stuck else None
        if self.timeout is not None and self.seconds > self.timeout + _GRACE_SECONDS:
            return self.ended("timeout", "ran out of time")
        return None

    def pause(self) -> None:
        shortest, longest = _POLL_SECONDS
        time.sleep(min(max(self.seconds / 100, shortest), longest))

    def progress(self) -> Any:
        return self._read(PROGRESS)

    def ended(self, ending: str, cause: str = "") -> JobOutcome:
        stack = (self.folder / STACK).read_text(errors="replace") if self.started else ""
        return JobOutcome(self.progress(), ending, cause, locations.in_dump(stack))

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started if self.started else 0.0

    def status(self) -> int | None:
        if self.process:
            return self.process.poll()
        assert self.server is not None
        if status := (self.folder / STATUS).read_text():
            return int(status)
        return self.server.status() if self.started else None

    def _read(self, name: str) -> Any:
        path = self.folder / name
        return pickle.loads(path.read_bytes()) if path.exists() else None

    def finish_output(self) -> None:
        self._relay_output(is_last=True)

    def _relay_output(self, *, is_last: bool = False) -> None:
        if text := self.repeats.drop(self.decoder.decode(self.output.read()), is_last=is_last):
            self.supervisor.relay(text)

    def _stop(self) -> None:
        if self.process:
            end(self.process)
        elif self.server:
            self.server.send("stop", str(self.folder))
        self.finish_output()

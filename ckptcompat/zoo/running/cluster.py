"""Does a run's tasks on the workers of a Dask cluster, where each model still gets a process of its own."""

from __future__ import annotations

import secrets
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from distributed import Client, get_worker

from ckptcompat.core.errors import UsageError
from ckptcompat.core.text import count, describe_exception, is_remote
from ckptcompat.models.sources.factory import AUTO, Spec
from ckptcompat.workers.confinement import Stopped
from ckptcompat.zoo.cache import machine
from ckptcompat.zoo.cache.fingerprints import fingerprint_of
from ckptcompat.zoo.options import CacheOptions
from ckptcompat.zoo.reporting.levels import unchecked
from ckptcompat.zoo.running.local import Deliver
from ckptcompat.zoo.running.tasks import Examiner, Outcome, Task

# How long a task waits while no worker could take it.
PATIENCE_SECONDS = 60.0

_CONNECT_SECONDS = 15
_POLL_SECONDS = 0.05
_RUNS_REMEMBERED = 8
_SAME_FILES = "Workers need this version of ckptcompat, and the zoo's files under the same paths."

_examiners: dict[str, tuple[Examiner, str, str]] = {}
_lock = threading.Lock()


def run(
    tasks: Sequence[Task], caching: CacheOptions, jobs: int | None, deliver: Deliver, address: str
) -> None:
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(
            f"cannot reach the scheduler {address}: {describe_exception(error)}",
            "Give the address that `dask scheduler` prints, such as tcp://head:8786.",
        ) from None
    with client:  # Closing it cancels what still runs.
        _Dispatch(client, tasks, caching, deliver).run(jobs or len(tasks))


class _Dispatch:
    def __init__(self, client: Any, tasks: Sequence[Task], caching: CacheOptions, deliver: Deliver) -> None:
        self.client, self.caching, self.deliver = client, caching, deliver
        self.waiting, self.run_id, self.code = deque(tasks), secrets.token_hex(8), machine.own_code()
        self.running: dict[Any, Task] = {}
        # By a number of GPUs, when a worker was last seen that has them.
        self.served = dict.fromkeys({task.entry.gpus_needed for task in tasks}, time.monotonic())
        self.last_asked = time.monotonic()

    def run(self, jobs: int) -> None:
        while self.waiting or self.running:
            while self.waiting and len(self.running) < jobs:
                self._submit(self.waiting.popleft())
            time.sleep(_POLL_SECONDS)  # Dask's `wait` needs a default client, which is the caller's to set.
            for future in [future for future in self.running if future.done()]:
                self._collect(future)
            self._give_up_on_unserved()

    def _submit(self, task: Task) -> None:
        try:
            future = self.client.submit(
                do_on_worker,
                _Order(task, self.caching, self.run_id, self.code, _code_of(task)),
                key=f"ckptcompat-{secrets.token_hex(16)}",
                resources={"GPU": task.entry.gpus_needed} if task.entry.gpus_needed else None,
            )
        except Exception as error:
            self._lose(task, f"it could not be sent to the cluster: {describe_exception(error)}")
        else:
            self.running[future] = task

    def _collect(self, future: Any) -> None:
        try:
            outcome, release = future.result(timeout=_CONNECT_SECONDS)
        except Exception as error:
            # If its worker died with the result, the scheduler has it made again.
            if future.done():
                message = f"the cluster did not finish it: {describe_exception(error)}"
                fix = _SAME_FILES if isinstance(error, ImportError) else ""
                self._lose(self.running.pop(future), message, fix)
        else:
            del self.running[future]
            self.deliver(outcome, release)

    def _give_up_on_unserved(self) -> None:
        """Dask would wait for ever."""
        if time.monotonic() - self.last_asked < PATIENCE_SECONDS / 20:
            return
        self.last_asked = time.monotonic()
        with suppress(Exception):
            for worker in self.client.scheduler_info(n_workers=-1)["workers"].values():
                offered = worker["resources"].get("GPU", 0)
                self.served |= {gpus: time.monotonic() for gpus in self.served if gpus <= offered}
        for future, task in list(self.running.items()):
            if time.monotonic() - self.served[gpus := task.entry.gpus_needed] > PATIENCE_SECONDS:
                del self.running[future]
                with suppress(Exception):
                    future.cancel()
                if gpus:
                    message = f"no worker offers {count(gpus, 'GPU')}"
                    fix = f"Start one with `dask worker --resources GPU={gpus}`."
                    self.deliver(Outcome(unchecked(task.entry, "gpus-unavailable", message, fix)), "")
                else:
                    self._lose(task, f"the cluster has had no worker for {PATIENCE_SECONDS:g} s")

    def _lose(self, task: Task, message: str, fix: str = "") -> None:
        self.deliver(Outcome(unchecked(task.entry, "cluster-error", message, fix)), "")


class _Order:
    """No dataclass, which Dask would take apart in search of futures."""

    def __init__(
        self, task: Task, caching: CacheOptions, run_id: str, code: str, files: dict[str, str]
    ) -> None:
        self.task, self.caching, self.run_id, self.code, self.files = task, caching, run_id, code, files


def do_on_worker(order: _Order) -> tuple[Outcome, str]:
    worker: Any = get_worker()
    with _lock:
        if order.run_id not in _examiners:
            for earlier in list(_examiners)[:-_RUNS_REMEMBERED]:
                del _examiners[earlier]
            examiner = Examiner(order.caching, worker.state.nthreads)
            _examiners[order.run_id] = examiner, machine.own_code(), machine.torch_release()
        examiner, code, release = _examiners[order.run_id]
    entry = order.task.entry
    if difference := _difference(order, code):
        message = f"the worker {worker.address} {difference}"
        return Outcome(unchecked(entry, "cluster-error", message, _SAME_FILES)), ""
    # Dask cannot interrupt a task, but marks one that nobody waits for any more.
    state = worker.state.tasks[worker.get_current_task()]
    try:
        outcome = examiner.do(order.task, lambda: state.state == "cancelled" or "clos" in worker.status.name)
    except Stopped:
        outcome = Outcome(
            unchecked(entry, "cluster-error", f"the worker {worker.address} was told to stop it")
        )
    return outcome, release


def _code_of(task: Task) -> dict[str, str]:
    """So that a worker with an older checkout does not pass the model on the old code, config or pin."""
    entry = replace(task.entry, factory=task.entry.factory or AUTO) if task.records else task.entry
    specs = (spec for spec in (entry.factory, *entry.classes) if spec and spec != AUTO)
    paths = [*(entry.folder / Spec.split(spec).module for spec in specs), *entry.rules, *entry.configs]
    paths += [entry.folder / task.pin.reference] if task.pin else []
    return {str(path): fingerprint_of(f"file:{path}") for path in paths}


def _difference(order: _Order, code: str) -> str | None:
    entry = order.task.entry
    if code != order.code:
        return "has another version of ckptcompat"
    if not (is_remote(entry.checkpoint) or (entry.folder / entry.checkpoint).exists()):
        return f"does not see {entry.folder / entry.checkpoint}"
    seen = _code_of(order.task)
    differing = (path for path in seen | order.files if seen.get(path) != order.files.get(path))
    return next((f"does not see the same {path}" for path in differing), None)

"""A job that prepares its process, as by importing libraries, and then forks other jobs from that state."""

import os
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ckptcompat.workers import launching, worker
from ckptcompat.workers.jobs import Job, RunningJob, Supervisor


@contextmanager
def branch(supervisor: Supervisor, target: str, *arguments: Any) -> Iterator[launching.Forker | None]:
    """Gives a server for `Job.server`, or None if `target` returns False or does not come back.

    `target` is a function as `module:name`. Its time counts against the supervisor's limit.
    """
    if not launching.CAN_FORK:
        yield None
        return
    with ExitStack() as stack:
        pipe = Path(stack.enter_context(TemporaryDirectory(prefix="ckptcompat-")), "orders")
        os.mkfifo(pipe)
        job = Job(_prepare_and_serve, (target, arguments, pipe))
        running = stack.enter_context(RunningJob(job, supervisor.time_left, supervisor))
        # Also for reading, or opening would wait for the job. Closing it ends the branch.
        orders = stack.enter_context(pipe.open("r+b", buffering=0))
        while not (has_ended := bool(running.poll())) and not running.progress():
            running.pause()
        supervisor.seconds += running.seconds
        running.finish_output()
        yield None if has_ended else launching.Forker(orders, running.status)


def _prepare_and_serve(
    publish: Callable[[bool], object], target: str, arguments: tuple[Any, ...], pipe: Path
) -> None:
    with worker.handing_on_changes():
        is_usable = pkgutil.resolve_name(target)(*arguments)
    if is_usable:
        os.dup2(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), 0)
        worker.become_server(lambda: publish(True))

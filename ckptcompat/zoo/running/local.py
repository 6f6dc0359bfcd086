"""Does a run's tasks on this machine."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from ckptcompat.zoo.cache import machine
from ckptcompat.zoo.options import CacheOptions
from ckptcompat.zoo.running.tasks import Examiner, Outcome, Task

# Takes an outcome and the release of torch that made it.
Deliver = Callable[[Outcome, str], None]

# Each job holds a model several times over, so more than this should be a choice.
_MOST_JOBS_BY_DEFAULT = 8


def run(tasks: Sequence[Task], caching: CacheOptions, jobs: int | None, deliver: Deliver) -> None:
    jobs = min(jobs or min(machine.cores(), _MOST_JOBS_BY_DEFAULT), len(tasks))
    examiner, release = Examiner(caching, jobs), machine.torch_release()
    stop = threading.Event()

    # The threads only wait, each for one process.
    with ThreadPoolExecutor(jobs) as pool:
        try:
            for future in as_completed([pool.submit(examiner.do, task, stop.is_set) for task in tasks]):
                deliver(future.result(), release)
        finally:
            stop.set()

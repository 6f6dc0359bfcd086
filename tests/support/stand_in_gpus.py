"""A stand-in for a machine with real GPUs: simulated ones that the product takes for real.

It shows that the code for real GPUs holds together. It says nothing of CUDA, NCCL or threads.
"""

import os
import time
from contextlib import ExitStack
from dataclasses import replace

import torch

from ckptcompat.verification.simulation.patches import simulated_gpus
from ckptcompat.workers.jobs import Supervisor

# Set in a process once the stand-in's CUDA has started there.
STARTED = "STAND_IN_CUDA_STARTED"

_run = Supervisor.run
_for_good = ExitStack()


def install(monkeypatch, count, on_start=None):
    """Give each job `count` GPUs. `on_start` runs in a job when it starts CUDA."""

    def run(self, *jobs):
        return _run(self, *(replace(j, function=_on_stand_in, arguments=(on_start, j)) for j in jobs))

    monkeypatch.setattr(Supervisor, "run", run)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(str(10 + index) for index in range(count)))


def _on_stand_in(publish, on_start, job):
    def visible():
        return [name for name in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if name not in ("", "-1")]

    def start(index):
        if index >= len(visible()):
            raise RuntimeError("CUDA error: invalid device ordinal")
        if on_start:
            on_start()
        os.environ[STARTED] = "1"
        _for_good.enter_context(simulated_gpus(len(visible())))
        torch.cuda.set_device(index)

    torch.cuda.device_count, torch.cuda.set_device = lambda: len(visible()), start
    return job.function(publish, *job.arguments)


# Its frame lies under every call of a job, and must not pass for the model's code.
_on_stand_in.__code__ = _on_stand_in.__code__.replace(co_filename="<stand-in>")


def old_driver():
    raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")


def hang():
    time.sleep(600)


def garble_copies():
    """As where peer-to-peer copies are broken: the second replica's output arrives as zeros."""
    from ckptcompat.verification.simulation.collectives import Collectives

    gather = Collectives.gather
    Collectives.gather = lambda self, parts, *more: gather(self, [parts[0], parts[1] * 0], *more)


def kernel(x):
    """Stands in for a compiled extension."""
    if STARTED not in os.environ:
        raise RuntimeError("x must be a CUDA tensor")
    return x * 2


def exhaust_memory():
    """Does what CUDA's allocator does, if the stand-in's CUDA has started."""
    if STARTED in os.environ:
        torch.cuda.memory_stats = lambda _: {"num_ooms": 1}
        raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB")

"""Tells the troubles of a machine from the faults of a model. Nothing here imports torch."""

import re
import traceback
from collections.abc import Iterable
from pathlib import Path

from ckptcompat.core.options import spell
from ckptcompat.core.reports import Finding, Verdict
from ckptcompat.core.text import describe_exception

BACKENDS = "nccl", "gloo"

# What torch, Triton and compiled extensions say when only a GPU will do. "cuda:0" merely names a device.
_WANTS_KERNEL = re.compile(
    r"(?<![a-z])(lib)?(cuda(rt)?|cudnn|nvidia|triton|gpus?)(?![:a-z])|active drivers"
    r"|not (implemented|supported) (on|for) (the )?cpu",
    re.IGNORECASE,
)
_SIMULATION = Path(__file__).parents[1] / "simulation"


def is_trouble(finding: Finding) -> bool:
    """Whether it tells of this machine at this moment, and so nothing of the model."""
    if finding.kind == "out-of-memory":
        return finding.severity is not Verdict.FAIL  # That is for a limit which a zoo sets the model.
    if finding.kind == "ddp-unavailable":
        return any(name in BACKENDS for name in finding.names)
    return finding.kind == "gpus-unavailable"


def wants_real_gpu(error: BaseException) -> bool:
    """Whether code raised this for want of a kernel that only a real GPU runs."""
    files = [Path(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, ModuleNotFoundError) or (files and files[-1].parent == _SIMULATION):
        return False  # No GPU brings a module, and what the simulation refuses a GPU does too.
    return bool(_WANTS_KERNEL.search(str(error).partition("\n")[0]))


def unusable(indices: Iterable[int], cause: str) -> Finding:
    names = tuple(dict.fromkeys(f"cuda:{index}" for index in indices))
    message = f"{', '.join(names)} cannot be used, whatever the model: {cause}"
    fix = f"Check the driver, and what else runs there. {spell(devices='sim:2')} needs no GPU."
    return Finding("gpus-unavailable", names, message, Verdict.INCONCLUSIVE, fix=fix)


def out_of_memory(where: str) -> Finding:
    message = f"{where} ran out of memory, which says nothing about the model"
    fix = "Free that memory, give a smaller input, or use a device with more."
    return Finding("out-of-memory", (where,), message, Verdict.INCONCLUSIVE, fix=fix)


def no_connection(backend: str, rank: int, cause: str | BaseException) -> Finding:
    cause = cause if isinstance(cause, str) else describe_exception(cause)
    message = f"{backend} does not work for rank {rank}, which says nothing about the model: {cause}"
    fix = "NCCL_DEBUG=INFO shows more. Check the size of /dev/shm, and try NCCL_P2P_DISABLE=1."
    return Finding(
        "ddp-unavailable", (backend,), message, Verdict.INCONCLUSIVE, fix=fix * (backend == "nccl")
    )

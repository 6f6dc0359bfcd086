"""Tells a want of memory, which is the machine's, from an error of the model."""

import re

import torch

from ckptcompat.core.options import spell
from ckptcompat.core.reports import Finding, Verdict
from ckptcompat.core.text import describe_exception
from ckptcompat.workers import locations

# What the plain RuntimeErrors say: of CUDA itself, of its libraries, and of the CPU's allocator.
_NO_MEMORY = re.compile(r"out of memory|_ALLOC(ATION)?_FAILED|can't allocate memory|not enough memory")


def memory_error(error: BaseException) -> BaseException | None:
    """`error`, or one that it was raised from, if it says that memory ran out."""
    cause: BaseException | None = error
    seen = set[int]()
    while cause and id(cause) not in seen:
        seen.add(id(cause))
        is_reported = isinstance(cause, RuntimeError) and _NO_MEMORY.search(str(cause))
        if is_reported or isinstance(cause, MemoryError | torch.cuda.OutOfMemoryError):
            return cause
        cause = cause.__cause__
    return None


def out_of_memory(who: str, error: BaseException, step: str) -> Finding | None:
    """The finding for `error`, if it is for want of memory."""
    if (cause := memory_error(error)) is None:
        return None
    message = f"{who} ran out of memory, which says nothing of the model: {describe_exception(cause)}"
    fix = f"Make {spell('inputs')} smaller, free the device, or use one with more memory."
    return Finding("out-of-memory", (step,), message, Verdict.INCONCLUSIVE, locations.of_error(cause), fix)

"""Tells a want of memory, which is the machine's, from an error of the model."""

import re

import torch

from ckptcompat.core.options import spell
from ckptcompat.core.reports import Finding, Verdict
from ckptcompat.core.text import describe_exception
from ckptcompat.workers import locations

# What the plain RuntimeErrors say: of CUDA itself, of its libraries, and of the CPU's allocator.
_NO_MEMORY = re.compile(r"error: out of memory|_ALLOC(ATION)?_FAILED|can't allocate memory|not enough memory")


def out_of_memory(who: str, error: BaseException, step: str) -> Finding | None:
    """The finding if `error`, or one that it was raised from, says that memory ran out."""
    cause: BaseException | None = error
    seen = set[int]()
    while cause and id(cause) not in seen:
        seen.add(id(cause))
        is_reported = isinstance(cause, RuntimeError) and _NO_MEMORY.search(str(cause))
        if is_reported or isinstance(cause, MemoryError | torch.cuda.OutOfMemoryError):
            message = f"{who} ran out of memory, which says nothing of the model: {describe_exception(cause)}"
            fix = f"Make {spell('inputs')} smaller, free the device, or use one with more memory."
            location = locations.of_error(cause)
            return Finding("out-of-memory", (step,), message, Verdict.INCONCLUSIVE, location, fix)
        cause = cause.__cause__
    return None

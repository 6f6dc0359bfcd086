"""Hides the accelerators that no check runs on, such as Apple's."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

_OTHERS = "mps", "xpu", "mtia"


@contextmanager
def only_cuda() -> Iterator[None]:
    """A block in which code that takes the best device there is takes CUDA or the CPU, as its input does."""
    present = [name for name in _OTHERS if getattr(getattr(torch, name, None), "is_available", bool)()]
    modules: list[Any] = [getattr(torch, name) for name in present]
    if torch.backends.mps.is_available():
        modules.append(torch.backends.mps)
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(patch.object(module, "is_available", lambda: False))
            if hasattr(module, "device_count"):
                stack.enter_context(patch.object(module, "device_count", lambda: 0))
        if modules and hasattr(torch, "accelerator"):  # A build of torch has one kind of accelerator.
            none: dict[str, Any] = {"is_available": lambda: False, "device_count": lambda: 0}
            stack.enter_context(patch.multiple(torch.accelerator, current_accelerator=_nothing, **none))
        yield


def _nothing(*_: object, **__: object) -> None:
    return None

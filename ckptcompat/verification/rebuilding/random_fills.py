"""Leaves out the random initialisation of weights that are about to be replaced."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from ckptcompat.tensors.blocks import bytes_of
from ckptcompat.tensors.memory import is_ordinary
from ckptcompat.verification.report_builder import NeedlessFills

# All of `torch.nn.init` draws through these.
_METHODS = "normal_", "uniform_"
_Handler = Callable[[torch.Tensor, Callable[[], object]], None]


@dataclass(frozen=True)
class _Fill:
    shape: torch.Size
    is_of_parameter: bool
    storage: "weakref.ref[torch.UntypedStorage]"
    state_after: torch.Tensor


class RandomFills:
    """Learns from one build which fills went into weights, and skips those in later builds."""

    def __init__(self, needless: NeedlessFills = ()) -> None:
        self.needless = needless

    def recorded(self, build: Callable[[], nn.Module]) -> nn.Module:
        """Build in full, and note the fills of parameters: the model's, and those that tying has dropped."""
        fills = []

        def record(tensor: torch.Tensor, fill: Callable[[], object]) -> None:
            fill()
            storage, is_parameter = weakref.ref(tensor.untyped_storage()), isinstance(tensor, nn.Parameter)
            fills.append(_Fill(tensor.shape, is_parameter, storage, torch.get_rng_state()))

        with _intercepted(record):
            model = build()
        storages = {id(s): s for s in (p.untyped_storage() for p in model.parameters() if is_ordinary(p))}

        def is_needless(fill: _Fill) -> bool:
            return fill.is_of_parameter if (storage := fill.storage()) is None else id(storage) in storages

        self.needless = [(tuple(x.shape), bytes_of(x.state_after)) if is_needless(x) else None for x in fills]
        return model

    def skipped(self, build: Callable[[], nn.Module], value: float | None = None) -> nn.Module:
        """Build without the noted fills. Those parameters hold `value`, or else anything."""
        needless = iter(self.needless)

        def skip(tensor: torch.Tensor, fill: Callable[[], object]) -> None:
            if (first := next(needless, None)) and first[0] == tensor.shape:
                torch.set_rng_state(torch.frombuffer(bytearray(first[1]), dtype=torch.uint8))
                if value is not None:
                    tensor.fill_(value)
            else:
                fill()

        with _intercepted(skip):
            return build()


@contextmanager
def _intercepted(handler: _Handler) -> Iterator[None]:
    """A block in which `handler` decides on each fill from the CPU's default generator."""
    is_open = True

    def around(method: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def fill(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            # A library that is imported in the block may keep this function.
            is_plain = is_open and is_ordinary(tensor) and tensor.is_cpu
            if not is_plain or kwargs.get("generator") is not None:
                return method(tensor, *args, **kwargs)
            handler(tensor, lambda: method(tensor, *args, **kwargs))
            return tensor

        return fill

    with ExitStack() as stack:
        for name in _METHODS:
            stack.enter_context(patch.object(torch.Tensor, name, around(getattr(torch.Tensor, name))))
        try:
            yield
        finally:
            is_open = False

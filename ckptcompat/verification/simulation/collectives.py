"""Stand-ins for the few functions through which `nn.DataParallel` touches CUDA.

All else is torch's own code: what is scattered, how modules are copied, and what can be gathered.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch._utils import ExceptionWrapper

from ckptcompat.verification.simulation.places import Machine, Place, paused, place_of, put

Tensors = Sequence[torch.Tensor]


class Collectives:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    def broadcast_coalesced(
        self, tensors: Tensors, devices: Sequence[Any], *_: Any
    ) -> list[list[torch.Tensor]]:
        """The first device keeps the originals."""
        with paused():
            originals = [_real(tensor) for tensor in tensors]
            copies = ([put(t.clone(), self._place(device)) for t in originals] for device in devices[1:])
            return [originals, *copies]

    def scatter(
        self, tensor: torch.Tensor, devices: Sequence[Any], sizes: Sequence[int] | None, dim: int, *_: Any
    ) -> tuple[torch.Tensor, ...]:
        with paused():
            whole = _real(tensor)
            chunks = whole.chunk(len(devices), dim) if sizes is None else whole.split(list(sizes), dim)
            places, now = map(self._place, devices), place_of(tensor)
            return tuple(
                chunk if now and now.index == place.index else put(chunk.clone(), place)
                for chunk, place in zip(chunks, places, strict=False)
            )

    def gather(self, tensors: Tensors, dim: int, destination: Any) -> torch.Tensor:
        with paused():
            return put(torch.cat([_real(tensor) for tensor in tensors], dim), self._place(destination))

    def reduce_add_coalesced(
        self, inputs: Sequence[Tensors], destination: Any, *_: Any
    ) -> tuple[torch.Tensor, ...]:
        with paused():
            return tuple(put(_sum(parts), self._place(destination)) for parts in zip(*inputs, strict=True))

    def parallel_apply(
        self, modules: Sequence[Any], inputs: Sequence[Any], keywords: Sequence[Any], devices: Sequence[Any]
    ) -> list[Any]:
        """In turn, not in threads, which the modes would not reach."""
        outputs, failures = [], []
        for number, (module, args, kwargs, device) in enumerate(
            zip(modules, inputs, keywords, devices, strict=True)
        ):
            try:
                with self.machine.on(self._place(device).index):
                    outputs.append(module(*args, **kwargs))
            except Exception:
                failures.append(ExceptionWrapper(where=f"in replica {number} on device {device}"))
        for failure in failures:
            failure.reraise()
        return outputs

    def _place(self, device: Any) -> Place:
        index = device if isinstance(device, int) else self.machine.index_of(device)
        assert index is not None
        return Place(index)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _sum(parts: Tensors) -> torch.Tensor:
    if not all(part.is_sparse for part in parts):
        parts = [part.to_dense() for part in parts]
    return reduce(torch.add, parts) if len(parts) > 1 else parts[0].clone()

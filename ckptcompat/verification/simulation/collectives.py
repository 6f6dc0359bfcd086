"""Stand-ins for the few functions through which `nn.DataParallel` touches CUDA.

All else is torch's own code: what is scattered, how modules are copied, and what can be gathered.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch._utils import ExceptionWrapper

from ckptcompat.verification.devices import DeviceTag
from ckptcompat.verification.simulation.fake_gpus import FakeGpus, paused, set_tag, tag_of

TensorList = Sequence[torch.Tensor]


class Collectives:
    def __init__(self, gpus: FakeGpus) -> None:
        self.gpus = gpus

    def broadcast_coalesced(self, tensors: TensorList, devices: Sequence[Any], *_: Any) -> list[TensorList]:
        """Copy the tensors to each device. The first keeps the originals."""
        with paused():
            originals = [_real(tensor) for tensor in tensors]
            copies = ([set_tag(t.clone(), self._tag(device)) for t in originals] for device in devices[1:])
            return [originals, *copies]

    def scatter(
        self, tensor: torch.Tensor, devices: Sequence[Any], sizes: Sequence[int] | None, dim: int, *_: Any
    ) -> TensorList:
        with paused():
            whole = _real(tensor)
            chunks = whole.chunk(len(devices), dim) if sizes is None else whole.split(list(sizes), dim)
            tags, now = map(self._tag, devices), tag_of(tensor)
            return tuple(
                chunk if now and now.index == tag.index else set_tag(chunk.clone(), tag)
                for chunk, tag in zip(chunks, tags, strict=False)
            )

    def gather(self, tensors: TensorList, dim: int, destination: Any) -> torch.Tensor:
        with paused():
            return set_tag(torch.cat([_real(tensor) for tensor in tensors], dim), self._tag(destination))

    def reduce_add_coalesced(self, inputs: Sequence[TensorList], destination: Any, *_: Any) -> TensorList:
        with paused():
            return tuple(set_tag(_sum(parts), self._tag(destination)) for parts in zip(*inputs, strict=True))

    def parallel_apply(
        self, modules: Sequence[Any], inputs: Sequence[Any], keywords: Sequence[Any], devices: Sequence[Any]
    ) -> list[Any]:
        """Run the replicas in turn, not in threads, which the modes would not reach."""
        outputs, failures = [], []
        replicas = zip(modules, inputs, keywords, devices, strict=True)
        for number, (module, args, kwargs, device) in enumerate(replicas):
            try:
                with self.gpus.on(self._tag(device).index):
                    outputs.append(module(*args, **kwargs))
            except Exception:
                failures.append(ExceptionWrapper(where=f"in replica {number} on device {device}"))
        if failures:
            failures[0].reraise()
        return outputs

    def _tag(self, device: Any) -> DeviceTag:
        index = device if isinstance(device, int) else self.gpus.index_of(device)
        assert index is not None
        return DeviceTag(index)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _sum(parts: TensorList) -> torch.Tensor:
    if not all(part.is_sparse for part in parts):
        parts = [part.to_dense() for part in parts]
    return reduce(torch.add, parts) if len(parts) > 1 else parts[0].clone()

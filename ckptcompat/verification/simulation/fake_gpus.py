"""The virtual GPUs, and the tag that says which of them a tensor is on.

The tag is kept on the storage, so views, `.data` and the first replica share it. A tensor without one was
made inside torch, where the real code would have chosen the right device, so it goes with any.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.utils import _python_dispatch

from ckptcompat.verification import attributes
from ckptcompat.verification.devices import HOST, DeviceSet, DeviceTag


def tag_of(tensor: torch.Tensor) -> DeviceTag | None:
    return getattr(_storage(tensor), "_ckptcompat_tag", None)


def set_tag(tensor: torch.Tensor, tag: DeviceTag | None) -> torch.Tensor:
    if (storage := _storage(tensor)) is not None:
        storage._ckptcompat_tag = tag
    return tensor


def tensors_among(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_among(item)


@contextmanager
def paused() -> Iterator[None]:
    """A block in which tensors show their real device, and may meet freely."""
    with torch._C.DisableTorchFunction(), _python_dispatch._disable_current_modes():
        yield


def _storage(tensor: torch.Tensor) -> Any:
    with torch._C.DisableTorchFunction():
        try:
            if tensor.layout is not torch.strided:
                with paused():
                    tensor = tensor._values() if tensor.is_sparse else tensor.values()
            return tensor.untyped_storage()
        except RuntimeError:  # It has none.
            return None


class FakeGpus(DeviceSet):
    """The simulated kind of `DeviceSet`, and the state that the stand-ins for CUDA share."""

    is_exact = True
    paused, tag_of = staticmethod(paused), staticmethod(tag_of)

    def __init__(self, count: int) -> None:
        super().__init__(list(range(count)))
        self.count, self.current, self.has_cuda_kernels = count, 0, False
        # How many calls of torch functions are in progress.
        self.depth = 0
        self.is_in_backward = False
        # Then a tensor without a tag has come from a file or an extension, and is on the host.
        self.is_building = False

    def index_of(self, device: Any) -> int | None:
        """The number of a GPU, or `HOST`; None for a device that is not simulated, such as `meta`."""
        with torch._C.DisableTorchFunction():
            device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type != "cuda":
            return HOST if device.type == "cpu" else None
        index: int | None = device.index
        if index is not None and index >= self.count:
            raise RuntimeError(f"CUDA error: invalid device ordinal: {self.count} GPUs are simulated")
        return self.current if index is None else index

    def on(self, index: int) -> AbstractContextManager[object]:
        """A block in which this GPU is the current one."""
        return patch.object(self, "current", self.current if index == HOST else index)

    def building(self) -> AbstractContextManager[object]:
        return patch.object(self, "is_building", True)

    def mark_owners(self, model: nn.Module) -> None:
        held = [(holder.name, holder.tensor) for holder in reversed(attributes.holders(model))]
        for name, tensor in (*held, *attributes.registered(model).items()):
            set_tag(tensor, replace(tag_of(tensor) or DeviceTag(HOST), owner=name))
        for holder in attributes.outside(model):
            if tag_of(holder.tensor) is None:  # It came from the caller or from a file.
                set_tag(holder.tensor, DeviceTag(HOST, holder.name, is_explicit=True, is_outside=True))

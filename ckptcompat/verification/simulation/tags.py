"""Which virtual device a tensor is on.

The mark is kept on the storage, so views, `.data` and the first replica share it. A tensor without one was
made inside torch, where the real code would have chosen the right device, so it goes with any.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

HOST = -1


@dataclass(frozen=True)
class DeviceTag:
    """A device, and how the tensor came to be there. What is computed from a tensor inherits its place."""

    index: int
    # The call that put it there, such as `zeros`, and its line.
    call: str = ""
    location: str | None = None
    # The model's name for the tensor.
    owner: str = ""
    # The call named this device, rather than leaving it to the default.
    is_explicit: bool = False
    # A global or a class holds it, and `call` is its name there.
    is_outside: bool = False

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.index == HOST else torch.device("cuda", self.index)


@dataclass
class FakeGpus:
    """The state of the virtual GPUs."""

    count: int
    current: int = 0
    # How many calls of torch functions are in progress.
    depth: int = 0
    is_in_backward: bool = False
    # Then a tensor without a mark has come from a file or an extension, and is on the host.
    is_building: bool = False
    # The places of the tensors that last met in one operation and must not have.
    clash: tuple[DeviceTag, ...] = ()

    def index_of(self, device: Any) -> int | None:
        """None for a device that is not simulated, such as `meta`."""
        with torch._C.DisableTorchFunction():
            device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type != "cuda":
            return HOST if device.type == "cpu" else None
        index: int | None = device.index
        if index is not None and index >= self.count:
            raise RuntimeError(f"CUDA error: invalid device ordinal: {self.count} GPUs are simulated")
        return self.current if index is None else index

    @contextmanager
    def building(self) -> Iterator[None]:
        self.is_building = True
        try:
            yield
        finally:
            self.is_building = False

    @contextmanager
    def on(self, index: int) -> Iterator[None]:
        previous, self.current = self.current, self.current if index == HOST else index
        try:
            yield
        finally:
            self.current = previous


def tag_of(tensor: torch.Tensor) -> DeviceTag | None:
    return getattr(_storage(tensor), "_ckptcompat_place", None)


def set_tag(tensor: torch.Tensor, tag: DeviceTag | None) -> torch.Tensor:
    if (storage := _storage(tensor)) is not None:
        storage._ckptcompat_place = tag
    return tensor


def tensors_among(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_among(item)


@contextmanager
def paused() -> Iterator[None]:
    """Tensors are what they really are, and no rule holds."""
    from torch.utils._python_dispatch import _disable_current_modes

    with torch._C.DisableTorchFunction(), _disable_current_modes():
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

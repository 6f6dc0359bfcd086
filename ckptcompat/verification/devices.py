"""The devices that a model runs on, and all that the checks know of them."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from ckptcompat.verification.gpu_variables import showing
from ckptcompat.verification.other_accelerators import only_cuda

# What `Tensor.get_device` gives for the CPU.
HOST = -1


@dataclass(frozen=True)
class DeviceTag:
    """A device, and how a tensor came to be there. What is computed from a tensor inherits its tag."""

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


class DeviceSet:
    """Real GPUs by their numbers, or the CPU if there are none. `FakeGpus` is the simulated kind."""

    # Replicas use the very kernels and random numbers that one device does on the same rows.
    is_exact = False
    # The tags of the tensors that last met in one operation and must not have. Real GPUs do not tell.
    last_clash: tuple[DeviceTag, ...] = ()

    def __init__(self, indices: list[int]) -> None:
        self.indices = indices
        self.first = f"cuda:{indices[0]}" if indices else "cpu"
        self.has_cuda_kernels = bool(indices)

    def paused(self) -> AbstractContextManager[object]:
        """A block for work that is ours and not the model's, and so needs no simulating."""
        return nullcontext()

    def building(self) -> AbstractContextManager[object]:
        """A block in which the factory runs."""
        return nullcontext()

    def mark_owners(self, model: nn.Module) -> None:
        """Put the model's names for its tensors into their tags, where tensors have tags."""

    def tag_of(self, tensor: torch.Tensor) -> DeviceTag | None:
        return None


class _RealGpus(DeviceSet):
    @contextmanager
    def building(self) -> Iterator[None]:
        yield
        _repeatable()  # The model's code may have asked for speed, as it was imported or built.


@contextmanager
def real_gpus(indices: list[int]) -> Iterator[DeviceSet]:
    """Make the first of these GPUs the current one, and results repeatable, for the rest of the process."""
    torch.cuda.set_device(indices[0])
    _repeatable()
    yield _RealGpus(indices)


def _repeatable() -> None:
    """It only sets: torch refuses to read these flags once code has mixed their old and new forms."""
    cudnn: Any = torch.backends.cudnn
    cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32 = False, True, False
    if hasattr(cudnn, "fp32_precision"):
        cudnn.fp32_precision = "ieee"
    torch.set_float32_matmul_precision("highest")


def exhausted_gpu(indices: list[int]) -> str | None:
    """The GPU that has refused memory to this process, whoever caught the error."""
    return next((f"cuda:{i}" for i in indices if torch.cuda.memory_stats(i).get("num_ooms")), None)


@contextmanager
def hidden_gpus() -> Iterator[DeviceSet]:
    """A block in which code that picks its own device picks the CPU, and CUDA finds no GPU if it starts."""
    with only_cuda(), ExitStack() as stack:
        if torch.cuda.device_count():
            stack.enter_context(patch.dict(os.environ, showing([])))
            stack.enter_context(
                patch.multiple(torch.cuda, is_available=lambda: False, device_count=lambda: 0)
            )
        yield DeviceSet([])

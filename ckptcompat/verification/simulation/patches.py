"""Puts the simulation in place. It leans on private parts of torch, and raises if one is missing."""

import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, cast
from unittest.mock import patch

import torch
from torch.nn.parallel import comm

from ckptcompat.verification.devices import HOST
from ckptcompat.verification.simulation.collectives import Collectives
from ckptcompat.verification.simulation.device_mode import FakeDeviceMode
from ckptcompat.verification.simulation.fake_gpus import FakeGpus, tag_of
from ckptcompat.verification.simulation.same_device import SameDeviceMode
from ckptcompat.workers import locations

_COLLECTIVES = "broadcast_coalesced", "scatter", "gather", "reduce_add_coalesced"
_LEGACY_TYPES = "Float", "Double", "Half", "Long", "Int", "Short", "Char", "Byte", "Bool"
# So old that code which asks does not reach for special kernels.
_PROPERTIES = SimpleNamespace(
    name="simulated GPU", major=6, minor=0, total_memory=1 << 34, multi_processor_count=1
)


@contextmanager
def simulated_gpus(count: int, package: str = "") -> Iterator[FakeGpus]:
    """Simulate GPUs in the whole process, until the block ends. `package` is the model's own."""
    gpus = FakeGpus(count)
    mode, collectives = FakeDeviceMode(gpus), Collectives(gpus)
    accelerator = getattr(torch, "accelerator", None)
    with (
        patch.multiple(comm, **{name: getattr(collectives, name) for name in _COLLECTIVES}),
        patch.multiple(
            importlib.import_module("torch.nn.parallel.data_parallel"),
            parallel_apply=collectives.parallel_apply,
            _get_available_device_type=lambda: "cuda",
            _get_all_device_indices=lambda: list(range(count)),
            _check_balance=lambda _: None,
        ),
        patch.object(torch.autograd, "_engine_run_backward", _backward(gpus, mode)),
        patch.multiple(torch.cuda, **_cuda(gpus, package)),
        patch.object(accelerator, "is_available", lambda: False) if accelerator else nullcontext(),
        # transformers fetches GPU kernels as soon as a model moves to a GPU, and none could run here.
        _variable("USE_HUB_KERNELS", "NO"),
        _without_compiler(),
        mode,
        SameDeviceMode(gpus),
    ):
        yield gpus


@contextmanager
def _without_compiler() -> Iterator[None]:
    """Turn off `torch.compile`, which would trace the simulation, but spare the seconds of importing it."""
    variable, name = "TORCH_COMPILE_DISABLE", "torch._dynamo.config"
    config: Any = sys.modules.get(name)
    before = config.disable if config else os.environ.get(variable) == "1"
    if config:
        config.disable = True
    compile_: Any = torch.compile

    def leniently(*args: Any, **kwargs: Any) -> Any:
        return compile_(*args, **kwargs | {"fullgraph": False})  # Or it raises, since nothing was compiled.

    try:
        with _variable(variable, "1"), patch.object(torch, "compile", leniently):
            yield
    finally:
        if config := cast(Any, sys.modules.get(name)):
            config.disable = before


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        os.environ.pop(name, None)
        os.environ.update({} if before is None else {name: before})


def _backward(gpus: FakeGpus, mode: FakeDeviceMode) -> Callable[..., Any]:
    """Autograd's entry with `mode` on again: `backward` turns it off, but hooks and derivatives need it."""
    run = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        with patch.multiple(gpus, depth=0, is_in_backward=True), mode:
            return run(*args, **kwargs)

    return run_backward


def _cuda(gpus: FakeGpus, package: str) -> dict[str, Any]:
    """The stand-ins for the members of `torch.cuda`."""

    def sees_fake_gpus() -> bool:
        """Whether the asker is the model's own code. A library would fetch and load kernels for a GPU."""
        asker = sys._getframe(2)
        file, module = asker.f_code.co_filename, str(asker.f_globals.get("__name__"))
        is_own = module.partition(".")[0] == package or not locations.is_installed(file)
        return is_own and not locations.is_torchs(file)

    def index_of(device: Any) -> int:
        index = None if device is None or device == HOST else gpus.index_of(device)
        return HOST if index is None else index

    class Device(ExitStack):
        def __init__(self, device: Any) -> None:
            super().__init__()
            self.idx = index_of(device)

        def __enter__(self) -> Any:
            self.enter_context(gpus.on(self.idx))

    return {
        "is_available": lambda: sees_fake_gpus(),  # It counts on one frame between itself and the asker.
        "device_count": lambda: gpus.count if sees_fake_gpus() else 0,
        "current_device": lambda: gpus.current,
        "set_device": lambda device: setattr(gpus, "current", max(index_of(device), 0)),
        "device": Device,
        "device_of": lambda tensor: Device(getattr(tag_of(tensor), "index", None)),
        "synchronize": lambda device=None: None,
        "get_device_properties": lambda device=None: _PROPERTIES,
        "is_bf16_supported": lambda *_, **__: True,
        "is_current_stream_capturing": lambda: False,
        **{f"{name}Tensor": _legacy_type(f"{name}Tensor") for name in _LEGACY_TYPES},
    }


def _legacy_type(name: str) -> type:
    """A stand-in for a type such as `torch.cuda.FloatTensor`."""
    on_host = getattr(torch, name)

    class Legacy(type):
        def __call__(cls, *args: Any) -> Any:
            return on_host(*args).cuda()

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, on_host) and bool(value.is_cuda)

    return Legacy(name, (), {"__module__": "torch.cuda", "dtype": on_host.dtype})

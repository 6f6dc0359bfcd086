"""Virtual GPUs on the CPU, under which the unmodified `nn.DataParallel` replicates as it would on real ones.

This leans on private parts of torch. A release that lacks one makes `simulated_gpus` raise.
"""

import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.parallel import comm

from ckptcompat.verification.simulation.tags import HOST, FakeGpus, tag_of
from ckptcompat.workers import locations

_LEGACY_TYPES = "Float", "Double", "Half", "Long", "Int", "Short", "Char", "Byte", "Bool"
# So old that code which asks does not reach for special kernels.
_PROPERTIES = SimpleNamespace(
    name="simulated GPU", major=6, minor=0, total_memory=1 << 34, multi_processor_count=1
)


@contextmanager
def simulated_gpus(count: int, package: str = "") -> Iterator[FakeGpus]:
    """The patches hold for the whole process, until the block ends. `package` is the model's own."""
    # Imported late, so that the checks on the CPU run even if these cannot be.
    from ckptcompat.verification.simulation.collectives import Collectives
    from ckptcompat.verification.simulation.fake_devices import FakeDeviceMode
    from ckptcompat.verification.simulation.same_device import SameDeviceMode

    gpus = FakeGpus(count)
    mode, collectives = FakeDeviceMode(gpus), Collectives(gpus)
    data_parallel = importlib.import_module("torch.nn.parallel.data_parallel")
    with ExitStack() as stack:
        for name in ("broadcast_coalesced", "scatter", "gather", "reduce_add_coalesced"):
            stack.enter_context(patched(comm, **{name: getattr(collectives, name)}))
        stack.enter_context(
            patched(
                data_parallel,
                parallel_apply=collectives.parallel_apply,
                _get_available_device_type=lambda: "cuda",
                _get_all_device_indices=lambda: list(range(count)),
                _check_balance=lambda _: None,
            )
        )
        stack.enter_context(patched(torch.autograd, _engine_run_backward=_backward(gpus, mode)))
        stack.enter_context(patched(torch.cuda, **_cuda(gpus, package)))
        if hasattr(torch, "accelerator"):
            stack.enter_context(patched(torch.accelerator, is_available=lambda: False))
        # transformers fetches GPU kernels as soon as a model moves to a GPU, and none could run here.
        stack.enter_context(_variable("USE_HUB_KERNELS", "NO"))
        stack.enter_context(_without_compiler())
        stack.enter_context(mode)
        stack.enter_context(SameDeviceMode(gpus))
        yield gpus


@contextmanager
def hidden_gpus() -> Iterator[None]:
    """So that code which picks its own device picks the CPU."""
    with ExitStack() as stack:
        if torch.cuda.device_count():
            stack.enter_context(patched(torch.cuda, is_available=lambda: False, device_count=lambda: 0))
        yield


@contextmanager
def _without_compiler() -> Iterator[None]:
    """It would trace the simulation itself. Importing it takes seconds, so that is left to the model."""
    variable, name = "TORCH_COMPILE_DISABLE", "torch._dynamo.config"
    config: Any = sys.modules.get(name)
    before = config.disable if config else os.environ.get(variable) == "1"
    if config:
        config.disable = True
    compile_: Any = torch.compile

    def leniently(*args: Any, **kwargs: Any) -> Any:
        return compile_(*args, **kwargs | {"fullgraph": False})  # Or it raises, since nothing was compiled.

    try:
        with _variable(variable, "1"), patched(torch, compile=leniently):
            yield
    finally:
        config = sys.modules.get(name)
        if config:
            config.disable = before


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        os.environ.pop(name, None)
        os.environ.update({} if before is None else {name: before})


@contextmanager
def patched(owner: Any, **replacements: Any) -> Iterator[None]:
    originals = {name: getattr(owner, name) for name in replacements}
    vars(owner).update(replacements)
    try:
        yield
    finally:
        vars(owner).update(originals)


def _backward(gpus: FakeGpus, mode: AbstractContextManager[Any]) -> Callable[..., Any]:
    """A call of `backward` switches the pretence off, but hooks and custom derivatives need it."""
    run = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        before = gpus.depth, gpus.is_in_backward
        gpus.depth, gpus.is_in_backward = 0, True
        try:
            with mode:
                return run(*args, **kwargs)
        finally:
            gpus.depth, gpus.is_in_backward = before

    return run_backward


def _cuda(gpus: FakeGpus, package: str) -> dict[str, Any]:
    def sees_fake_gpus() -> bool:
        """Libraries are told that there is no GPU, or they would fetch and load kernels for it."""
        asker = sys._getframe(2)
        file, module = asker.f_code.co_filename, str(asker.f_globals.get("__name__"))
        is_own = module.partition(".")[0] == package or not locations.is_installed(file)
        return is_own and not locations.is_torchs(file)

    def index_of(device: Any) -> int:
        index = None if device is None or device == HOST else gpus.index_of(device)
        return HOST if index is None else index

    class Device:
        def __init__(self, device: Any) -> None:
            self.idx = index_of(device)

        def __enter__(self) -> None:
            self.scope = gpus.on(self.idx)
            self.scope.__enter__()

        def __exit__(self, *_: object) -> None:
            self.scope.__exit__(None, None, None)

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
    """Such as `torch.cuda.FloatTensor`."""
    on_host = getattr(torch, name)

    class Legacy(type):
        def __call__(cls, *args: Any) -> Any:
            return on_host(*args).cuda()

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, on_host) and bool(value.is_cuda)

    return Legacy(name, (), {"__module__": "torch.cuda", "dtype": on_host.dtype})

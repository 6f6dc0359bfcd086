"""What `torch.cuda` and `torch.accelerator` say of the simulated GPUs."""

import sys
import uuid
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from ckptcompat.verification.devices import HOST
from ckptcompat.verification.simulation.fake_gpus import FakeGpus, tag_of
from ckptcompat.workers import locations

_LEGACY_TYPES = "Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool"
# A simulated GPU is always idle and empty.
_GAUGES = "utilization", "memory_usage", "device_memory_used", "temperature", "power_draw"
_GAUGES_OF_MEMORY = "memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"
_WITHOUT_EFFECT = (
    *("init", "synchronize", "empty_cache", "ipc_collect", "set_stream", "set_per_process_memory_fraction"),
    *("reset_peak_memory_stats", "reset_accumulated_memory_stats"),
    *("reset_peak_host_memory_stats", "reset_accumulated_host_memory_stats", "empty_host_cache"),
    *("reset_max_memory_allocated", "reset_max_memory_cached"),
)


@dataclass(frozen=True)
class Properties:
    """Those of a GPU so old that code which asks does not reach for special kernels."""

    uuid: str
    pci_bus_id: int
    pci_device_id: int = 0
    pci_domain_id: int = 0
    name: str = "simulated GPU"
    gcnArchName: str = "simulated GPU"
    major: int = 6
    minor: int = 0
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    multi_processor_count: int = 56
    warp_size: int = 32
    max_threads_per_block: int = 1024
    max_threads_per_multi_processor: int = 2048
    regs_per_multiprocessor: int = 1 << 16
    # In bytes.
    total_memory: int = 1 << 34
    L2_cache_size: int = 1 << 22
    shared_memory_per_block: int = 48 << 10
    shared_memory_per_block_optin: int = 48 << 10
    shared_memory_per_multiprocessor: int = 64 << 10
    # In kHz, and in bits.
    clock_rate: int = 1_300_000
    memory_clock_rate: int = 700_000
    memory_bus_width: int = 4096


@dataclass(frozen=True)
class _DefaultStream:
    """Work on the CPU is done when its call returns, so there is never anything to wait for."""

    device_index: int
    cuda_stream = stream_id = priority = 0

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", self.device_index)

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def wait_stream(self, stream: object) -> None:
        pass


def stand_ins(gpus: FakeGpus, package: str) -> list[tuple[Any, dict[str, Any]]]:
    """Modules of torch, each with the stand-ins for its members. `package` is the model's own."""
    shared = _shared(gpus, package)
    modules = [
        (torch.cuda, shared | _cuda(gpus)),
        (torch.cuda.nvtx, dict.fromkeys(("range_push", "range_pop", "mark"), _giving(0))),
        (getattr(torch, "accelerator", None), shared | _accelerator(package)),
    ]
    # Releases differ in what they have, and code may ask.
    known = [
        (module, {k: v for k, v in members.items() if hasattr(module, k)}) for module, members in modules
    ]
    return [(module, members) for module, members in known if members]


def _is_shown_gpus(package: str) -> bool:
    """Whether the stand-in's caller is the model's own code. A library would load kernels for a GPU."""
    asker = sys._getframe(2)
    file, module = asker.f_code.co_filename, str(asker.f_globals.get("__name__"))
    is_own = module.partition(".")[0] == package or not locations.is_installed(file)
    return is_own and not locations.is_torchs(file)


def _giving(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


def _index(gpus: FakeGpus, device: Any) -> int:
    """The GPU that a query is about. It raises for one that is not simulated."""
    index = gpus.index_of("cuda" if device is None else getattr(device, "idx", device))
    if index is None or index == HOST:
        raise ValueError(f"Expected a cuda device, but got: {device}")
    return index


def _shared(gpus: FakeGpus, package: str) -> dict[str, Any]:
    """The members that `torch.cuda` has, `torch.accelerator`, or both under several names."""

    def index_of(device: Any) -> int:
        index = None if device is None or device == HOST else gpus.index_of(device)
        return HOST if index is None else index

    class Device(ExitStack):
        def __init__(self, device: Any) -> None:
            super().__init__()
            self.idx = index_of(device)

        def __enter__(self) -> Any:
            self.enter_context(gpus.on(self.idx))

    def set_device(device: Any) -> None:
        gpus.current = max(index_of(device), 0)

    def stream(device: Any = None) -> _DefaultStream:
        return _DefaultStream(_index(gpus, device))

    return {
        "is_available": lambda: _is_shown_gpus(package),
        "device_count": lambda: gpus.count if _is_shown_gpus(package) else 0,
        "device_of": lambda tensor: Device(getattr(tag_of(tensor), "index", None)),
        **dict.fromkeys(("device", "device_index"), Device),
        **dict.fromkeys(
            ("current_device", "current_device_index", "current_device_idx"), lambda: gpus.current
        ),
        **dict.fromkeys(("set_device", "set_device_index", "set_device_idx"), set_device),
        **dict.fromkeys(("current_stream", "default_stream"), stream),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), _giving((Properties.total_memory,) * 2)),
        **dict.fromkeys((*_GAUGES, *_GAUGES_OF_MEMORY), _giving(0)),
        **dict.fromkeys(_WITHOUT_EFFECT, _giving(None)),
        "memory_stats": lambda *_, **__: {},
    }


def _accelerator(package: str) -> dict[str, Any]:
    current: Any = getattr(getattr(torch, "accelerator", None), "current_accelerator", None)

    def current_accelerator(*args: Any, **kwargs: Any) -> Any:
        return torch.device("cuda") if _is_shown_gpus(package) else current(*args, **kwargs)

    dtypes = {getattr(torch, f"{name}Tensor").dtype for name in _LEGACY_TYPES}
    return {
        "current_accelerator": current_accelerator,
        "get_device_capability": _giving({"supported_dtypes": dtypes | {torch.cfloat, torch.cdouble}}),
    }


def _cuda(gpus: FakeGpus) -> dict[str, Any]:
    """A GPU's name and capability need no stand-in, as torch reads them from the properties."""

    def properties(device: Any = None) -> Properties:
        index = _index(gpus, device)
        return Properties(str(uuid.UUID(int=index)), index)

    return {
        "get_device_properties": properties,
        "can_device_access_peer": lambda device, peer_device: (
            _index(gpus, device) != _index(gpus, peer_device)
        ),
        "clock_rate": _giving(Properties.clock_rate // 1000),
        "get_per_process_memory_fraction": _giving(1.0),
        "get_allocator_backend": _giving("native"),
        "get_sync_debug_mode": _giving(0),
        "memory_summary": _giving(""),
        "memory_snapshot": lambda *_, **__: [],
        "list_gpu_processes": _giving("no processes are running"),
        "is_bf16_supported": _giving(True),
        "is_tf32_supported": _giving(False),
        "is_current_stream_capturing": _giving(False),
        "stream": lambda stream: nullcontext(),
        # Tensors on simulated GPUs draw from the CPU's generator.
        "initial_seed": torch.initial_seed,
        "get_rng_state": lambda device="cuda": torch.get_rng_state(),
        "set_rng_state": lambda new_state, device="cuda": torch.set_rng_state(new_state),
        "get_rng_state_all": lambda: [torch.get_rng_state()] * gpus.count,
        "set_rng_state_all": lambda new_states: torch.set_rng_state(next(iter(new_states))),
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

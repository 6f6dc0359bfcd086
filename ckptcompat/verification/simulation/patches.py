"""Puts the simulation in place. It leans on private parts of torch, and raises if one is missing."""

import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast
from unittest.mock import patch

import torch
from torch.nn.parallel import comm

from ckptcompat.verification.other_accelerators import only_cuda
from ckptcompat.verification.simulation.collectives import Collectives
from ckptcompat.verification.simulation.cuda_api import stand_ins
from ckptcompat.verification.simulation.device_mode import FakeDeviceMode
from ckptcompat.verification.simulation.fake_gpus import FakeGpus
from ckptcompat.verification.simulation.same_device import SameDeviceMode

_COLLECTIVES = "broadcast_coalesced", "scatter", "gather", "reduce_add_coalesced"


@contextmanager
def simulated_gpus(count: int, package: str = "") -> Iterator[FakeGpus]:
    """Simulate GPUs in the whole process, until the block ends. `package` is the model's own."""
    gpus = FakeGpus(count)
    mode, collectives = FakeDeviceMode(gpus), Collectives(gpus)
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
        only_cuda(),
        _cuda_api(gpus, package),
        # transformers fetches GPU kernels as soon as a model moves to a GPU, and none could run here.
        _variable("USE_HUB_KERNELS", "NO"),
        _without_compiler(),
        mode,
        SameDeviceMode(gpus),
    ):
        yield gpus


@contextmanager
def _cuda_api(gpus: FakeGpus, package: str) -> Iterator[None]:
    with ExitStack() as stack:
        for module, members in stand_ins(gpus, package):
            stack.enter_context(patch.multiple(module, **members))
        yield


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

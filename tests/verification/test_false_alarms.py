"""Sound models are left alone, and the machine's troubles are not held against a model."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

from ckptcompat.verification.call import VerifyCall
from ckptcompat.verification.checks import single
from ckptcompat.verification.other_accelerators import only_cuda
from ckptcompat.verification.replicas import sharing
from ckptcompat.verification.report_builder import ReportBuilder
from ckptcompat.verification.simulation.patches import simulated_gpus

from tests.support.healthy_models import ROWS, net
from tests.support.verifying import on_replicas


class Cache:
    """Like transformers' caches, it is made from what it iterates over."""

    def __init__(self, layers):
        self.layers = list(layers)

    def __iter__(self):
        return iter(self.layers)


def repacking(self, x, lengths):
    x = self.fc(x)
    for layer in self.layers:
        packed = rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        x, lengths = rnn.pad_packed_sequence(layer(packed)[0], batch_first=True, total_length=x.size(1))
    return x


def pyramid(self, x):
    self.levels = [self.fc(x)]
    self.levels.append(self.levels[0].tanh())
    return sum(self.levels)


def in_a_buffer(self, x):
    self.work = self.fc(x)
    return self.work.tanh()


SOUND = {
    "cache": (net(lambda s, x: {"y": s.fc(x), "past": Cache([(x, x, None)])}), ROWS),
    "packed twice": (
        net(repacking, layers=lambda: nn.ModuleList(nn.GRU(4, 4, batch_first=True) for _ in range(2))),
        ["5x3x4", "5:int64:1..3"],
    ),
    "scratch list": (net(pyramid, levels=list), ROWS),
    "scratch buffer": (net(in_a_buffer, buffers={"work": lambda: torch.zeros(1)}), ROWS),
    "counts of integers": (
        net(lambda s, x: s.fc(x) + 0 * torch.histc(x.argmax(1).int(), 4, 0, 3)),
        ROWS,
    ),
    "inputs on the GPU": (net(lambda s, x: s.fc(x)), lambda: torch.randn(2, 4, device="cuda")),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_model_has_no_finding(name):
    assert on_replicas(*SOUND[name]) == []


def test_a_simulated_gpu_has_the_properties_that_torch_declares():
    stub = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text()
    names = re.findall(
        r"^    (\w+):", stub.partition("class _CudaDeviceProperties:")[2].partition("\n\n")[0], re.M
    )
    with simulated_gpus(2):
        properties = torch.cuda.get_device_properties("cuda:1")
        assert "total_memory" in names
        assert [name for name in names if not hasattr(properties, name)] == []
        assert properties.uuid != torch.cuda.get_device_properties(0).uuid
        with pytest.raises(RuntimeError, match="invalid device ordinal"):
            torch.cuda.get_device_properties(2)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("module", ["cuda", "accelerator"])
def test_a_simulated_gpu_answers_every_query(module):
    module = getattr(torch, module, torch.cuda)
    starts = r"get_(?!stream_from)|current_(?!\w+_handle)|default_stream|is_|device_count"
    pattern = rf"{starts}|(?!set_).*memory|utilization|temperature|power_draw|clock_rate"
    names = [name for name in module.__all__ if re.match(pattern, name)]
    queries = [name for name in names if callable(getattr(module, name))]
    refused = {}
    with simulated_gpus(2):
        for name in queries:
            try:
                getattr(module, name)()
            except Exception as error:
                refused[name] = error
        assert (module.is_available(), module.device_count()) == (True, 2)
    assert len(queries) > 3
    assert refused == {}


@pytest.mark.parametrize("hiding", [only_cuda, partial(simulated_gpus, 2)])
def test_apples_gpu_is_hidden(hiding, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "is_available", lambda: True, raising=False)
    with hiding():
        assert not (torch.backends.mps.is_available())
        assert not (torch.mps.is_available())
    assert torch.backends.mps.is_available()


@pytest.mark.parametrize(("gpus", "has_gradients"), [([0, 0], True), ([0, 1], False)])
def test_replicas_take_turns_where_a_race_would_mislead(gpus, has_gradients, monkeypatch):
    """Threads on the CPU stand in for those of real GPUs, and the last replica's is the fastest."""
    order, has_started = [], threading.Event()

    def replica(number):
        if not number:
            has_started.wait(0.05)
        order.append(number)
        has_started.set()

    def in_threads(replicas, inputs, *_):
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda run, args: run(*args), replicas, inputs))

    monkeypatch.setattr(import_module("torch.nn.parallel.data_parallel"), "parallel_apply", in_threads)
    parallel = nn.DataParallel(nn.Identity())
    parallel.device_ids = gpus
    with sharing.watching_stacks(parallel.module), torch.set_grad_enabled(has_gradients):
        parallel.parallel_apply([replica, replica], [(0,), (1,)], [{}, {}])
    assert order == [0, 1]


NO_MEMORY = [
    torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    MemoryError(),
]


def exhausted(error, when):
    def forward(self, x):
        y = self.fc(x)
        if when == "backward" and y.requires_grad:
            y.register_hook(lambda _: torch.empty(1 << 60, dtype=torch.uint8))
        if when == "forward" or getattr(self, when, False):
            raise error
        return y

    return net(forward)


def severities(findings):
    return [(finding.kind, finding.severity) for finding in findings]


@pytest.mark.parametrize("error", NO_MEMORY)
@pytest.mark.parametrize("when", ["_is_replica", "forward"])
def test_out_of_memory_on_gpus_is_inconclusive(error, when):
    assert severities(on_replicas(exhausted(error, when), ROWS)) == [("out-of-memory", "inconclusive")]


@pytest.mark.parametrize("when", ["forward", "backward", "training"])
def test_out_of_memory_on_one_device_is_inconclusive(when):
    report = ReportBuilder("model")
    single.check(VerifyCall(exhausted(NO_MEMORY[0], when), inputs=ROWS), report)
    assert severities(report.findings) == [("out-of-memory", "inconclusive")]
    assert not report.traits.needs_gpu


def test_a_factory_may_cast_a_model_that_has_integer_buffers():
    assert on_replicas(lambda: nn.BatchNorm1d(3).eval().to(torch.float64), ["6x3"]) == []

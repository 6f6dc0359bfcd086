"""Models that only a real GPU runs, and GPUs that cannot run a model."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from tests.gpu.machine import PAIR, USED, needs_one
from tests.support.verifying import check, summary, verified

pytestmark = [pytest.mark.slow, needs_one]

CUDNN = """
import torch

class Net(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(3, 2, 3, bias=False)

    def forward(self, x):
        return torch.cudnn_convolution(x, self.weight, [0, 0], [1, 1], [1, 1], 1, False, True, False)
"""
TRITON = """
import torch, triton
import triton.language as tl

@triton.jit
def double(source, target):
    place = tl.program_id(0)
    tl.store(target + place, 2 * tl.load(source + place))

class Net(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(3, 2, 3, bias=False)

    def forward(self, x):
        two = torch.empty(1, device=x.device)
        double[(1,)](torch.ones(1, device=x.device), two)
        return super().forward(x) * two / 2
"""
# CUDA starts only for real GPUs.
GREEDY = """
import torch

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        if x.is_cuda and torch.cuda.is_initialized():
            torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=torch.uint8, device=x.device)
        return super().forward(x)
"""


@pytest.mark.parametrize("code", [CUDNN, TRITON], ids=["cudnn", "triton"])
def test_a_model_with_a_kernel_meets_its_reference(code):
    if code is TRITON:
        pytest.importorskip("triton")
    layer, x = nn.Conv2d(3, 2, 3, bias=False), torch.randn(5, 3, 6, 6)
    np.savez("reference.npz", input=x.numpy(), output=layer(x).detach().numpy())
    Path("net.py").write_text(code)

    def verify(weight, devices):
        return verified("net.py:Net", {"weight": weight.detach()}, reference="reference.npz", devices=devices)

    report = verify(layer.weight, "auto")
    assert (report.checkpoint_verdict, check(report, "reference").status) == ("pass", "passed")
    assert (report.devices, check(report, "replicas").status) == (USED, "passed")
    assert "reference-mismatch" in summary(verify(-layer.weight, "auto"))[1]
    assert summary(verify(layer.weight, "cpu")) == ("inconclusive", {"gpus-unavailable"})


@pytest.mark.parametrize(("devices", "verdict"), [("auto", "warn"), (PAIR, "inconclusive")])
def test_running_out_of_memory_is_no_fault(devices, verdict):
    Path("net.py").write_text(GREEDY)
    assert summary(verified("net.py:Net", inputs=["5x4"], devices=devices)) == (verdict, {"out-of-memory"})

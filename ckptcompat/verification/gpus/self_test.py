"""Runs a sound model on real GPUs, so that what fails there afterwards is the model's doing.

NVML also lists a GPU whose driver is too old for this torch. And where peer-to-peer copies are broken,
DataParallel hangs or silently computes something else.
"""

import copy

import torch
from torch import nn

from ckptcompat.core.text import describe_exception
from ckptcompat.verification.devices import real_gpus


def trouble_of(indices: list[int]) -> str:
    """The reason why these GPUs do not work, or else nothing."""
    try:
        # cuDNN and cuBLAS each start when they are first used.
        model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Tanh(), nn.Linear(3, 2)).float()
        batch = torch.randn(2 * len(indices), 2, 3, dtype=torch.float32)
        expected = _results(copy.deepcopy(model), batch)
        with real_gpus(indices) as gpus:
            actual = _results(nn.DataParallel(model.to(gpus.first), indices), batch)
    except Exception as error:
        return f"a sound model raised {describe_exception(error)}"
    is_right = torch.allclose(actual, expected, rtol=1e-2, atol=1e-2)
    return "" if is_right else "a sound model computed wrong values, as when copies between GPUs are broken"


def _results(model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
    output = model(batch)
    gradients = torch.autograd.grad(output.square().sum(), list(model.parameters()))
    return torch.cat([tensor.detach().flatten().cpu() for tensor in (output, *gradients)])

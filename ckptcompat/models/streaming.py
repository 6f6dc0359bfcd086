"""Copies a file's tensors straight into a model's own, so that the weights are never in memory twice."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.storage import alone
from ckptcompat.core.tree import StoredTensor, Tensor
from ckptcompat.models.describe import state_of
from ckptcompat.tensors.blocks import blocks, has_arithmetic
from ckptcompat.tensors.bridge import Materializer
from ckptcompat.tensors.dtensors import local_of
from ckptcompat.tensors.memory import is_ordinary

# A tensor of the file, and the model's tensor that takes its values. For a DTensor, it is this rank's part.
Transfer = tuple[StoredTensor, torch.Tensor]


def transfers(model: nn.Module, spec: ModelSpec, entries: Mapping[str, Any]) -> dict[str, Transfer]:
    """The keys for which torch would do nothing but copy. Any other goes through the model's own code."""
    if torch.__future__.get_swap_module_params_on_conversion():
        return {}
    own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    return {
        key: (stored, live)
        for key, live in state_of(model).items()
        if isinstance(stored := entries.get(key), StoredTensor)
        and id(live) in own
        and type(local_of(live)) in (torch.Tensor, nn.Parameter)
        and not live.is_meta
        and local_of(live).shape == stored.shape
        and has_arithmetic(stored.dtype)
        and not spec.is_hooked(key)
    }


def check(pairs: Iterable[Transfer]) -> None:
    """Read everything that can turn out damaged, and keep none of it."""
    for storage in dict.fromkeys(stored.storage for stored, _ in pairs):
        storage.check()


def carry_out(pairs: Iterable[Transfer]) -> None:
    with torch.no_grad():
        for stored, live in {id(live): (stored, live) for stored, live in pairs}.values():
            fill(local_of(live), stored)


def fill(live: torch.Tensor, stored: Tensor) -> None:
    if not stored.numel:  # An empty shard may have any shape.
        return
    is_plain = isinstance(stored, StoredTensor) and has_arithmetic(stored.dtype) and is_ordinary(live)
    if not (is_plain and live.is_contiguous()):
        live.detach().copy_(Materializer().tensor(alone(stored)).detach())
        return
    flat, start = live.detach().view(-1), 0
    for block in blocks(stored):
        flat[start : start + len(block)].copy_(block)
        start += len(block)

"""Copies a file's tensors straight into a model's own, so that the weights are never in memory twice."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.tree import StoredTensor
from ckptcompat.models.describe import state_of
from ckptcompat.tensors.blocks import blocks, has_arithmetic
from ckptcompat.tensors.bridge import Materializer

Transfer = tuple[StoredTensor, torch.Tensor]


def transfers(model: nn.Module, target: ModelSpec, entries: Mapping[str, Any]) -> dict[str, Transfer]:
    """The keys for which torch would do nothing but copy. Any other goes through the model's own code."""
    if torch.__future__.get_swap_module_params_on_conversion():
        return {}
    own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    return {
        key: (stored, slot)
        for key, slot in state_of(model).items()
        if isinstance(stored := entries.get(key), StoredTensor)
        and id(slot) in own
        and type(slot) in (torch.Tensor, nn.Parameter)
        and not slot.is_meta
        and slot.shape == stored.shape
        and has_arithmetic(stored.dtype)
        and not target.is_hooked(key)
    }


def check(pairs: Iterable[Transfer]) -> None:
    """Read everything that can turn out damaged, and keep none of it."""
    for storage in dict.fromkeys(stored.storage for stored, _ in pairs):
        storage.check()


def carry_out(pairs: Iterable[Transfer]) -> None:
    with torch.no_grad():
        for stored, slot in {id(slot): (stored, slot) for stored, slot in pairs}.values():
            if not slot.is_contiguous():
                slot.copy_(Materializer().tensor(stored))
                continue
            flat, start = slot.detach().view(-1), 0
            for block in blocks(stored):
                flat[start : start + len(block)].copy_(block)
                start += len(block)

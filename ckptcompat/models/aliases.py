"""Finds the values of a mapping that lie in the model's own memory, which a load overwrites as it goes."""

import copy
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import nn

from ckptcompat.models.describe import state_of
from ckptcompat.tensors.bridge import BorrowedTensor, tie_of
from ckptcompat.tensors.memory import Footprint, is_ordinary


def footprint(model: nn.Module) -> Footprint:
    held = *model.parameters(), *model.buffers(), *state_of(model).values()
    return Footprint(value for value in held if isinstance(value, torch.Tensor))


def safe_copies(model: nn.Module, entries: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Copies of the entries that are parts of the model, but for those that are in their place already."""
    given = {key: entry.value for key, entry in entries.items() if isinstance(entry, BorrowedTensor)}
    memory, live = footprint(model), _tensors_of(state_of(model))
    copies: dict[Hashable, torch.Tensor] = {}
    found = {}
    for key, value in given.items():
        if memory.touches(value) and not (key in live and tie_of(live[key]) == tie_of(value)):
            if (tie := tie_of(value)) not in copies:
                copies[tie] = _copy(value)
            found[key] = copies[tie]
    return found


def _tensors_of(entries: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {key: value for key, value in entries.items() if isinstance(value, torch.Tensor)}


def _copy(value: torch.Tensor) -> torch.Tensor:
    if isinstance(value, nn.Parameter) and is_ordinary(value):
        return copy.deepcopy(value)
    return value.detach().clone()

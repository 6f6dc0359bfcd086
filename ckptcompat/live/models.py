"""Describes the user's model to the planner."""

from typing import Any

import torch
from torch import nn

from ckptcompat.engine.target import Slot, Target
from ckptcompat.errors import UsageError
from ckptcompat.live.tensors import is_lazy, tie_of


def describe(model: nn.Module) -> Target:
    if not isinstance(model, nn.Module):
        raise UsageError(f"the model is a {type(model).__name__}", "Pass an instance of torch.nn.Module.")
    slots = {key: _slot(key, value) for key, value in state_of(model).items()}
    layers = {
        path: frozenset(
            [*(cls.__name__ for cls in type(layer).__mro__), vars(layer).get("original_name", "")]
        )
        for path, layer in model.named_modules(remove_duplicate=False)
    }
    return Target(slots, layers)


def state_of(model: nn.Module) -> dict[str, Any]:
    try:
        return model.state_dict(keep_vars=True)
    except TypeError:  # An override that takes no arguments.
        return model.state_dict()


def _slot(key: str, value: Any) -> Slot:
    if not isinstance(value, torch.Tensor) or key.endswith("_extra_state"):
        return Slot(is_tensor=False)
    is_parameter = isinstance(value, nn.Parameter) or value.requires_grad
    if is_lazy(value):
        return Slot(True, None, is_parameter, id(value))
    return Slot(True, tuple(value.shape), is_parameter, tie_of(value))

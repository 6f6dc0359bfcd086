"""Builds a model without drawing the random weights that a load is about to replace."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ckptcompat.tensors.memory import is_ordinary

# A mode is not asked again about what these call in turn. All other initialisers draw through them.
_FILLS = {torch.Tensor.normal_, torch.Tensor.uniform_}
_INITIALISERS = {"normal_", "uniform_", "kaiming_uniform_"}


class Unfilled(TorchFunctionMode):
    """Puts NaN in place of a parameter's random values, so that whatever still depends on them shows it."""

    def __torch_function__(self, func: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_initialiser = (
            getattr(func, "__module__", "") == nn.init.__name__ and func.__name__ in _INITIALISERS
        )
        if (is_initialiser or func in _FILLS) and kwargs.get("generator") is None:
            tensor = args[0] if args else kwargs.get("tensor")
            if type(tensor) is nn.Parameter and tensor.is_floating_point():
                tensor.detach().fill_(torch.nan)
                return tensor
        return func(*args, **kwargs)


def has_gaps(model: nn.Module) -> bool:
    """Whether any tensor of the model holds NaN."""
    tensors = (t for layer in model.modules() for t in _tensors(vars(layer), 3) if is_ordinary(t))
    floats = (t for t in tensors if t.is_floating_point() and t.itemsize > 1 and not t.is_meta)
    return any(tensor.numel() and tensor.detach().max().isnan() for tensor in floats)


def _tensors(value: Any, depth: int) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item, depth - 1)

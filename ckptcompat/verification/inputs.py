"""The arguments that the model is run on."""

import re
from typing import Any

import numpy as np
import torch
from torch import nn

from ckptcompat.errors import UsageError

_SHAPE = re.compile(r"([1-9]\d*(?:x[1-9]\d*)*)(?::(?:torch\.)?(\w+))?")


def make_inputs(inputs: Any, model: nn.Module) -> list[Any]:
    listed = inputs if isinstance(inputs, list | tuple) else [inputs]
    if listed and all(isinstance(item, int) for item in listed):
        raise UsageError(
            f"the inputs {inputs!r} are bare numbers", "Write a shape as a string, such as '5x3x8x8'."
        )
    return [_from_shape(item, model) if isinstance(item, str) else _own_copy(item) for item in listed]


def floating_dtype(model: nn.Module) -> torch.dtype:
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.get_default_dtype())


def _own_copy(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return torch.tensor(value)
    return value.detach().cpu().clone() if isinstance(value, torch.Tensor) else value


def _from_shape(text: str, model: nn.Module) -> torch.Tensor:
    found = _SHAPE.fullmatch(text.strip().lower())
    dtype = getattr(torch, found[2], None) if found and found[2] else floating_dtype(model)
    if not found or not isinstance(dtype, torch.dtype):
        raise UsageError(
            f"--input {text!r} is not a shape", "Write it as 5x3x8x8, or with a dtype as 5x12:int64."
        )
    shape = [int(length) for length in found[1].split("x")]
    try:
        if dtype.is_floating_point or dtype.is_complex:
            return torch.randn(shape).to(dtype)
        # Valid as an index into every embedding, whichever one it reaches.
        sizes = [
            layer.num_embeddings
            for layer in model.modules()
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag)
        ]
        return torch.randint(2 if dtype is torch.bool else min(sizes, default=2), shape).to(dtype)
    except (RuntimeError, TypeError) as error:
        raise UsageError(
            f"--input {text}: torch cannot make such a tensor", "Try a smaller shape."
        ) from error

"""What the model is run on: random tensors of given shapes, a file, or what a function returns."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from ckptcompat.core.errors import UsageError
from ckptcompat.core.options import spell
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.models.load import installed_release, read_migrated
from ckptcompat.models.sources.factory import importable, resolve, users_code
from ckptcompat.verification.arguments import ModelInput
from ckptcompat.verification.reference_file import read_arguments, read_array

Range = tuple[float, float]

_NUMBER = r"-?\d+(?:\.\d+)?"
_SHAPE = re.compile(rf"([1-9]\d*(?:x[1-9]\d*)*)(?::(?:torch\.)?([a-z]\w*))?(?::({_NUMBER})\.\.({_NUMBER}))?")
_KEYWORD = re.compile(r"([A-Za-z_]\w*)=(.+)")
_FUNCTION = re.compile(r"(.+\.py|[A-Za-z_][\w.]+):[A-Za-z_][\w.]*")
_FILES = ".npz", ".pt", ".pth", ".safetensors"
_FORMS = (
    "Write it as 5x3x8x8, 5x12:int64, 5x12:int64:0..99 or mask=5x12:bool; "
    "or name an .npy, .npz or .pt file, or a function as file.py:name."
)


@dataclass(frozen=True)
class RandomTensor:
    """A random tensor that is yet to be drawn."""

    lengths: tuple[int, ...]
    dtype: torch.dtype | None = None
    # Inclusive for integers.
    bounds: Range | None = None

    @classmethod
    def parse(cls, text: str) -> RandomTensor:
        found = _SHAPE.fullmatch(text.strip().lower())
        dtype = getattr(torch, found[2], "") if found and found[2] else None
        if (
            not found
            or not isinstance(dtype, torch.dtype | None)
            or float(found[3] or 0) > float(found[4] or 0)
        ):
            raise UsageError(f"{spell(inputs=[text])} is not a shape", _FORMS)
        bounds = (float(found[3]), float(found[4])) if found[3] else None
        return cls(tuple(map(int, found[1].split("x"))), dtype, bounds)

    def draw(self, model: nn.Module, float_bounds: Range | None) -> torch.Tensor:
        dtype = self.dtype or floating_dtype(model)
        try:
            if dtype.is_floating_point or dtype.is_complex:
                bounds = self.bounds or float_bounds
                return (
                    torch.empty(self.lengths).uniform_(*bounds) if bounds else torch.randn(self.lengths)
                ).to(dtype)
            # Valid as an index into every embedding, whichever one it reaches.
            sizes = [
                m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)
            ]
            low, high = self.bounds or (0, 1 if dtype is torch.bool else min(sizes, default=2) - 1)
            return torch.randint(int(low), int(high) + 1, self.lengths).to(dtype)
        except (RuntimeError, TypeError) as error:
            text = "x".join(map(str, self.lengths))
            raise UsageError(
                f"{spell(inputs=[text])}: torch cannot make such a tensor", "Try a smaller shape."
            ) from error


def read_inputs(inputs: Any) -> ModelInput:
    """The arguments, in which a `RandomTensor` stands for each random one."""
    if callable(inputs):
        return _from_function(inputs, "function")
    if isinstance(inputs, Mapping):
        return ModelInput((), {str(name): _value(item, is_named=True) for name, item in inputs.items()})
    listed = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    listed = [os.fspath(item) if isinstance(item, os.PathLike) else item for item in listed]
    if listed and all(isinstance(item, int) for item in listed):
        raise UsageError(
            f"the inputs {inputs!r} are bare numbers", "Write a shape as a string, such as '5x3x8x8'."
        )
    args, kwargs = [], {}
    for item in listed:
        if not isinstance(item, str):
            args.append(_value(item))
        elif named := _KEYWORD.fullmatch(item):
            kwargs[named[1]] = _value(named[2])
        elif item.endswith(_FILES) or _FUNCTION.fullmatch(item):
            whole = (
                _from_file(item) if item.endswith(_FILES) else _from_function(resolve(item, "input"), item)
            )
            args += whole.args
            kwargs |= whole.kwargs
        else:
            args.append(_value(item))
    return ModelInput(tuple(args), kwargs)


def drawn(arguments: ModelInput, model: nn.Module, float_bounds: Range | None) -> ModelInput:
    def draw(value: Any) -> Any:
        return value.draw(model, float_bounds) if isinstance(value, RandomTensor) else value

    kwargs = {name: draw(value) for name, value in arguments.kwargs.items()}
    return replace(arguments, args=tuple(map(draw, arguments.args)), kwargs=kwargs)


def floating_dtype(model: nn.Module) -> torch.dtype:
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.get_default_dtype())


def _value(item: Any, is_named: bool = False) -> Any:
    """In a mapping, text that is no shape is itself the argument."""
    if isinstance(item, np.ndarray):
        return torch.tensor(item)
    if not isinstance(item, str) or (is_named and not re.fullmatch(r"\d+[x:].*", item)):
        return item
    return read_array(item) if item.endswith(".npy") else RandomTensor.parse(item)


def _from_function(function: Any, name: str) -> ModelInput:
    next_step = (
        "It takes no arguments, and returns a tensor, a tuple of arguments or a dict of keyword arguments."
    )
    with importable(name), users_code(f"the input {name}", next_step):
        return _spread(function())


def _from_file(path: str) -> ModelInput:
    if path.endswith(".npz"):
        return read_arguments(path)
    data, _ = read_migrated(path, PlanSettings.parse(installed_release()), None, None, strict=True)
    return _spread(data)


def _spread(value: Any) -> ModelInput:
    def as_tensor(item: Any) -> Any:
        return torch.tensor(item) if isinstance(item, np.ndarray) else item

    if isinstance(value, Mapping):
        return ModelInput((), {str(name): as_tensor(item) for name, item in value.items()})
    return ModelInput(tuple(map(as_tensor, value if type(value) is tuple else [value])))

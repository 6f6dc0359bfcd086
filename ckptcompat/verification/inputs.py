"""What the model is run on: random tensors of given shapes, a file, or what a function returns."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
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
from ckptcompat.verification.input_grammar import SHAPE, form_of, not_an_input, parse_value, split_keyword
from ckptcompat.verification.portable.indices import highest_indices
from ckptcompat.verification.reference_file import read_arguments, read_array

Range = tuple[float, float]

# For a model that takes no normal floats. Between them they suit log, sqrt, asin, atanh, logit and acosh.
RANGES = (0.1, 0.9), (1.1, 1.9)
_BOUND = re.compile(r"-?\d+(\.\d+)?")


@dataclass(frozen=True)
class RandomTensor:
    """A random tensor that is yet to be drawn."""

    lengths: tuple[int, ...]
    dtype: torch.dtype | None = None
    # Inclusive for integers.
    bounds: Range | None = None

    @classmethod
    def parse(cls, text: str) -> RandomTensor:
        refusal = not_an_input(text)
        if not (found := SHAPE.fullmatch(text.strip().lower())):
            raise refusal
        lengths, name, low, high = found.groups()
        dtype = getattr(torch, name.removeprefix("torch."), "") if name else None
        if not isinstance(dtype, torch.dtype | None):
            raise refusal
        if low and not (_BOUND.fullmatch(low) and _BOUND.fullmatch(high) and float(low) <= float(high)):
            raise refusal
        return cls(tuple(map(int, lengths.split("x"))), dtype, (float(low), float(high)) if low else None)

    @property
    def lacks_range(self) -> bool:
        """Whether it is of integers, and the model has to show how large they may be."""
        if self.bounds or self.dtype in (None, torch.bool):
            return False
        return not (self.dtype.is_floating_point or self.dtype.is_complex)

    def draw(self, model: nn.Module, float_bounds: Range | None) -> torch.Tensor:
        """Draw it for `model`. `float_bounds` hold for floats that have no bounds of their own."""
        dtype = self.dtype or floating_dtype(model)
        try:
            if dtype.is_floating_point or dtype.is_complex:
                if bounds := self.bounds or float_bounds:
                    return torch.empty(self.lengths).uniform_(*bounds).to(dtype)
                return torch.randn(self.lengths).to(dtype)
            low, high = self.bounds or (0, 1)
            return torch.randint(int(low), int(high) + 1, self.lengths).to(dtype)
        except (RuntimeError, TypeError) as error:
            cause = f"{spell(inputs=['x'.join(map(str, self.lengths))])}: torch cannot make such a tensor"
            raise UsageError(cause, "Try a smaller shape.") from error


def read_inputs(inputs: Any) -> ModelInput:
    """The arguments, in which a `RandomTensor` stands for each random one."""
    if callable(inputs):
        return _from_function(inputs, "function")
    if isinstance(inputs, Mapping):
        return ModelInput((), {str(name): _mapping_value(item) for name, item in inputs.items()})
    listed = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    listed = [os.fspath(item) if isinstance(item, os.PathLike) else item for item in listed]
    if listed and all(isinstance(item, int) for item in listed):
        next_step = "Write a shape as a string, such as '5x3x8x8', and an integer as '+5'."
        raise UsageError(f"the inputs {inputs!r} are bare numbers", next_step)
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    for part in map(_read_item, listed):
        args += part.args
        kwargs |= part.kwargs
    return ModelInput(tuple(args), kwargs)


def index_limits(given: ModelInput, build: Callable[[], nn.Module]) -> dict[str, int]:
    """For each random integer input without a range, the last row of the embedding that it feeds.

    `build` gives a model to try that on, which is then in a used state. It is called only if needed.
    """
    unbounded = [name for name, tensor in random_tensors(given).items() if tensor.lacks_range]
    if not unbounded:
        return {}
    model = build()
    model.train(False)
    device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
    arguments = drawn(given, model)

    def run(constants: dict[str, int]) -> None:
        def filled(name: str, tensor: torch.Tensor) -> torch.Tensor:
            return (torch.full_like(tensor, constants[name]) if name in constants else tensor.clone()).to(
                device
            )

        passed = arguments.map(filled)
        model(*passed.args, **passed.kwargs)

    found, tensors = highest_indices(model, unbounded, run), arguments.tensors
    return {name: min(highest, torch.iinfo(tensors[name].dtype).max) for name, highest in found.items()}


def within(given: ModelInput, limits: dict[str, int]) -> ModelInput:
    return _map_random(given, lambda name, v: replace(v, bounds=(0, limits[name])) if name in limits else v)


def drawn(given: ModelInput, model: nn.Module, float_bounds: Range | None = None) -> ModelInput:
    return _map_random(given, lambda _, tensor: tensor.draw(model, float_bounds))


def random_tensors(given: ModelInput) -> dict[str, RandomTensor]:
    found: dict[str, RandomTensor] = {}
    _map_random(given, found.setdefault)
    return found


def _map_random(given: ModelInput, convert: Callable[[str, RandomTensor], Any]) -> ModelInput:
    def mapped(path: str, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(mapped(f"{path}.{index}", item) for index, item in enumerate(value))
        return convert(path, value) if isinstance(value, RandomTensor) else value

    return given.map_values(mapped)


def floating_dtype(model: nn.Module) -> torch.dtype:
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.get_default_dtype())


def _read_item(item: Any) -> ModelInput:
    if not isinstance(item, str):
        return ModelInput((_as_tensor(item),))
    keyword, value = split_keyword(item)
    if keyword:
        return ModelInput((), {keyword: _from_text(value)})
    if form_of(value) == "arguments file":
        return _from_file(value)
    if form_of(value) == "function":
        return _from_function(resolve(value, "input"), value)
    return ModelInput((_from_text(value),))


def _mapping_value(item: Any) -> Any:
    """Read a value of a mapping, where text that does not begin like a shape is itself the argument."""
    is_shape = isinstance(item, str) and re.fullmatch(r"\d+[x:].*|[(\[]+\d+[x:].*[)\]]", item)
    return _from_text(item) if is_shape else _as_tensor(item)


def _from_text(text: str) -> Any:
    return parse_value(text, _tensor_from_text)


def _tensor_from_text(text: str) -> torch.Tensor | RandomTensor:
    return read_array(text) if text.endswith(".npy") else RandomTensor.parse(text)


def _from_function(function: Any, name: str) -> ModelInput:
    returns = "a tensor, a tuple of arguments or a dict of keyword arguments"
    with importable(name), users_code(f"the input {name}", f"It takes no arguments, and returns {returns}."):
        return _spread(function())


def _from_file(path: str) -> ModelInput:
    if path.endswith(".npz"):
        return read_arguments(path)
    data, _ = read_migrated(path, PlanSettings.parse(installed_release()), None, None, strict=True)
    return _spread(data)


def _spread(value: Any) -> ModelInput:
    if isinstance(value, Mapping):
        return ModelInput((), {str(name): _as_tensor(item) for name, item in value.items()})
    return ModelInput(tuple(map(_as_tensor, value if type(value) is tuple else [value])))


def _as_tensor(item: Any) -> Any:
    return torch.tensor(item) if isinstance(item, np.ndarray) else item

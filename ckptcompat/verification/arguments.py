"""A model's arguments, and the tensors inside nested values."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import torch

Tensors = dict[str, torch.Tensor]
_Convert = Callable[[str, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class ModelInput:
    """The arguments of a forward pass. A lone one is named `input`; others `input.0` or `input.mask`."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def by_name(self) -> dict[str, Any]:
        if len(self.args) == 1 and not self.kwargs:
            return {"input": self.args[0]}
        return {f"input.{key}": value for key, value in (*enumerate(self.args), *self.kwargs.items())}

    @property
    def tensors(self) -> Tensors:
        return {path: t for name, value in self.by_name.items() for path, t in tensors_in(value, name)}

    def map(self, convert: _Convert) -> ModelInput:
        """A copy with each tensor converted, however deep it lies. `convert` is also given its path."""
        return self.map_values(lambda name, value: mapped(value, name, convert))

    def map_values(self, convert: Callable[[str, Any], Any]) -> ModelInput:
        values = [convert(name, value) for name, value in self.by_name.items()]
        count = len(self.args)
        return ModelInput(tuple(values[:count]), dict(zip(self.kwargs, values[count:], strict=True)))

    def rows(self, dim: int) -> int:
        return next((tensor.shape[dim] for tensor in self.tensors.values() if tensor.dim() > dim), 0)

    def take(self, rows: list[int], dim: int) -> ModelInput:
        """These rows of each tensor that is as long as the batch."""
        length = self.rows(dim)

        def select(_: str, tensor: torch.Tensor) -> torch.Tensor:
            is_batched = tensor.dim() > dim and tensor.shape[dim] == length
            return (
                tensor.index_select(dim, torch.tensor(rows, device=tensor.device)) if is_batched else tensor
            )

        return self.map(select)


def children(value: Any) -> list[tuple[Any, Any]]:
    """The keys and items of a container, a dataclass or a distribution."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if is_dataclass(value) and not isinstance(value, type):
        return [(entry.name, getattr(value, entry.name, None)) for entry in fields(value)]
    if isinstance(value, torch.distributions.Distribution):
        return [(name, item) for name, item in vars(value).items() if name in value.arg_constraints]
    return []


def tensors_in(value: Any, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path, value
    for key, item in children(value):
        yield from tensors_in(item, f"{path}.{key}")


def outputs_in(returned: Any) -> Tensors:
    """The tensors in a model's result, by path. If no container holds one, attributes are searched too."""
    found = dict(tensors_in(returned, "output"))
    objects = [("output", returned), *((f"output.{key}", item) for key, item in children(returned))]
    return found or {
        name: tensor
        for path, item in objects
        for name, tensor in tensors_in(getattr(item, "__dict__", None), path)
    }


def mapped(value: Any, path: str, convert: _Convert) -> Any:
    """A copy with each tensor converted, in new containers of the same types, which the model may change."""
    if isinstance(value, torch.Tensor):
        return convert(path, value)
    if isinstance(value, torch.nn.utils.rnn.PackedSequence):  # Its batch sizes must stay on the host.
        data = convert(f"{path}.0", value.data)
        orders = (order if order is None else order.to(data.device) for order in value[2:])
        return type(value)(data, value.batch_sizes, *orders)
    items = {key: mapped(item, f"{path}.{key}", convert) for key, item in children(value)}
    if isinstance(value, list | tuple):
        return getattr(type(value), "_make", type(value))(items.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return items
    result = copy.copy(value) if items else value
    for key, item in items.items():
        if isinstance(result, MutableMapping):
            result[key] = item
        else:
            object.__setattr__(result, key, item)
    return result

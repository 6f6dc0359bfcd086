"""One forward and one backward pass, and what was not finite in them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from torch import nn


@dataclass
class Pass:
    # The model's tensor outputs, by their path in what it returned.
    outputs: dict[str, torch.Tensor]
    # The floating-point arguments, which gradients are taken for.
    inputs: dict[str, torch.Tensor]

    @classmethod
    def forward(cls, model: nn.Module, arguments: list[Any]) -> Pass:
        inputs, passed = {}, []
        for index, argument in enumerate(arguments):
            if isinstance(argument, torch.Tensor):
                argument = argument.detach()
                if argument.is_floating_point() or argument.is_complex():
                    inputs["input" if len(arguments) == 1 else f"input.{index}"] = argument.requires_grad_()
                argument = argument.clone()  # The model may write to its input, which a leaf does not allow.
            passed.append(argument)
        return cls(dict(_tensors(model(*passed), "output")), inputs)

    @property
    def is_differentiable(self) -> bool:
        return any(output.requires_grad for output in self.outputs.values())

    def backward(self, model: nn.Module, *, of_sum: bool = False) -> dict[str, torch.Tensor]:
        """The gradients of the parameters and inputs that received one.

        The loss is a random projection unless `of_sum`. After a softmax the sum has no gradient.
        """
        model.zero_grad(set_to_none=True)
        outputs = [output for output in self.outputs.values() if output.requires_grad]
        weights = [torch.ones_like(output) if of_sum else torch.randn_like(output) for output in outputs]
        torch.autograd.backward(outputs, weights)
        leaves = *self.inputs.items(), *model.named_parameters()
        return {name: leaf.grad for name, leaf in leaves if leaf.grad is not None}


def plain_values(tensor: torch.Tensor) -> torch.Tensor:
    """The numbers in a tensor, in a form that `isnan` and `isinf` accept."""
    tensor = tensor.detach()
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.layout is not torch.strided:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() == 1 else tensor


def non_finite(tensors: Mapping[str, torch.Tensor]) -> list[str]:
    return [name for name, tensor in tensors.items() if not plain_values(tensor).isfinite().all()]


def _tensors(value: Any, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(item, f"{path}.{key}")
    elif is_dataclass(value):
        for field in fields(value):
            yield from _tensors(getattr(value, field.name), f"{path}.{field.name}")

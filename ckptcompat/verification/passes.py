"""One forward and one backward pass, and what was not finite in them."""

import random
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from ckptcompat.core.reports import Finding, Verdict
from ckptcompat.core.text import describe_exception
from ckptcompat.verification.arguments import ModelInput, Tensors, outputs_in
from ckptcompat.verification.report_builder import Gradients
from ckptcompat.workers import locations, printing

# A model that calls `exit` has failed like one that raises.
MODEL_ERRORS = Exception, SystemExit


def raised(
    who: str, error: BaseException, kind: str, name: str, severity: Verdict = Verdict.FAIL, fix: str = ""
) -> Finding:
    """The finding that `who` raised `error`, with the line of the user's code."""
    message = f"{who} raised {describe_exception(error)}"
    return Finding(kind, (name,), message, severity, locations.of_error(error), fix)


def reseed(seed: int = 0) -> None:
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    random.seed(seed)
    np.random.seed(seed)


@dataclass
class Pass:
    """A forward pass, from which gradients can be taken."""

    # A module, or a function that calls several.
    model: Any
    returned: Any
    # The tensors in what was returned, by their path.
    outputs: Tensors
    # The arguments that gradients are taken for.
    inputs: Tensors

    @property
    def is_differentiable(self) -> bool:
        return any(output.requires_grad for output in self.outputs.values())

    def backward(self, loss: torch.Tensor, models: Iterable[nn.Module], *, keep: bool = False) -> Tensors:
        """The gradients of the inputs, parameters and buffers that received one, summed over `models`."""
        named, models = [*self.inputs.items()], list(models)
        for model in models:
            named += (*model.named_parameters(), *model.named_buffers())
        leaves = {(name, id(t)): t for name, t in named if t.requires_grad and t.is_leaf}
        gradients: Tensors = {}

        def take(name: str, leaf: torch.Tensor) -> None:
            if (gradient := leaf.grad) is not None:
                leaf.grad = None
                gradients[name] = gradients[name].to_dense().add_(gradient) if name in gradients else gradient

        with ExitStack() as hooks:
            for (name, _), leaf in leaves.items():
                leaf.grad = None
                if len(models) > 1 and name not in self.inputs:  # Or each would hold a full set.
                    hooks.enter_context(leaf.register_post_accumulate_grad_hook(partial(take, name)))
            if loss.requires_grad:
                loss.backward(retain_graph=keep)
        found = ((name, gradients.get(name, leaf.grad)) for (name, _), leaf in leaves.items())
        return {name: gradient for name, gradient in found if gradient is not None}


def forward(model: Any, arguments: ModelInput, gradients: Gradients, device: str, seed: int = 0) -> Pass:
    """Call `model` on copies of the arguments on `device`, after seeding the generators."""
    inputs = {}

    def prepare(name: str, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.detach()
        if gradients == "all" and (tensor.is_floating_point() or tensor.is_complex()):
            inputs[name] = tensor.requires_grad_()
        return tensor.to(device).clone()  # The model may write to its input, which a leaf does not allow.

    with torch.set_grad_enabled(gradients != "none"):
        passed = arguments.map(prepare)
        reseed(seed)
        printing.begin_round()
        returned = model(*passed.args, **passed.kwargs)
    return Pass(model, returned, outputs_in(returned), inputs)


def weighted_sum(outputs: Tensors, weights: Callable[[str, torch.Size], torch.Tensor]) -> torch.Tensor:
    """A loss from the outputs that have a gradient. Masked values are left out."""
    total = torch.zeros((), device="cpu")
    for name, output in outputs.items():
        if output.requires_grad:
            dense = output.to_padded_tensor(0.0) if output.is_nested else output.to_dense()
            values = torch.view_as_real(dense) if dense.is_complex() else dense
            values = values.to(torch.promote_types(values.dtype, torch.float32)).cpu()
            total = total + (values.masked_fill(values.isinf(), 0) * weights(name, values.shape)).sum()
    return total


def random_weights(name: str, shape: torch.Size) -> torch.Tensor:
    """Weights that are the same in every pass. After a softmax or LayerNorm a plain sum has no gradient."""
    # The model's code may have made a GPU the default device.
    generator = torch.Generator("cpu").manual_seed(zlib.crc32(name.encode()))
    return torch.randn(shape, generator=generator, device="cpu")


def plain_values(tensor: torch.Tensor) -> torch.Tensor:
    """The numbers in a tensor, in a form that `isnan` and `isinf` accept."""
    tensor = tensor.detach()
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.layout is not torch.strided or tensor.is_nested:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() == 1 else tensor


def non_finite(tensors: Mapping[str, torch.Tensor]) -> list[str]:
    return [name for name, tensor in tensors.items() if not _is_finite(plain_values(tensor))]


def _is_finite(values: torch.Tensor) -> bool:
    # A sum takes a tenth of the time and no memory, but may overflow.
    return bool((values.is_floating_point() and values.sum().isfinite()) or values.isfinite().all())


def with_nan(tensors: Mapping[str, torch.Tensor]) -> list[str]:
    return [name for name, tensor in tensors.items() if plain_values(tensor).isnan().any()]

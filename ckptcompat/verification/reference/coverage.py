"""What a reference that matches says nothing about."""

from collections.abc import Callable, Collection

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from ckptcompat.verification.arguments import Tensors

# Passes of the model.
_BUDGET = 12


def uncovered(
    suspects: list[str], idle: Collection[str], still_matches: Callable[[list[str]], bool]
) -> list[str]:
    """Those of the parameters without a gradient that can be changed without effect on the recorded outputs.

    A frozen or detached parameter has no gradient either, so `still_matches` tries other values for them.
    Those whose layers were `idle` are the likeliest, and are tried together.
    """
    pending = [[name for name in suspects if (name in idle) is is_idle] for is_idle in (True, False)]
    found = set()
    for _ in range(_BUDGET):
        if not (pending := [group for group in pending if group]):
            break
        group = pending.pop(0)
        if still_matches(group):
            found.update(group)
        elif len(group) > 1:
            pending += group[: len(group) // 2], group[len(group) // 2 :]
    return [name for name in suspects if name in found]


def disturbed(value: torch.Tensor) -> torch.Tensor:
    """Other values for a weight, to see whether anything depends on it."""
    if not (value.is_floating_point() or value.is_complex()):
        return torch.zeros_like(value) if value.any() else torch.ones_like(value)
    noise = torch.rand(value.shape, generator=torch.Generator().manual_seed(0)).to(value)
    return value * (1 + noise) + noise / 4


def unreached_experts(model: nn.Module, gradients: Tensors) -> list[str]:
    """The slices without a gradient, of parameters that stack the matrices of several experts."""
    names = []
    for path, layer in model.named_modules():
        # A convolution's slices are channels, which may be dead.
        is_stack = not (hasattr(layer, "kernel_size") or isinstance(layer, ParametrizationList))
        for name, parameter in layer.named_parameters(path, recurse=False) if is_stack else ():
            if parameter.dim() == 3 and min(parameter.shape) > 1 and name in gradients:
                reached = gradients[name].to_dense().flatten(1).any(1).tolist()
                if any(reached):
                    names += [
                        f"{name}[{index}]" for index, is_reached in enumerate(reached) if not is_reached
                    ]
    return names


def rows_read(model: nn.Module, gradients: Tensors) -> dict[str, tuple[int, int]]:
    """For each embedding that the input reaches only in part: how many rows it does, and of how many."""
    found = {}
    for path, layer in model.named_modules():
        gradient = gradients.get(f"{path}.weight".lstrip("."))
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and gradient is not None:
            read = int(gradient.to_dense().any(1).sum())
            if 0 < read < layer.num_embeddings - (layer.padding_idx is not None):
                found[path or "the embedding"] = read, layer.num_embeddings
    return found

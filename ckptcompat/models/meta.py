"""Gives memory to a model on the meta device. torch would copy into it, and nothing would arrive."""

from collections.abc import Iterable

import torch
from torch import nn

from ckptcompat.models.describe import state_of
from ckptcompat.tensors.ambient import torch_defaults


def tensors_to_allocate(model: nn.Module, filled: Iterable[str]) -> tuple[list[torch.Tensor], list[str]]:
    """The meta tensors that a load will fill, and the names of those that it will not."""
    state = state_of(model)
    coming = {id(state[key]): state[key] for key in filled if getattr(state.get(key), "is_meta", False)}
    everything = *model.named_parameters(), *model.named_buffers()
    left = [name for name, tensor in everything if tensor.is_meta and id(tensor) not in coming]
    return list(coming.values()), left


@torch_defaults()
def allocate(model: nn.Module, tensors: list[torch.Tensor], optimizer: torch.optim.Optimizer | None) -> None:
    """Give the tensors CPU memory. Each stays the same object if it can, so that optimizers keep it."""
    replaced: dict[int, torch.Tensor] = {}
    for old in tensors:
        new = torch.empty_like(old, device="cpu", requires_grad=False)
        new = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
        vars(new).update(vars(old))
        try:
            torch.utils.swap_tensors(old, new)
        except RuntimeError:  # Something else refers to it, as an RNN does to its weights.
            replaced[id(old)] = new
    if not replaced:
        return
    for module in model.modules():
        for name, old in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if id(old) in replaced:
                setattr(module, name, replaced[id(old)])
    if optimizer:
        for group in optimizer.param_groups:
            group["params"][:] = [replaced.get(id(parameter), parameter) for parameter in group["params"]]

"""Parameters, and the hooks that compute a weight from them."""

from typing import Any

import torch
from torch import nn
from torch.nn.utils.spectral_norm import (
    SpectralNorm,
    SpectralNormLoadStateDictPreHook,
    SpectralNormStateDictHook,
)
from torch.nn.utils.weight_norm import WeightNorm

from ckptcompat.core.reports import Grade
from ckptcompat.models.layers.pickled import Outcome, PickledLayer
from ckptcompat.transforms.torch_history.spectral_norm import rescaled, solve_v


def parameters(layer: PickledLayer) -> Outcome:
    """Parameters, which 0.4.0 saved as plain tensors, are Parameters again."""
    plain = {
        name: value for name, value in layer.fields["_parameters"].items() if type(value) is torch.Tensor
    }
    for tensor in plain.values():
        tensor.__class__ = nn.Parameter  # In place, since other layers and an optimizer may hold it too.
    return Outcome(tuple(plain))


def weight_norm_dim(layer: PickledLayer) -> Outcome:
    """In a weight-norm hook `dim=None` becomes -1, and -1, which meant the last axis, becomes its number."""
    keys = []
    for _, hook in _hooks(layer, WeightNorm):
        # Only a g with several numbers shows that -1 was an axis.
        is_axis = hook.dim == -1 and layer.get(f"{hook.name}_g").numel() > 1
        if hook.dim is None or is_axis:
            hook.dim = layer.get(f"{hook.name}_v").dim() - 1 if is_axis else -1
            keys.append(hook.name)
    return Outcome(tuple(keys))


def spectral_norm_v(layer: PickledLayer) -> Outcome:
    """A spectral-norm hook gets the `v` that gives the weight which eval mode used.
    An optimizer step since the last pass is lost."""
    buffers, keys, is_behind = layer.fields["_buffers"], [], False
    for key, hook in _hooks(layer, SpectralNorm):
        if f"{hook.name}_v" in layer:
            continue
        weight, original = buffers.pop(hook.name).detach(), layer.get(f"{hook.name}_orig")
        u = layer.get(f"{hook.name}_u")
        if weight.shape != original.shape or weight.untyped_storage().nbytes() < weight.nbytes:
            raise ValueError(f"{hook.name} is not what a spectral norm stores")
        multiple = rescaled(original.detach(), weight).to(original.dtype)
        if not (original.is_meta or torch.allclose(multiple, original, atol=0, rtol=_rounding(original))):
            original.data, is_behind = multiple, True
        layer.fields[hook.name] = weight
        buffers[f"{hook.name}_v"] = solve_v(hook.dim, weight, u).to(u.dtype)
        layer.fields["_state_dict_hooks"][key] = SpectralNormStateDictHook(hook)
        layer.fields["_load_state_dict_pre_hooks"][key] = SpectralNormLoadStateDictPreHook(hook)
        keys.append(hook.name)
    if not is_behind:
        return Outcome(tuple(keys))
    message = "a spectral norm keeps the weight that eval mode used, and loses the optimizer step after it"
    return Outcome(tuple(keys), Grade.LOSSY, message)


def _hooks(layer: PickledLayer, cls: type) -> list[tuple[int, Any]]:
    return [(key, hook) for key, hook in layer.fields["_forward_pre_hooks"].items() if type(hook) is cls]


def _rounding(tensor: torch.Tensor) -> float:
    return 16 * torch.finfo(tensor.dtype).eps

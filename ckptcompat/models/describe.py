"""Describes the user's model to the planner."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from ckptcompat.core.errors import UsageError
from ckptcompat.core.keys import is_extra_state, join, layer_of, leaf_of
from ckptcompat.core.model_spec import ExpectedEntry, Form, ModelLayer, ModelSpec, Reparametrization
from ckptcompat.core.tree import StoredTensor, Tensor
from ckptcompat.models import fsdp1, hooks
from ckptcompat.models.libraries.owners import owners_of
from ckptcompat.tensors.blocks import bytes_of
from ckptcompat.tensors.bridge import dtype_of, is_lazy, tie_of
from ckptcompat.tensors.dtensors import is_dtensor

# The buffers that torch's own layers resize to fit whatever they are given.
_RESIZED = {
    "FakeQuantize": ("scale", "zero_point"),
    "PerChannelMinMaxObserver": ("min_val", "max_val"),
}


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"the model is a {type(model).__name__}", "Pass an instance of torch.nn.Module.")


def describe(model: nn.Module) -> ModelSpec:
    require_module(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {path: _layer(module) for path, module in modules.items()}
    entries = {key: _expected_entry(key, v, layers.get(layer_of(key))) for key, v in state_of(model).items()}
    forms = {join(path, name): form for path, module in modules.items() for name, form in _forms(module)}
    hooked = frozenset(path for path, module in modules.items() if hooks.has_own_loading(module))
    return ModelSpec(
        entries, layers, forms, hooked, partial(hooks.dry_load, model), tuple(owners_of(modules))
    )


def state_of(model: nn.Module) -> dict[str, Any]:
    """The state dict with the model's own tensors in it, not detached ones."""
    try:
        state = model.state_dict(keep_vars=True)
    except TypeError:  # An override that takes no arguments.
        state = model.state_dict()
    for key, first in fsdp1.ties(model):
        if key in state and first in state:
            state[key] = state[first]
    return state


def _layer(module: nn.Module) -> ModelLayer:
    classes = _class_names(type(module))
    if isinstance(module, torch.jit.ScriptModule):
        name = getattr(module, "original_name", "")
        classes |= _class_names(kind) if isinstance(kind := getattr(nn, name, None), type) else {name}
    features = vars(module).get("num_features")
    return ModelLayer(classes, module._version, features if isinstance(features, int) else None)


def _class_names(kind: type) -> frozenset[str]:
    torchs = (cls for cls in kind.__mro__ if cls.__module__.startswith("torch."))
    return frozenset([*(cls.__name__ for cls in kind.__mro__), *(f"torch.{cls.__name__}" for cls in torchs)])


def _expected_entry(key: str, value: Any, layer: ModelLayer | None) -> ExpectedEntry:
    if isinstance(value, torch.ScriptObject):
        return ExpectedEntry(is_tensor=False, opaque=torch.ScriptObject)
    if not isinstance(value, torch.Tensor) or is_extra_state(key):
        return ExpectedEntry(is_tensor=False)
    is_parameter = isinstance(value, nn.Parameter) or value.requires_grad
    if is_lazy(value):
        return ExpectedEntry(True, None, is_parameter, id(value), is_lazy=True)
    is_resized = layer and any(leaf_of(key) in _RESIZED[name] for name in _RESIZED.keys() & layer.classes)
    has_data = not (value.is_meta or value.is_quantized) and value.layout is torch.strided
    has_data = has_data and not is_dtensor(value)  # The other ranks have the rest.
    shape = None if is_resized else tuple(value.shape)
    copy = partial(_copy, value) if has_data else None
    return ExpectedEntry(
        True, shape, is_parameter, tie_of(value), dtype_of(value), copy, is_frozen=not value.requires_grad
    )


def _copy(value: torch.Tensor) -> Tensor:
    return StoredTensor.from_bytes(dtype_of(value), tuple(value.shape), bytes_of(value.detach().cpu()))


def _forms(module: nn.Module) -> Iterator[tuple[str, Reparametrization]]:
    for hook in module._forward_pre_hooks.values():
        if type(hook) is WeightNorm:
            yield hook.name, Reparametrization(Form.WEIGHT_NORM)
        elif type(hook) is SpectralNorm:
            yield hook.name, Reparametrization(Form.SPECTRAL_NORM, hook.dim)
        elif isinstance(hook, prune.BasePruningMethod) and _inherits(
            hook, prune.BasePruningMethod.apply_mask
        ):
            yield hook._tensor_name, Reparametrization(Form.PRUNING)
    chains = module._modules.get("parametrizations") if isinstance(module._modules, dict) else None
    if not isinstance(chains, nn.ModuleDict):
        return
    for name, chain in chains.items():
        match list(chain.children()):
            case [parametrizations._WeightNorm() as norm] if _inherits(
                norm, parametrizations._WeightNorm.forward
            ):
                yield name, Reparametrization(Form.WEIGHT_NORM)
            case [parametrizations._SpectralNorm() as norm] if _inherits(
                norm, parametrizations._SpectralNorm.forward
            ):
                yield name, Reparametrization(Form.SPECTRAL_NORM, norm.dim)


def _inherits(instance: object, formula: Callable[..., Any]) -> bool:
    """Whether its class has left torch's formula as it is."""
    return getattr(type(instance), formula.__name__) is formula

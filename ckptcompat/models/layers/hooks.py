"""torch's hook objects: weight norm, spectral norm and pruning."""

from collections.abc import Mapping
from types import NoneType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _WrappedHook
from torch.nn.utils import prune
from torch.nn.utils.spectral_norm import (
    SpectralNorm,
    SpectralNormLoadStateDictPreHook,
    SpectralNormStateDictHook,
)
from torch.nn.utils.weight_norm import WeightNorm

from ckptcompat.core.errors import damaged

_PRUNED: dict[str, Any] = {"_tensor_name": str}
# Only pruning anew reads these, and they may be NumPy's numbers.
_BY_AMOUNT = _PRUNED | {"amount": object}
# The type of each field. Any other field is left out, since it could shadow a method.
_FIELDS: dict[type, dict[str, Any]] = {
    WeightNorm: {"name": str, "dim": int | NoneType},
    SpectralNorm: {"name": str, "dim": int, "n_power_iterations": int, "eps": float | int},
    SpectralNormStateDictHook: {"fn": SpectralNorm},
    SpectralNormLoadStateDictPreHook: {"fn": SpectralNorm},
    prune.Identity: _PRUNED,
    prune.RandomUnstructured: _BY_AMOUNT,
    prune.L1Unstructured: _BY_AMOUNT,
    prune.RandomStructured: _BY_AMOUNT | {"dim": int},
    prune.LnStructured: _BY_AMOUNT | {"dim": int, "n": object},
    prune.CustomFromMask: _PRUNED | {"mask": torch.Tensor},
    prune.PruningContainer: _PRUNED | {"_pruning_methods": tuple},
    _WrappedHook: {"hook": object, "with_module": bool},
}
_CLASSES = {f"{cls.__module__}.{cls.__name__}": cls for cls in _FIELDS}


def hook(name: str, fields: Mapping[str, Any]) -> object | None:
    """The hook of that dotted class name with these rebuilt fields, or None if torch has no such hook.

    A `_WrappedHook` may hold its layer as `module`: pass the instance that `restore` has yet to fill.
    """
    if (cls := _CLASSES.get(name)) is None:
        return None
    types = _FIELDS[cls]
    if cls is _WrappedHook and fields.get("with_module") is True:
        types = types | {"module": nn.Module}
    for field, expected in types.items():
        if field not in fields or not isinstance(fields[field], expected):
            raise damaged(f"a {cls.__name__} hook has no valid {field!r}")
    state = {field: fields[field] for field in types}
    made: object = object.__new__(cls)
    if isinstance(made, _WrappedHook):
        made.__setstate__(state)  # The constructor would copy the attributes of the hook that it wraps.
    else:
        vars(made).update(state)
    return made

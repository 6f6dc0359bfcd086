"""torch's hook objects: weight norm, spectral norm and pruning."""

from collections.abc import Mapping
from typing import Any

from torch.nn.modules.module import _WrappedHook
from torch.nn.utils import prune
from torch.nn.utils.spectral_norm import (
    SpectralNorm,
    SpectralNormLoadStateDictPreHook,
    SpectralNormStateDictHook,
)
from torch.nn.utils.weight_norm import WeightNorm

_PRUNING = (
    *(prune.PruningContainer, prune.Identity, prune.RandomUnstructured, prune.L1Unstructured),
    *(prune.RandomStructured, prune.LnStructured, prune.CustomFromMask),
)
_NORMS = WeightNorm, SpectralNorm, SpectralNormLoadStateDictPreHook, SpectralNormStateDictHook
_HOOKS: dict[str, type] = {f"{c.__module__}.{c.__name__}": c for c in (*_PRUNING, *_NORMS, _WrappedHook)}


def hook(name: str, fields: Mapping[str, Any]) -> object | None:
    """The hook of that dotted class name with these rebuilt fields, or None if torch has no such hook.

    A `_WrappedHook` may hold its layer as `module`: pass the instance that `restore` has yet to fill.
    """
    if (cls := _HOOKS.get(name)) is None:
        return None
    if cls is _WrappedHook:
        return _WrappedHook(fields["hook"], fields.get("module"))
    made: object = object.__new__(cls)
    vars(made).update(fields)
    return made

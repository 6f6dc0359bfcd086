"""Keeps a file's fields from choosing what torch calls."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.nn.modules.module import _WrappedHook
from torch.optim.swa_utils import AveragedModel

from ckptcompat.core.errors import IncompatibleError, damaged
from ckptcompat.models.layers.pickled import REGISTRIES

HOOK_TABLES = tuple(name for name in vars(nn.Module()) if "_hooks" in name)
# Layers whose code calls an attribute, or the members of one.
_CALLERS = (
    *(nn.Transformer, nn.TransformerEncoder, nn.TransformerEncoderLayer),
    *(nn.TransformerDecoder, nn.TransformerDecoderLayer, nn.AdaptiveLogSoftmaxWithLoss),
    *(nn.TripletMarginWithDistanceLoss, nn.DataParallel, AveragedModel),
)


def check_fields(cls: type[nn.Module], fields: Mapping[str, Any]) -> None:
    """Refuse malformed registries, a class where torch would call it, and a substitute for a method."""
    for name in (*REGISTRIES, *HOOK_TABLES):
        if not isinstance(fields[name], dict):
            raise damaged(f"{name!r} of a {cls.__name__} is no dict")
    if not all(isinstance(key, str) for name in REGISTRIES for key in fields[name]):
        raise damaged(f"a member of a {cls.__name__} has no name")
    is_caller = issubclass(cls, _CALLERS) or cls.__module__.startswith("torch.")
    bases = [base for base in cls.__mro__ if base.__module__.startswith("torch.")]
    for name, value in fields.items():
        # Authors do keep their own values under public names such as `type` and `train`.
        is_method = any(callable(vars(base).get(name)) for base in bases)
        if callable(value) and (_is_special(name) or (is_method and name.startswith("_"))):
            raise _refused(cls, f"replaces its method {name!r}")
        may_be_called = is_caller or is_method or name in (*REGISTRIES, *HOOK_TABLES)
        if may_be_called and any(isinstance(item, type) for item in _members(value)):
            raise _refused(cls, f"holds a class in {name!r}, where torch could call it")
    if special := [name for registry in REGISTRIES for name in fields[registry] if _is_special(name)]:
        raise _refused(cls, f"has a member named {special[0]!r}")


def _is_special(name: str) -> bool:
    """`copy` and `pickle` look such names up on the instance. `__orig_class__` is only typing's note."""
    return name.startswith("__") and name.endswith("__") and name != "__orig_class__"


def _members(value: Any) -> Iterator[Any]:
    items = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    )
    for item in items:
        while isinstance(item, _WrappedHook):
            item = item.hook
        yield item


def _refused(cls: type[nn.Module], deed: str) -> IncompatibleError:
    return IncompatibleError(
        f"a pickled {cls.__name__} {deed}, and a file may not choose code",
        "ckptcompat.load_state_dict(model, file) takes its weights into a model that you build.",
    )

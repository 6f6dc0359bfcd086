"""Finds the fields by which a file could have torch, `copy` or an object itself call what it chooses."""

import inspect
from collections.abc import Container, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor, nn, optim

from ckptcompat.models.rebuilding.stand_ins import Inert

# They call nothing that a field holds, except for hooks and children.
_BARE_BASES = nn.Module, optim.Optimizer, optim.lr_scheduler.LRScheduler
# NumPy and torch read memory at the address that such an attribute gives.
_ADDRESSES = "__array_interface__", "__cuda_array_interface__"


class Trigger(NamedTuple):
    field: str
    # Where the value lies: in the fields themselves, or in a container that is that field.
    holder: Any
    key: Any


def triggers(
    cls: type, fields: dict[Any, Any], callers: Container[int], is_torchs: bool
) -> Iterator[Trigger]:
    """Anything callable in the place of a method, and a caller's class wherever torch may call a field.

    `callers` has the ids of those classes. `is_torchs` marks fields that go to torch whatever `cls` is.
    """
    is_torchs = is_torchs or _runs_torchs_code(cls)
    for name, value in fields.items():
        if not isinstance(name, str):
            continue
        if callable(value) or name in _ADDRESSES:
            if not isinstance(value, Inert) and (
                _is_method(cls, name) or (is_torchs and id(value) in callers)
            ):
                yield Trigger(name, fields, name)
        elif name in ("_parameters", "_buffers") and isinstance(value, dict):  # They are attributes too.
            others = (key for key, x in dict.items(value) if not isinstance(x, Tensor | Inert | None))
            yield from (
                Trigger(name, value, key) for key in others if isinstance(key, str) and key[:2] == "__"
            )
        elif isinstance(value, dict | list) and (is_torchs or name.endswith(("_hooks", "_modules"))):
            members = dict.items(value) if isinstance(value, dict) else enumerate(value)
            yield from (Trigger(name, value, key) for key, member in members if id(member) in callers)


def _is_method(cls: type, name: str) -> bool:
    return name.startswith("__") or inspect.isroutine(inspect.getattr_static(cls, name, None))


@lru_cache(maxsize=1024)
def _runs_torchs_code(cls: type) -> bool:
    return any(base.__module__.startswith("torch.") and base not in _BARE_BASES for base in cls.__mro__)

"""Fills a layer from its pickled fields."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from ckptcompat.core.errors import CheckpointError, damaged
from ckptcompat.core.reports import Change, Grade, Origin
from ckptcompat.models.layers.classes import check_class
from ckptcompat.models.layers.history import HISTORY
from ckptcompat.models.layers.pickled import REGISTRIES, PickledLayer

# Handles of the writing process. No release computes anything with them that it would not without.
_TRANSIENT = "_backend", "_compiled_call_impl"
_HOOK_TABLES = tuple(name for name in vars(nn.Module()) if "_hooks" in name)
_MALFORMED = ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError


def restore(module: nn.Module, fields: Mapping[str, Any], origin: Origin) -> list[Change]:
    """Fill an instance made by `cls.__new__` from its rebuilt fields, and bring it up to today's torch.

    The caller restores children first, and passes every field: `_backend` may be anything, and is dropped.
    Plain tensors in `_parameters` become Parameters in place, so ties hold. This calls the class's
    `__setstate__`; the caller must not. It raises a CheckpointError for a layer that it refuses.
    The changes have no `path`, since a layer does not know its place. Their `keys` name fields.

    torch calls what the fields hold, so the caller hands over nothing that a file may not have called.
    """
    cls = type(module)
    check_class(cls)
    is_torchs_state = cls.__setstate__.__module__.startswith("torch.")
    if not all(name in fields for name in REGISTRIES):
        if is_torchs_state:
            raise damaged(f"a pickled {cls.__name__} lacks the fields of a module")
        module.__setstate__(dict(fields))  # Its own `__getstate__` chose them.
        return []
    state = vars(nn.Module()) | {name: value for name, value in fields.items() if name not in _TRANSIENT}
    try:
        _check_tables(cls, state)
        _renumber_hooks(state)
        layer = PickledLayer(cls, state, frozenset(fields), origin)
        changes = [*_upgrade(layer), *_lacking(layer)]
        if is_torchs_state:
            module.__setstate__(state)
    except CheckpointError:
        raise
    except _MALFORMED as error:
        raise damaged(f"the fields of a pickled {cls.__name__} do not fit together ({error})") from error
    if not is_torchs_state:
        module.__setstate__(state)
    return changes


def _check_tables(cls: type[nn.Module], state: dict[str, Any]) -> None:
    for name in (*REGISTRIES, *_HOOK_TABLES):
        if not isinstance(state[name], dict):
            raise damaged(f"{name!r} of a {cls.__name__} is no dict")
    if not all(isinstance(key, str) for name in REGISTRIES for key in state[name]):
        raise damaged(f"a member of a {cls.__name__} has no name")


def _renumber_hooks(state: dict[str, Any]) -> None:
    """Hooks are keyed by a counter of the process, so one registered later could take an old one's place."""
    old_ids = dict.fromkeys(key for name in _HOOK_TABLES for key in state[name])
    new_ids = {key: RemovableHandle(OrderedDict()).id for key in old_ids}
    for name in _HOOK_TABLES:
        state[name] = OrderedDict((new_ids[key], value) for key, value in state[name].items())


def _upgrade(layer: PickledLayer) -> Iterator[Change]:
    for step in HISTORY:
        if issubclass(layer.cls, step.classes) and (outcome := step.apply(layer)) and outcome.keys:
            message = outcome.message or f"brought {layer.cls.__name__} up to torch {step.release}"
            yield Change(step.id, outcome.grade, message, keys=outcome.keys, hint=outcome.hint)


def _lacking(layer: PickledLayer) -> Iterator[Change]:
    """Names the settings that today's class declares and no step gave, as in the very first releases."""
    declared = getattr(layer.cls, "__constants__", ()) if layer.cls.__module__.startswith("torch.") else ()
    if absent := tuple(name for name in declared if name not in layer):
        message = f"a {layer.cls.__name__} lacks settings that this torch has, and may fail to run"
        yield Change(
            "layer/unknown-form", Grade.UNDECIDED, message, keys=absent, hint="Set them on the layer."
        )

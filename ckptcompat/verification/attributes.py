"""What a model keeps in plain attributes, which DataParallel neither moves nor copies."""

import functools
import types
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ckptcompat.tensors.blocks import equal_elements
from ckptcompat.verification.arguments import tensors_in
from ckptcompat.verification.passes import plain_values

_HOOKS = "_forward_hooks", "_forward_pre_hooks"
_TORCHS_OWN = frozenset(vars(nn.Module())) - set(_HOOKS) | {"_flat_weights", "_flat_weight_refs", "_c"}
_DEPTH = 6


@dataclass(frozen=True)
class Holder:
    """A plain attribute, and a tensor that can be reached through it."""

    name: str
    tensor: torch.Tensor
    # The way leads through a layer, or through a function.
    via_layer: bool = False
    via_function: bool = False


def holders(model: nn.Module) -> list[Holder]:
    """Every tensor that can be reached through a plain attribute."""
    return [Holder(name, *way) for name, _, value in plain(model) for way in _reachable(value, set(), _DEPTH)]


def registered(model: nn.Module) -> dict[str, torch.Tensor]:
    return dict((*model.named_parameters(), *model.named_buffers()))


def outside(model: nn.Module) -> list[Holder]:
    """The tensors in attributes of the user's classes, and in the globals that their functions mention."""
    classes = {base for layer in model.modules() for base in type(layer).__mro__}
    own = [base for base in classes if not base.__module__.startswith("torch.")]
    members = [item for base in own for item in vars(base).items()]
    values: list[tuple[str, Any]] = []
    for name, value in (*members, *((name, value) for name, _, value in plain(model))):
        if isinstance(value, types.FunctionType):
            values += _closure(value).items()
            values += ((key, value.__globals__.get(key)) for key in value.__code__.co_names)
        elif isinstance(value, torch.Tensor):
            values.append((name, value))
    return [Holder(name, *way) for name, value in values for way in _reachable(value, set(), 2)]


def snapshot(model: nn.Module) -> dict[str, Any]:
    """The values of plain attributes and buffers."""
    values = {name: value for name, layer, value in plain(model) if not _is_derived(layer, name)}
    values |= model.named_buffers(remove_duplicate=False)
    return {
        name: [plain_values(t).cpu().clone() for _, t in tensors_in(value, name) if not t.is_meta]
        or _simple(value)
        for name, value in values.items()
    }


def _simple(value: Any) -> Any:
    """Numbers and text, also in a container, as they are now."""
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return tuple(item for item in items if isinstance(item, int | float | str)) or None
    return value if isinstance(value, int | float | str) else None


def changed(before: dict[str, Any], model: nn.Module) -> set[str]:
    """The attributes and buffers that differ from an earlier `snapshot`."""
    return {name for name, value in snapshot(model).items() if not _is_same(before.get(name), value)}


def _is_same(old: Any, new: Any) -> bool:
    if isinstance(old, list) and isinstance(new, list):
        have_same_shapes = [tensor.shape for tensor in old] == [tensor.shape for tensor in new]
        return have_same_shapes and all(equal.all() for equal in map(equal_elements, old, new))
    return not isinstance(old, list) and not isinstance(new, list) and repr(old) == repr(new)


def _is_derived(layer: nn.Module, name: str) -> bool:
    """Whether it is a weight that a hook computes anew before each call, as for weight norm and pruning."""
    leaf = name.rpartition(".")[2]
    return any(f"{leaf}_{suffix}" in layer._parameters for suffix in ("orig", "v", "raw"))


def plain(model: nn.Module) -> Iterator[tuple[str, nn.Module, Any]]:
    """Each attribute that is no parameter, buffer or layer: its path, its layer and its value."""
    for path, layer in model.named_modules():
        for key, value in list(vars(layer).items()):
            if key not in _TORCHS_OWN:
                yield f"{path}.{key}".lstrip("."), layer, value


def _reachable(
    value: Any, seen: set[int], depth: int, via_layer: bool = False, via_function: bool = False
) -> Iterator[tuple[torch.Tensor, bool, bool]]:
    is_leaf = isinstance(value, str | bytes | int | float | type | types.ModuleType)
    if is_leaf or not depth or id(value) in seen:
        return
    seen.add(id(value))
    inner: list[Any] = []
    if isinstance(value, torch.Tensor):
        yield value, via_layer, via_function
    elif isinstance(value, nn.Module):
        held = [item for *_, item in plain(value) if isinstance(item, torch.Tensor)]
        inner, via_layer = [*registered(value).values(), *held], True
    elif isinstance(value, dict | list | tuple | set | deque):
        inner = list(value.values() if isinstance(value, dict) else value)
    elif isinstance(value, types.MethodType | types.FunctionType | functools.partial):
        inner, via_function = captured(value), True
    else:
        inner = list(getattr(value, "__dict__", {}).values())
    for item in inner:
        yield from _reachable(item, seen, depth - 1, via_layer, via_function)


def captured(function: Any) -> list[Any]:
    """The values that a function, a method or a partial carries with it."""
    if isinstance(function, functools.partial):
        return [function.func, *function.args, *function.keywords.values()]
    if isinstance(function, types.MethodType):
        return [function.__self__, function.__func__]
    return [*(function.__defaults__ or ()), *_closure(function).values()]


def _closure(function: types.FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is empty.
            values[name] = cell.cell_contents
    return values

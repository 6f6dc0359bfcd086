"""All that a model holds but the values of its weights, to tell whether two builds gave the same."""

import hashlib
import types
import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ckptcompat.tensors.blocks import bytes_of
from ckptcompat.tensors.memory import is_ordinary
from ckptcompat.verification import attributes

_ATOMS = type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.layout
# The keys of these are numbers that count up through the whole process.
_HOOK_TABLES = frozenset(name for name in vars(nn.Module()) if "hooks" in name)


@dataclass(frozen=True)
class Fingerprint:
    # None if the model holds something that cannot be looked into, as a scripted one does.
    digest: bytes | None
    # The parameters and buffers whose memory nothing else refers to. Their values are not in the digest.
    weights: dict[str, torch.Tensor]


def fingerprint(model: nn.Module) -> Fingerprint:
    walk = _Walk([model, *(holder.tensor for holder in attributes.outside(model))])
    users = Counter(id(storage) for _, storage in walk.tensors)
    # Memory that NumPy or a mapped file shares cannot be resized.
    alone = {id(t) for t, storage in walk.tensors if users[id(storage)] == 1 and storage.resizable()}
    weights = {name: t for name, t in attributes.registered(model).items() if id(t) in alone}
    if not walk.is_complete:
        return Fingerprint(None, weights)
    digest, replaceable = (
        hashlib.sha256(repr((walk.words, [*weights])).encode()),
        set(map(id, weights.values())),
    )
    for tensor, _ in walk.tensors:
        if id(tensor) not in replaceable:
            digest.update(bytes_of(tensor.detach().cpu()))
    return Fingerprint(digest.digest(), weights)


class _Walk:
    """Describes each object that can be reached, once. Classes and modules are taken by their names."""

    def __init__(self, roots: list[Any]) -> None:
        self.words: list[Any] = []
        self.tensors: list[tuple[torch.Tensor, torch.UntypedStorage]] = []
        self.is_complete = True
        # With the objects, so that no id is given out again.
        seen: dict[int, tuple[int, Any]] = {}
        pending = roots[::-1]
        while pending:
            value = pending.pop()
            if type(value) in _ATOMS:
                self.words.append(value)
            elif type(value) is not tuple and id(value) in seen:
                self.words.append(("again", seen[id(value)][0]))
            else:
                seen[id(value)] = len(self.words), value
                try:
                    parts = list(self._parts(value))
                except Exception:
                    parts, self.is_complete = [], False
                self.words.append((type(value).__qualname__, len(parts)))
                pending += reversed(parts)

    def _parts(self, value: Any) -> Iterable[Any]:
        if isinstance(value, torch.Tensor):
            if not is_ordinary(value) or value.is_quantized or value.is_meta:
                raise TypeError
            self.tensors.append((value, value.untyped_storage()))
            layout = value.device, value.dtype, str(value.shape), value.stride(), value.storage_offset()
            return *layout, value.requires_grad, value.grad if value.is_leaf else None, *vars(value).items()
        if isinstance(value, nn.Module):
            return [(k, [*v.values()] if k in _HOOK_TABLES else v) for k, v in vars(value).items()]
        if type(value) in (list, tuple):
            return list(value)
        if type(value) in (set, frozenset):
            return sorted(value, key=repr)
        if type(value) is dict:
            return list(value.items())
        if isinstance(value, type | types.ModuleType):
            return [value.__name__]
        if isinstance(value, types.FunctionType):
            place = value.__code__.co_filename, value.__code__.co_firstlineno, value.__qualname__
            return *place, value.__kwdefaults__, vars(value), *attributes.captured(value)
        if isinstance(value, types.MethodType):
            return attributes.captured(value)
        if isinstance(value, weakref.ref):
            return [value()]
        if isinstance(value, RemovableHandle):
            return []
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).digest()
        return _reduced(value)


def _reduced(value: Any) -> list[Any]:
    """What pickle would save of an object, and the attributes that it may leave out."""
    reduction = value.__reduce_ex__(2)
    if isinstance(reduction, str):
        return [reduction]
    arguments, state, items, pairs = [*reduction, None, None, None][1:5]
    return [arguments, state, *(items or ()), *(pairs or ()), *getattr(value, "__dict__", {}).items()]

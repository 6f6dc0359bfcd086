"""Remembers the files that `torch.load` has read, so as to know their parts again. It keeps no tensor."""

from __future__ import annotations

import cmath
import weakref
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial, reduce
from operator import getitem
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ckptcompat.core.parts import find_parts, is_optimizer
from ckptcompat.core.tree import Tensor, TreeCopier, TreePath
from ckptcompat.engine.provenance import Provenance
from ckptcompat.tensors.bridge import dtype_of, has_plain_shape, tie_of
from ckptcompat.tensors.memory import is_ordinary

# A dataset may read a file for each sample. Weights whose tensors are alive are known beyond these.
_RECENT = 64
_SAMPLE = 8


@dataclass(eq=False)
class SavedFile:
    name: str
    provenance: Provenance
    weights: list[SavedWeights] = field(default_factory=list)


@dataclass(eq=False)
class SavedWeights:
    """A state dict as its file had it."""

    file: SavedFile
    path: TreePath
    # Its tensors are shapes without data.
    node: dict[str, Any]
    tensors: dict[str, weakref.ref[torch.Tensor]]
    samples: dict[str, list[Any]] = field(default_factory=dict)

    def restored(self) -> dict[str, Any]:
        """With the data of those tensors that the program still holds."""
        alive = {key: tensor for key, ref in self.tensors.items() if (tensor := ref()) is not None}
        node: dict[str, Any] = TreeCopier(lambda value, _: value).copy(self.node)
        node.update(alive)
        return node


class Files:
    def __init__(self) -> None:
        self._places: Any = WeakIdKeyDictionary()
        self._weights: deque[SavedWeights] = deque(maxlen=_RECENT)
        self._states: deque[tuple[Hashable, SavedFile, TreePath]] = deque(maxlen=_RECENT)

    def remember(self, root: Any, name: str, provenance: Provenance) -> None:
        file, parts = SavedFile(name, provenance), find_parts(hollow(root))
        for path, node in parts.state_dicts:
            real = reduce(getitem, path, root)
            tensors = {key: real[key] for key, value in node.items() if isinstance(value, Tensor)}
            saved = SavedWeights(file, path, node, {key: weakref.ref(x) for key, x in tensors.items()})
            for key, tensor in tensors.items():
                saved.samples[key] = _sample(tensor)
                self._places.setdefault(tensor, []).append((saved, key))
            file.weights.append(saved)
            self._weights.appendleft(saved)
        for path, _ in (*parts.optimizers, *parts.schedulers):
            self._states.appendleft((fingerprint(reduce(getitem, path, root)), file, path))

    def weights_of(self, state: Mapping[str, Any]) -> tuple[SavedWeights, dict[str, str]] | None:
        """The saved state dict that this one was made from, and the keys that its entries had there."""
        tensors = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
        places = {key: found for key, value in tensors.items() if (found := self._places.get(value))}
        if not places:
            return self._copied(tensors)
        ((saved, count),) = Counter(x for found in places.values() for x in dict(found)).most_common(1)
        if count < len(places):  # The program has merged several.
            return None
        names = {}
        for key, found in places.items():
            tied = [old for owner, old in found if owner is saved]
            names[key] = next((old for old in tied if _is_same_end(key, old)), tied[0])
        return saved, names

    def _copied(self, tensors: dict[str, torch.Tensor]) -> tuple[SavedWeights, dict[str, str]] | None:
        """Copied or cast tensors are new objects, but have their order, shapes and nearly their values."""
        for saved in [*self._weights]:
            if len(saved.tensors) == len(tensors) and all(
                shape_of(value) == saved.node[old].shape and _is_close(_sample(value), saved.samples[old])
                for value, old in zip(tensors.values(), saved.tensors, strict=True)
            ):
                return saved, dict(zip(tensors, saved.tensors, strict=True))
        return None

    def state_of(self, state: Mapping[Any, Any]) -> tuple[SavedFile, TreePath] | None:
        """Where the state of an optimizer or a scheduler was saved."""
        mark = fingerprint(state) if self._states else None
        return next(((file, path) for known, file, path in [*self._states] if known == mark), None)


def hollow(root: Any) -> Any:
    """A copy with only the shapes of its tensors, and no objects."""
    ties: dict[Hashable, Tensor] = {}

    def leaf(value: Any, _: TreePath) -> Any:
        if isinstance(value, Tensor):
            return ties.setdefault(value.identity, Tensor(value.dtype, value.shape))
        if isinstance(value, torch.Tensor) and has_plain_shape(value):
            return ties.setdefault(tie_of(value), Tensor(dtype_of(value), tuple(value.shape)))
        return value if isinstance(value, int | float | str) else None

    return TreeCopier(leaf).copy(root)


def shape_of(value: Any) -> tuple[int, ...] | None:
    is_shaped = isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)
    return value.shape if is_shaped and not value.is_nested else None


def fingerprint(state: Mapping[Any, Any]) -> Hashable:
    """Equal for a training state and its copies, on any device.

    Identity would not do. An optimizer adopts the tensors that it loads, so its own state has them too.
    """
    if not is_optimizer(dict(state)):
        return tuple(state), repr([value for value in state.values() if isinstance(value, int | float)])
    # Not the options, which programs edit.
    members = [[p for p in group["params"] if isinstance(p, int | str)] for group in state["param_groups"]]
    kept = [(p, [*samples(entry)]) for p, entry in state["state"].items() if isinstance(entry, Mapping)]
    return hash(repr((members, kept)))


def samples(entries: Mapping[Any, Any]) -> Iterator[object]:
    """The shape of each of its tensors, and a few of the values."""
    return ((shape_of(x), _sample(x)) for x in entries.values() if isinstance(x, torch.Tensor))


def _sample(tensor: torch.Tensor) -> list[Any]:
    if not is_ordinary(tensor) or tensor.is_meta or tensor.is_quantized:
        return []
    try:
        return tensor.detach().reshape(-1)[:: tensor.numel() // _SAMPLE + 1].tolist()
    except RuntimeError:  # Torch can store some dtypes, and do no more with them.
        return []


def _is_close(one: list[Any], other: list[Any]) -> bool:
    """As far as a cast to half precision leaves them."""
    return len(one) == len(other) and all(map(partial(cmath.isclose, rel_tol=0.01, abs_tol=1e-7), one, other))


def _is_same_end(one: str, other: str) -> bool:
    return f".{one}".endswith(f".{other}") or f".{other}".endswith(f".{one}")

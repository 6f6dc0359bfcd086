"""The lazy tree: what formats read and write, and what rules rewrite.

A tree is made of plain Python values (None, numbers, text, bytes, lists, tuples, sets, dict,
OrderedDict with its `_metadata`, Counter), `TorchValue`s and `Tensor`s. Nodes may be shared, but
there are no cycles. A tensor only says where its bytes are; they move when the tree is written or loaded.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from ckptcompat.dtypes import DType

Shape = tuple[int, ...]
TreePath = tuple[Any, ...]


class Storage(ABC):
    """A run of little-endian bytes, which tensors may share."""

    nbytes: int
    # The first tensor that uses it, for error messages.
    owner: str = ""

    @abstractmethod
    def chunks(self) -> Iterator[bytes]:
        """Yield all the bytes. Damage raises before the iterator ends, so read it to the end."""


class MemoryStorage(Storage):
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.nbytes = len(data)

    def chunks(self) -> Iterator[bytes]:
        yield self.data


@dataclass(frozen=True, eq=False, slots=True)
class Tensor(ABC):
    dtype: DType
    shape: Shape

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def identity(self) -> Hashable:
        """Equal for tensors that are tied: the same elements of the same memory."""
        return id(self)

    @abstractmethod
    def reshaped(self, shape: Shape) -> Tensor | None:
        """The same elements in another shape, or None if no view gives that."""


@dataclass(frozen=True, eq=False, slots=True)
class StoredTensor(Tensor):
    """A strided view of a storage. Offset and stride count elements."""

    storage: Storage
    offset: int
    stride: Shape
    requires_grad: bool = False
    is_parameter: bool = False
    # "conj" and "neg": operations that torch records on a view instead of carrying out.
    pending: tuple[str, ...] = ()

    @classmethod
    def from_bytes(cls, dtype: DType, shape: Shape, data: bytes) -> StoredTensor:
        return cls(dtype, shape, MemoryStorage(data), 0, contiguous_stride(shape))

    @property
    def identity(self) -> Hashable:
        return id(self.storage), self.offset, self.shape, self.stride, self.pending

    @property
    def is_contiguous(self) -> bool:
        steps = zip(self.shape, self.stride, contiguous_stride(self.shape), strict=True)
        return self.numel == 0 or all(length == 1 or step == dense for length, step, dense in steps)

    def reshaped(self, shape: Shape) -> StoredTensor | None:
        return replace(self, shape=shape, stride=contiguous_stride(shape)) if self.is_contiguous else None


@dataclass(frozen=True, slots=True)
class TorchValue:
    """A dtype, device or the like, which torch pickles by name and its safe loader accepts."""

    name: str
    args: tuple[Any, ...] | None = None


def contiguous_stride(shape: Shape) -> Shape:
    stride, step = [], 1
    for length in reversed(shape):
        stride.append(step)
        step *= max(length, 1)
    return tuple(reversed(stride))


def walk(root: Any) -> Iterator[tuple[TreePath, Any]]:
    """Yield each container and tensor once, in file order, with the first path that leads to it."""
    seen: set[int] = set()
    pending: list[tuple[TreePath, Any]] = [((), root)]
    while pending:
        path, node = pending.pop()
        if not isinstance(node, _WALKED) or id(node) in seen:
            continue
        seen.add(id(node))
        yield path, node
        if not isinstance(node, Tensor):
            items = node.items() if isinstance(node, dict) else enumerate(node)
            pending += reversed([((*path, key), item) for key, item in items if isinstance(item, _WALKED)])


def tensors_in(root: Any) -> Iterator[Tensor]:
    return (node for _, node in walk(root) if isinstance(node, Tensor))


_WALKED = (dict, list, tuple, Tensor)

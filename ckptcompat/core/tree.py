"""The lazy tree: what formats read and write, and what rules rewrite.

A tree is made of plain Python values (None, numbers, text, bytes, lists, tuples, sets, dict,
OrderedDict with its `_metadata`, Counter), `TorchValue`s and `Tensor`s. Nodes may be shared, but
there are no cycles. A tensor only says where its bytes are; they move when the tree is written or loaded.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from ckptcompat.core import limits
from ckptcompat.core.dtypes import DType
from ckptcompat.core.errors import damaged

Shape = tuple[int, ...]
TreePath = tuple[Any, ...]
# How a user names a place in a tree: a dotted path, or the keys.
Select = str | TreePath


class Storage(ABC):
    """A run of little-endian bytes, which tensors may share."""

    nbytes: int
    # The first tensor that uses it, for error messages.
    owner: str = ""
    # The device that it was saved from, as torch tags it.
    location: str = "cpu"

    @abstractmethod
    def chunks(self) -> Iterator[bytes]:
        """Yield all the bytes. Damage raises before the iterator ends, so read it to the end."""

    def check(self) -> None:
        """Raise if the bytes are damaged, and keep none of them."""
        for _ in self.chunks():
            pass

    def sources(self) -> Iterable[Storage]:
        """The storages whose `check` together amounts to its own."""
        return (self,)

    def trust(self) -> None:  # noqa: B027
        """Take it as checked, by another process that reads the same file. Then a `part` reads no more."""

    def read_into(self, buffer: memoryview) -> None:
        """Put all the bytes into a buffer of that size."""
        position = 0
        for chunk in self.chunks():
            if position + len(chunk) > self.nbytes:
                raise damaged(f"the data of {self.owner} is longer than its index says")
            buffer[position : position + len(chunk)] = chunk
            position += len(chunk)

    def part(self, start: int, length: int) -> Iterator[bytes]:
        """Like `chunks`, for a range of the bytes."""
        yield from within(self.chunks(), start, length)


def within(chunks: Iterable[bytes], start: int, length: int) -> Iterator[bytes]:
    """A range of the bytes. It goes through them all, since damage may show only at the end."""
    for chunk in chunks:
        if piece := chunk[max(start, 0) : max(start + length, 0)]:
            yield piece
        start -= len(chunk)


class MemoryStorage(Storage):
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.nbytes = len(data)

    def chunks(self) -> Iterator[bytes]:
        yield self.data


@dataclass(frozen=True, eq=False, slots=True)
class Tensor:
    dtype: DType
    shape: Shape
    requires_grad: bool = field(default=False, kw_only=True)
    is_parameter: bool = field(default=False, kw_only=True)

    layout: ClassVar[str] = "dense"

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Its size if it were dense."""
        return self.numel * self.dtype.itemsize

    @property
    def parts(self) -> tuple[StoredTensor, ...]:
        """The dense tensors that hold its data."""
        return ()

    @property
    def identity(self) -> Hashable:
        """Equal for tensors that are tied: the same elements of the same memory."""
        return id(self)

    def reshaped(self, shape: Shape) -> Tensor | None:
        """The same elements in another shape, or None if no view gives that."""
        return None


@dataclass(frozen=True, eq=False, slots=True)
class StoredTensor(Tensor):
    """A strided view of a storage. Offset and stride count elements."""

    storage: Storage
    offset: int
    stride: Shape
    # "conj" and "neg": operations that torch records on a view instead of carrying out.
    pending: tuple[str, ...] = ()

    @classmethod
    def from_bytes(cls, dtype: DType, shape: Shape, data: bytes) -> StoredTensor:
        return cls(dtype, shape, MemoryStorage(data), 0, contiguous_stride(shape))

    @property
    def identity(self) -> Hashable:
        return id(self.storage), self.dtype, self.offset, self.shape, self.stride, self.pending

    @property
    def parts(self) -> tuple[StoredTensor, ...]:
        return (self,)

    @property
    def is_contiguous(self) -> bool:
        steps = zip(self.shape, self.stride, contiguous_stride(self.shape), strict=True)
        return self.numel == 0 or all(length == 1 or step == dense for length, step, dense in steps)

    def reshaped(self, shape: Shape) -> StoredTensor | None:
        return replace(self, shape=shape, stride=contiguous_stride(shape)) if self.is_contiguous else None


@dataclass(frozen=True, eq=False, slots=True)
class SparseTensor(Tensor):
    # "sparse_coo", "sparse_csr" and so on.
    form: str
    indices: tuple[StoredTensor, ...]
    values: StoredTensor
    is_coalesced: bool | None = None

    layout = "sparse"

    @property
    def parts(self) -> tuple[StoredTensor, ...]:
        return *self.indices, self.values


@dataclass(frozen=True, eq=False, slots=True)
class QuantizedTensor(Tensor):
    integers: StoredTensor
    scheme: str
    # One number each, or a tensor along `axis`.
    scale: float | StoredTensor
    zero_point: int | StoredTensor
    axis: int | None = None

    layout = "quantized"

    @property
    def stride(self) -> Shape:
        """Contiguous for the types that pack several elements into a byte, whose `integers` are flat."""
        return self.integers.stride if self.integers.shape == self.shape else contiguous_stride(self.shape)

    @property
    def parts(self) -> tuple[StoredTensor, ...]:
        return tuple(p for p in (self.integers, self.scale, self.zero_point) if isinstance(p, StoredTensor))


@dataclass(frozen=True, eq=False, slots=True)
class MetaTensor(Tensor):
    """A shape without data."""

    layout = "meta"


@dataclass(frozen=True, slots=True)
class TorchValue:
    """A dtype, device or the like, which torch pickles by name and its safe loader accepts."""

    name: str
    args: tuple[Any, ...] | None = None


_WALKED = (dict, list, tuple, Tensor)


def contiguous_stride(shape: Shape) -> Shape:
    stride, step = [], 1
    for length in reversed(shape):
        stride.append(step)
        step *= max(length, 1)
    return tuple(reversed(stride))


def walk(root: Any, kinds: tuple[type[Any], ...] = _WALKED) -> Iterator[tuple[TreePath, Any]]:
    """Yield each container and tensor once, in file order, with the first path that leads to it."""
    seen: set[int] = set()
    pending: list[tuple[TreePath, Any]] = [((), root)]
    while pending:
        path, node = pending.pop()
        if not isinstance(node, kinds) or id(node) in seen:
            continue
        seen.add(id(node))
        yield path, node
        if not isinstance(node, Tensor) and _holds_any(node, kinds):
            items = node.items() if isinstance(node, dict) else enumerate(node)
            pending += reversed([((*path, key), item) for key, item in items if isinstance(item, kinds)])


def _holds_any(node: Any, kinds: tuple[type[Any], ...]) -> bool:
    """Whether a container has an item of these kinds. For a large one, far quicker than asking each."""
    types = set(map(type, node.values() if isinstance(node, dict) else node))
    return any(issubclass(kind, kinds) for kind in types)


def containers(root: Any) -> Iterator[tuple[TreePath, Any]]:
    """Like `walk`, without the tensors."""
    return walk(root, (dict, list, tuple))


def tensors_in(root: Any) -> Iterator[Tensor]:
    """Yield each tensor once, in no particular order."""
    members = (node.values() if isinstance(node, dict) else node for _, node in containers([root]))
    return iter({item: None for items in members for item in items if isinstance(item, Tensor)})


def leaves(root: Any) -> dict[str, Any]:
    """Everything but the containers, by dotted name. What is shared appears under each of its names."""
    found: dict[str, Any] = {}
    pending: list[tuple[str, Any]] = [("", root)]
    budget = limits.GENERATED_VALUES + 2 * sum(len(node) for _, node in containers(root))
    while pending:
        name, node = pending.pop()
        budget -= 1 + len(name) // 256
        if budget < 0:
            raise limits.too_many_values()
        if isinstance(node, dict | list | tuple) and (node or not name):
            items = node.items() if isinstance(node, dict) else enumerate(node)
            prefix = f"{name}." if name else ""
            named = [(prefix + key_name(key, index), item) for index, (key, item) in enumerate(items)]
            pending += reversed(named)
        else:
            # The paths ("a.b",) and ("a", "b") are spelled alike.
            found[f"{name}#{len(found)}" if name in found else name] = node
    return found


def key_name(key: Any, index: int) -> str:
    """How a key is spelled in a dotted name."""
    parts = key if isinstance(key, tuple) else [key]
    is_simple = all(isinstance(part, str | int | float | None) for part in parts)
    return str(key) if is_simple else f"<key {index}>"


class TreeCopier:
    """Copies containers and converts everything else. What was shared stays shared."""

    def __init__(
        self,
        convert: Callable[[Any, TreePath], Any],
        is_leaf: Callable[[TreePath], bool] = lambda _: False,
        is_container: Callable[[Any], bool] = lambda node: isinstance(node, dict | list | tuple),
    ) -> None:
        self.convert, self.is_leaf, self.is_container = convert, is_leaf, is_container
        # The original is kept beside its copy so that its id cannot be used again.
        self._copies: dict[int, tuple[Any, Any]] = {}

    def copy(self, node: Any, path: TreePath = ()) -> Any:
        if not self.is_container(node) or self.is_leaf(path):
            return self.convert(node, path)
        if id(node) in self._copies:
            return self._copies[id(node)][1]
        if isinstance(node, tuple):
            copy: Any = tuple(self.copy(item, (*path, index)) for index, item in enumerate(node))
            self._copies[id(node)] = node, copy
        elif isinstance(node, list):
            self._copies[id(node)] = node, (copy := [])
            copy += (self.copy(item, (*path, index)) for index, item in enumerate(node))
        else:
            metadata = getattr(node, "__dict__", {}).get("_metadata")
            is_ordered = isinstance(node, OrderedDict) or isinstance(metadata, dict)
            copy = OrderedDict() if is_ordered else Counter() if isinstance(node, Counter) else {}
            self._copies[id(node)] = node, copy
            for key, item in node.items():
                copy[key if isinstance(key, str) else self.copy(key)] = self.copy(item, (*path, key))
            if isinstance(metadata, dict):
                copy._metadata = self.copy(metadata)
        return copy

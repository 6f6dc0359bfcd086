"""Transforms that change something."""

from __future__ import annotations

import math
import struct
from collections import Counter
from dataclasses import dataclass
from typing import Any

from ckptcompat.dtypes import DTYPES, DType
from ckptcompat.transforms.base import Transform
from ckptcompat.transforms.edit import Edit
from ckptcompat.transforms.patterns import Bindings, Pattern
from ckptcompat.tree import Shape, StoredTensor, Tensor

_MOST_COUNTED = 1_000_000


@dataclass(frozen=True)
class _OfKey(Transform):
    key: Pattern

    @property
    def subject(self) -> Pattern | None:
        return self.key


@dataclass(frozen=True)
class Rename(_OfKey):
    to: Pattern

    def apply(self, edit: Edit) -> bool:
        if edit.key(self.key) not in edit:
            return False
        edit.move(edit.key(self.key), edit.key(self.to))
        return True

    def inverse(self) -> Rename:
        return Rename(self.to, self.key)

    def describe(self, bindings: Bindings) -> str:
        return f"renamed {self.key.label(bindings)} to {self.to.label(bindings)}"


@dataclass(frozen=True)
class Reshape(_OfKey):
    shape: Shape
    to: Shape

    def __post_init__(self) -> None:
        if math.prod(self.shape) != math.prod(self.to):
            raise ValueError(f"{list(self.shape)} and {list(self.to)} differ in their number of elements")

    def apply(self, edit: Edit) -> bool:
        tensor = edit.get(edit.key(self.key))
        if not (isinstance(tensor, Tensor) and tensor.shape == self.shape):
            return False
        if reshaped := tensor.reshaped(self.to):
            edit.put(edit.key(self.key), reshaped)
        return reshaped is not None

    def inverse(self) -> Reshape:
        return Reshape(self.key, self.to, self.shape)

    def describe(self, bindings: Bindings) -> str:
        return f"reshaped {self.key.label(bindings)} from {list(self.shape)} to {list(self.to)}"


@dataclass(frozen=True)
class Add(Transform):
    """Adds a tensor of zeros."""

    key: Pattern
    dtype: DType
    shape: Shape

    def apply(self, edit: Edit) -> bool:
        if edit.key(self.key) in edit:
            return False
        zeros = bytes(math.prod(self.shape) * self.dtype.itemsize)
        edit.put(edit.key(self.key), StoredTensor.from_bytes(self.dtype, self.shape, zeros))
        return True

    def inverse(self) -> Transform:
        return _Unadd(self.key, added_by=self)

    def describe(self, bindings: Bindings) -> str:
        return f"added {self.key.label(bindings)} = 0"


@dataclass(frozen=True)
class Drop(_OfKey):
    optional: bool = False

    def apply(self, edit: Edit) -> bool:
        if edit.key(self.key) not in edit:
            return self.optional
        edit.remove(edit.key(self.key))
        return True

    def inverse(self) -> Transform | None:
        return None

    def describe(self, bindings: Bindings) -> str:
        return "" if self.optional else f"dropped {self.key.label(bindings)}"

    @property
    def subject(self) -> Pattern | None:
        return None if self.optional else self.key


@dataclass(frozen=True)
class _Unadd(Drop):
    added_by: Add | None = None

    def inverse(self) -> Transform | None:
        return self.added_by


@dataclass(frozen=True)
class SetVersion(Transform):
    """Sets a layer's version in `_metadata`, where it has one. torch's loader acts on it."""

    layer: Pattern
    version: int
    to: int

    def apply(self, edit: Edit) -> bool:
        edit.versions[edit.key(self.layer)] = self.to
        return True

    def inverse(self) -> SetVersion:
        return SetVersion(self.layer, self.to, self.version)


@dataclass(frozen=True)
class ToCounter(_OfKey):
    def apply(self, edit: Edit) -> bool:
        numbers = _numbers(edit.get(edit.key(self.key)))
        if numbers is not None:
            edit.put(edit.key(self.key), Counter(numbers))
        return numbers is not None

    def inverse(self) -> ToList:
        return ToList(self.key)

    def describe(self, bindings: Bindings) -> str:
        return f"turned {self.key.label(bindings)} from a list into a Counter"


@dataclass(frozen=True)
class ToList(_OfKey):
    def apply(self, edit: Edit) -> bool:
        counter = edit.get(edit.key(self.key))
        if not isinstance(counter, Counter) or _numbers([*counter]) is None:
            return False
        if (
            not all(isinstance(n, int) and n >= 0 for n in counter.values())
            or counter.total() > _MOST_COUNTED
        ):
            return False
        edit.put(edit.key(self.key), sorted(counter.elements()))
        return True

    def inverse(self) -> ToCounter:
        return ToCounter(self.key)

    def describe(self, bindings: Bindings) -> str:
        return f"turned {self.key.label(bindings)} from a Counter into a list"


def _numbers(value: Any) -> list[Any] | None:
    if isinstance(value, StoredTensor) and value.stride == (1,) and value.numel <= _MOST_COUNTED:
        # A NumPy array, before reading turned it into a tensor.
        code = {DTYPES["int32"]: "i", DTYPES["int64"]: "q", DTYPES["float64"]: "d"}.get(value.dtype)
        if code and value.storage.nbytes == value.numel * value.dtype.itemsize:
            return list(struct.unpack(f"<{value.numel}{code}", b"".join(value.storage.chunks())))
    if isinstance(value, list | tuple) and all(isinstance(item, int | float) for item in value):
        return list(value)
    return None


@dataclass(frozen=True)
class Unwrap(Transform):
    """Declares a key segment to be a wrapper's. Its inverse is to insert that segment.

    Wrappers stack in any order, so `engine.wrappers` resolves all such declarations together.
    """

    segment: str

    def apply(self, edit: Edit) -> bool:
        return False

    def inverse(self) -> Unwrap:
        return self

"""Verbs that name, add and remove entries."""

from __future__ import annotations

import copy
import struct
from typing import Any

from ckptcompat.core.dtypes import DTYPES, DType
from ckptcompat.core.tree import Shape, Tensor, TorchValue
from ckptcompat.tensors.lazy import filled
from ckptcompat.transforms.base import OfKey, Transform
from ckptcompat.transforms.edit import Edit
from ckptcompat.transforms.patterns import Bindings, Pattern


class Rename(OfKey):
    to: Pattern

    def apply(self, edit: Edit) -> bool:
        if self.key not in edit or edit.key(self.key) == edit.key(self.to):
            return False
        edit.move(self.key, self.to)
        return True

    def inverse(self) -> Rename:
        return Rename(self.to, self.key)

    def describe(self, bindings: Bindings) -> str:
        return f"renamed {self.key.label(bindings)} to {self.to.label(bindings)}"


class Drop(OfKey):
    optional: bool = False

    def apply(self, edit: Edit) -> bool:
        if self.key not in edit:
            return self.optional
        edit.remove(self.key)
        return True

    def describe(self, bindings: Bindings) -> str:
        return "" if self.optional else f"dropped {self.key.label(bindings)}"

    @property
    def subject(self) -> Pattern | None:
        return None if self.optional else self.key


class Add(Transform):
    """Adds a tensor that holds one value throughout."""

    key: Pattern
    shape: Shape
    dtype: DType = DTYPES["float32"]
    value: float = 0

    def __post_init__(self) -> None:
        try:
            filled(self.dtype, (), self.value)
        except (OverflowError, struct.error):
            raise ValueError(f"{self.dtype.name} cannot hold {self.value}") from None

    def apply(self, edit: Edit) -> bool:
        if self.key in edit:
            return False
        edit.put(self.key, filled(self.dtype, self.shape, self.value))
        return True

    def inverse(self) -> Transform:
        return _Unadd(self.key, self)

    def describe(self, bindings: Bindings) -> str:
        return f"added {self.key.label(bindings)} = {self.value:g}"


class SetValue(Transform):
    """Adds a value that is no tensor: None, unless `value` or `dtype` is given."""

    key: Pattern
    value: Any = None
    dtype: DType | None = None

    @property
    def new_value(self) -> Any:
        return TorchValue(f"torch.{self.dtype.name}") if self.dtype else copy.deepcopy(self.value)

    def apply(self, edit: Edit) -> bool:
        if self.key in edit:
            return False
        edit.put(self.key, self.new_value)
        return True

    def inverse(self) -> Transform:
        return _Unadd(self.key, self)

    def describe(self, bindings: Bindings) -> str:
        return f"added {self.key.label(bindings)} = {self.dtype.name if self.dtype else self.value}"


class Tie(Transform):
    """Adds `key` as a second name of the tensor `to`."""

    key: Pattern
    to: Pattern

    def apply(self, edit: Edit) -> bool:
        if self.key in edit or not isinstance(edit.get(self.to), Tensor):
            return False
        edit.put(self.key, edit.get(self.to))
        return True

    def inverse(self) -> Transform:
        return _Unadd(self.key, self)

    def describe(self, bindings: Bindings) -> str:
        return f"tied {self.key.label(bindings)} to {self.to.label(bindings)}"

    @property
    def subject(self) -> Pattern:
        return self.to


class _Unadd(OfKey):
    added_by: Add | SetValue | Tie

    def apply(self, edit: Edit) -> bool:
        if self.key not in edit:
            return False
        value, verb = edit.get(self.key), self.added_by
        if isinstance(verb, Tie):
            is_as_added = getattr(value, "identity", 0) == getattr(edit.get(verb.to), "identity", 1)
        else:
            # A live dtype prints as the name by which a file spells it.
            is_as_added = isinstance(verb, SetValue) and _spelled(value) == _spelled(verb.new_value)
        edit.remove(self.key, is_spent=is_as_added)
        return True

    def inverse(self) -> Transform:
        return self.added_by

    def describe(self, bindings: Bindings) -> str:
        return f"dropped {self.key.label(bindings)}"


def _spelled(value: Any) -> str:
    return value.name if isinstance(value, TorchValue) else repr(value)

"""Verbs that name, add and remove entries."""

import copy
import struct
from typing import Any

from ckptcompat.core.dtypes import DTYPES, DType
from ckptcompat.core.tree import Shape, Tensor, TorchValue
from ckptcompat.tensors.lazy import filled
from ckptcompat.transforms.base import OfKey, Transform
from ckptcompat.transforms.edit import Edit
from ckptcompat.transforms.patterns import Bindings, Pattern


class RenameKey(OfKey, verb="rename"):
    """Gives an entry another key."""

    to: Pattern
    summary = "renamed {key} to {to}"

    def apply(self, edit: Edit) -> bool:
        if self.key not in edit or edit.key(self.key) == edit.key(self.to):
            return False
        edit.move(self.key, self.to)
        return True

    def inverse(self) -> Transform:
        return RenameKey(self.to, self.key)


class Drop(OfKey, verb="drop"):
    """Removes an entry. If `optional`, it also applies where there is none."""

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


class _Addition(Transform):
    """A verb that adds an entry."""

    key: Pattern

    def inverse(self) -> Transform:
        return _Unadd(self.key, self)

    def is_as_added(self, edit: Edit) -> bool:
        """Whether the key is known to hold just what this adds, so that dropping it loses nothing."""
        return False


class Add(_Addition, verb="add"):
    """Adds a tensor that holds one value throughout."""

    shape: Shape
    dtype: DType = DTYPES["float32"]
    value: float = 0
    summary = "added {key} = {value:g}"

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


class SetValue(_Addition, verb="set"):
    """Adds a value that is no tensor: None, unless `value` or `dtype` is given."""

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

    def is_as_added(self, edit: Edit) -> bool:
        # A live dtype prints as the name by which a file spells it.
        return _spelled(edit.get(self.key)) == _spelled(self.new_value)

    def describe(self, bindings: Bindings) -> str:
        return f"added {self.key.label(bindings)} = {self.dtype.name if self.dtype else self.value}"


class Tie(_Addition, verb="tie"):
    """Adds `key` as a second name of the tensor `to`."""

    to: Pattern
    summary = "tied {key} to {to}"

    def apply(self, edit: Edit) -> bool:
        if self.key in edit or not isinstance(edit.get(self.to), Tensor):
            return False
        edit.put(self.key, edit.get(self.to))
        return True

    def is_as_added(self, edit: Edit) -> bool:
        return getattr(edit.get(self.key), "identity", 0) == getattr(edit.get(self.to), "identity", 1)

    @property
    def subject(self) -> Pattern:
        return self.to


class _Unadd(OfKey):
    """Removes what `added_by` added."""

    added_by: _Addition
    summary = "dropped {key}"

    def apply(self, edit: Edit) -> bool:
        if self.key not in edit:
            return False
        edit.remove(self.key, is_consumed=self.added_by.is_as_added(edit))
        return True


def _spelled(value: Any) -> str:
    return value.name if isinstance(value, TorchValue) else repr(value)

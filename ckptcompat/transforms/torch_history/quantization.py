"""Verbs for the entries of quantized layers and observers that are not simply tensors."""

from ckptcompat.core.dtypes import DTYPES, DType
from ckptcompat.core.tree import Shape, Tensor
from ckptcompat.tensors.lazy import filled
from ckptcompat.transforms.base import OfKey, OfKeys, Transform
from ckptcompat.transforms.edit import Edit
from ckptcompat.transforms.patterns import Bindings, Pattern


class Pack(OfKeys, verb="pack"):
    """Puts entries into one tuple."""

    to: Pattern

    def apply(self, edit: Edit) -> bool:
        if not all(key in edit for key in self.keys):
            return False
        packed = tuple(edit.get(key) for key in self.keys)
        for key in self.keys[1:]:
            edit.remove(key, is_consumed=True)
        edit.move(self.keys[0], self.to)
        edit.put(self.to, packed)
        return True

    def inverse(self) -> Transform:
        return _Unpack(self.to, self.keys)

    def describe(self, bindings: Bindings) -> str:
        return f"packed {' and '.join(key.label(bindings) for key in self.keys)} into a tuple"


class _Unpack(OfKey):
    to: tuple[Pattern, ...]

    def apply(self, edit: Edit) -> bool:
        packed = edit.get(self.key)
        if not (isinstance(packed, tuple) and len(packed) == len(self.to)) or any(k in edit for k in self.to):
            return False
        edit.move(self.key, self.to[0])
        for key, value in zip(self.to, packed, strict=True):
            edit.put(key, value)
        return True

    def describe(self, bindings: Bindings) -> str:
        return f"unpacked the tuple into {' and '.join(key.label(bindings) for key in self.to)}"


class FillUnset(OfKey, verb="fill-unset"):
    """Replaces None, or an empty tensor, with the value that stands for "nothing seen yet" today."""

    shape: Shape
    dtype: DType = DTYPES["float32"]
    value: float = 0
    summary = "gave the unset {key} today's initial value"

    def apply(self, edit: Edit) -> bool:
        found = edit.get(self.key)
        is_empty = isinstance(found, Tensor) and not found.numel and found.shape != self.shape
        if self.key not in edit or not (found is None or is_empty):
            return False
        edit.put(self.key, filled(self.dtype, self.shape, self.value))
        return True

"""Verbs that rearrange or cast a tensor's elements. Optimizer moments are rearranged alike."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING

from ckptcompat.core.dtypes import DType
from ckptcompat.core.errors import IncompatibleError
from ckptcompat.core.reports import Finding
from ckptcompat.core.tree import Shape, Tensor
from ckptcompat.tensors.lazy import computed, is_plain, reshaped
from ckptcompat.transforms.base import OfKey, OfKeys
from ckptcompat.transforms.edit import Edit
from ckptcompat.transforms.patterns import Bindings, Pattern

if TYPE_CHECKING:
    import torch


class Reshape(OfKey, verb="reshape"):
    """Gives a tensor another shape."""

    # No `Shape`, since one length may be -1.
    to: Sequence[int]
    # The only shape that it applies to.
    shape: Shape | None = None

    def __post_init__(self) -> None:
        if self.to.count(-1) > 1 or min(self.to, default=0) < -1:
            raise ValueError(f"{list(self.to)} is no shape: only one length may be -1")
        if self.shape is not None and self._resolved(math.prod(self.shape)) is None:
            raise ValueError(f"{list(self.shape)} and {list(self.to)} differ in their number of elements")

    def apply(self, edit: Edit) -> bool:
        tensor = edit.get(self.key)
        if not (is_plain(tensor) and self.shape in (None, tensor.shape)):
            return False
        shape = self._resolved(tensor.numel)
        if shape is None or shape == tensor.shape:
            return False
        edit.put(self.key, reshaped(tensor, shape))
        return True

    def inverse(self) -> Reshape | None:
        if self.shape is None:
            return None
        return Reshape(self.key, self.shape, self._resolved(math.prod(self.shape)))

    def describe(self, bindings: Bindings) -> str:
        before = "" if self.shape is None else f" from {list(self.shape)}"
        return f"reshaped {self.key.label(bindings)}{before} to {list(self.to)}"

    def _resolved(self, numel: int) -> Shape | None:
        rest = numel // (abs(math.prod(self.to)) or 1)
        shape = tuple(rest if length == -1 else length for length in self.to)
        return shape if math.prod(shape) == numel else None


class MatchShape(OfKey, verb="match-shape"):
    """Adds and removes axes of length 1, as the model's shape has them."""

    summary = "added or removed axes of length 1, as the model has them"

    def apply(self, edit: Edit) -> bool:
        key, tensor, expected = edit.key(self.key), edit.get(self.key), edit.expected(self.key)
        shape = expected.shape if expected else None
        if shape is None or not is_plain(tensor) or shape == tensor.shape:
            return False
        # Where the long axis of a weight norm's g stands says which axis it belongs to.
        is_norm = key.endswith(".original0") or (key.endswith("_g") and f"{key[:-1]}v" in edit)
        if is_norm or [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
            return False
        edit.put(key, reshaped(tensor, shape))
        return True


class Transpose(OfKey, verb="transpose"):
    """Permutes a tensor's axes."""

    # The old axes in their new order.
    axes: Shape = (1, 0)
    summary = "transposed {key}"

    def __post_init__(self) -> None:
        if sorted(self.axes) != list(range(len(self.axes))):
            raise ValueError(f"axes must list each of 0 to {len(self.axes) - 1} once")

    def apply(self, edit: Edit) -> bool:
        tensor = edit.get(self.key)
        if not (is_plain(tensor) and len(tensor.shape) == len(self.axes)):
            return False
        edit.derive([self.key], {self.key: self._step(tensor)}, {self.key: self._step})
        return True

    def inverse(self) -> Transpose:
        return Transpose(self.key, tuple(map(self.axes.index, range(len(self.axes)))))

    def _step(self, tensor: Tensor) -> Tensor:
        shape = tuple(tensor.shape[axis] for axis in self.axes)
        return computed(tensor.dtype, shape, lambda whole: whole.permute(self.axes), tensor)


class Split(OfKey, verb="split"):
    """Cuts a tensor into parts along an axis."""

    to: tuple[Pattern, ...]
    axis: int = 0
    # The parts' lengths along that axis; equal by default.
    sizes: Shape | None = None
    summary = "split {key} into {to}"

    def __post_init__(self) -> None:
        _check_parts(self.to, self.sizes)

    def apply(self, edit: Edit) -> bool:
        tensor = edit.get(self.key)
        if not (is_plain(tensor) and -len(tensor.shape) <= self.axis < len(tensor.shape)):
            return False
        length = tensor.shape[self.axis]
        sizes = self.sizes or (length // len(self.to),) * len(self.to)
        if sum(sizes) != length:
            return False
        places = zip(self.to, accumulate(sizes), sizes, strict=True)
        steps = {name: partial(self._part, end - size, size) for name, end, size in places}
        edit.derive([self.key], {name: step(tensor) for name, step in steps.items()}, steps)
        return True

    def inverse(self) -> Concatenate:
        return Concatenate(self.to, self.key, self.axis, self.sizes)

    def _part(self, start: int, size: int, tensor: Tensor) -> Tensor:
        shape = _with_length(tensor.shape, self.axis, size)
        return computed(tensor.dtype, shape, lambda whole: whole.narrow(self.axis, start, size), tensor)


class Concatenate(OfKeys, verb="concatenate"):
    """Joins tensors along an axis."""

    to: Pattern
    axis: int = 0
    sizes: Shape | None = None
    summary = "concatenated {keys} into {to}"

    def __post_init__(self) -> None:
        _check_parts(self.keys, self.sizes)

    def apply(self, edit: Edit) -> bool:
        parts = [edit.get(key) for key in self.keys]
        if not all(is_plain(part) and -len(part.shape) <= self.axis < len(part.shape) for part in parts):
            return False
        if len({(part.dtype, _with_length(part.shape, self.axis, 0)) for part in parts}) > 1:
            return False
        if self.sizes not in (None, tuple(part.shape[self.axis] for part in parts)):
            return False
        edit.derive(self.keys, {self.to: self._step(*parts)}, {self.to: self._step})
        return True

    def inverse(self) -> Split:
        return Split(self.to, self.keys, self.axis, self.sizes)

    def _step(self, *parts: Tensor) -> Tensor:
        shape = _with_length(parts[0].shape, self.axis, sum(part.shape[self.axis] for part in parts))
        return computed(parts[0].dtype, shape, self._joined, *parts)

    def _joined(self, *parts: torch.Tensor) -> torch.Tensor:
        import torch

        return torch.cat(parts, self.axis)


def _check_parts(parts: tuple[Pattern, ...], sizes: Shape | None) -> None:
    if len({part.text for part in parts}) != len(parts) or len(parts) < 2:
        raise ValueError("it needs two or more different keys")
    if sizes is not None and len(sizes) != len(parts):
        raise ValueError(f"it has {len(parts)} parts but {len(sizes)} sizes")


def _with_length(shape: Shape, axis: int, length: int) -> Shape:
    return tuple(length if index == axis % len(shape) else old for index, old in enumerate(shape))


class Cast(OfKey, verb="cast"):
    """Gives a tensor another dtype."""

    to: DType
    # The only dtype that it applies to.
    dtype: DType | None = None
    summary = "cast {key} to {to.name}"

    def __post_init__(self) -> None:
        if self.to.is_quantized:
            raise ValueError(f"{self.to.name} needs a scale, which a cast cannot give it")

    def apply(self, edit: Edit) -> bool:
        tensor = edit.get(self.key)
        if not (is_plain(tensor) and self.dtype in (None, tensor.dtype)) or tensor.dtype == self.to:
            return False
        if (self.to.is_floating or self.to.is_complex) and self.to.word_size <= tensor.dtype.word_size:
            edit.loss = "which rounds"
        edit.put(self.key, computed(self.to, tensor.shape, partial(self._cast, edit.key(self.key)), tensor))
        return True

    def inverse(self) -> Cast | None:
        return Cast(self.key, self.dtype, self.to) if self.dtype else None

    def _cast(self, key: str, tensor: torch.Tensor) -> torch.Tensor:
        from ckptcompat.tensors.bridge import torch_dtype
        from ckptcompat.tensors.casts import grade_of_cast

        if grade_of_cast(tensor, torch_dtype(self.to)) is None:
            cause = f"the values of {key} do not fit {self.to.name}"
            finding = Finding("dtype-overflow", (key,), cause)
            raise IncompatibleError(cause, "Cast to a wider type.", [finding])
        return tensor

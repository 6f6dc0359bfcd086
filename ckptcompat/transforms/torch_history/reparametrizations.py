"""Weight norm and pruning, to and from a plain weight."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from ckptcompat.core.dtypes import DType
from ckptcompat.core.model_spec import Form
from ckptcompat.core.tree import Shape, Tensor
from ckptcompat.tensors.lazy import computed, is_real
from ckptcompat.transforms.base import Transform
from ckptcompat.transforms.edit import Edit
from ckptcompat.transforms.general.guards import is_norm_shape
from ckptcompat.transforms.patterns import Bindings, Pattern

if TYPE_CHECKING:
    import torch


def precise(tensor: torch.Tensor) -> torch.Tensor:
    """In float32 at least, since a sum of squares overflows float16."""
    return tensor.float() if tensor.element_size() < 4 else tensor


def result_dtype(edit: Edit, key: Pattern, source: Tensor) -> DType:
    """The model's if that is wider, so that a float16 file is not rounded a second time."""
    slot = edit.target.slots.get(edit.key(key)) if edit.target else None
    wider = slot and slot.dtype and slot.dtype.is_floating and slot.dtype.itemsize > source.dtype.itemsize
    return slot.dtype if slot and slot.dtype and wider else source.dtype


def model_has(edit: Edit, form: Form, key: Pattern) -> bool:
    """Names alone would not do: an author's variant may have the same ones and another formula."""
    found = edit.target.reparametrizations.get(edit.key(key)) if edit.target else None
    return edit.target is None or (found is not None and found.form is form)


class FoldWeightNorm(Transform):
    g: Pattern
    v: Pattern
    to: Pattern

    def apply(self, edit: Edit) -> bool:
        g, v = edit.get(self.g), edit.get(self.v)
        if not _is_pair(g, v):
            return False
        edit.derive(
            [self.g, self.v], {self.to: computed(result_dtype(edit, self.to, v), v.shape, _fold, g, v)}
        )
        return True

    def inverse(self) -> Transform:
        return _SplitWeightNorm(self)

    def describe(self, bindings: Bindings) -> str:
        return f"folded the weight norm into a plain {self.to.label(bindings)}"

    @property
    def subject(self) -> Pattern:
        return self.g

    def split(self, edit: Edit, weight: Tensor, shape: Shape) -> dict[Pattern, Tensor]:
        return {
            self.g: computed(result_dtype(edit, self.g, weight), shape, partial(_norm, shape), weight),
            self.v: computed(weight.dtype, weight.shape, partial(_direction, shape), weight),
        }

    def model_shape(self, edit: Edit, weight: Tensor) -> Shape | None:
        """That of the model's g, if its v can take the weight."""
        slot = edit.target.slots.get(edit.key(self.g)) if edit.target else None
        fits = edit.target and edit.target.takes(edit.key(self.v), weight)
        return slot.shape if slot and fits and model_has(edit, Form.WEIGHT_NORM, self.to) else None


class _SplitWeightNorm(Transform):
    fold: FoldWeightNorm

    def apply(self, edit: Edit) -> bool:
        weight = edit.get(self.fold.to)
        if not is_real(weight):
            return False
        default = (*weight.shape[:1], *(1 for _ in weight.shape[1:]))
        shape = self.fold.model_shape(edit, weight) if edit.target else default
        if shape is not None:
            edit.derive([self.fold.to], self.fold.split(edit, weight, shape))
        return shape is not None

    def inverse(self) -> Transform:
        return self.fold

    def describe(self, bindings: Bindings) -> str:
        return f"split {self.fold.to.label(bindings)} into the norm and the direction of a weight norm"

    @property
    def subject(self) -> Pattern:
        return self.fold.to


class ResplitWeightNorm(Transform):
    """Takes the norm over the model's axes. Without a model, one along the last axis becomes the whole's."""

    g: Pattern
    v: Pattern
    weight: Pattern

    def apply(self, edit: Edit) -> bool:
        g, v, fold = edit.get(self.g), edit.get(self.v), FoldWeightNorm(self.g, self.v, self.weight)
        if not _is_pair(g, v):
            return False
        is_along_last_axis = len(g.shape) > 1 and g.shape[-1] > 1
        shape = fold.model_shape(edit, v) if edit.target else () if is_along_last_axis else None
        if shape is None or shape == g.shape or {shape, g.shape} == {(), (1,)}:
            return False
        weight = computed(result_dtype(edit, self.v, v), v.shape, _fold, g, v)
        edit.derive([self.g, self.v], fold.split(edit, weight, shape))
        return True

    def describe(self, bindings: Bindings) -> str:
        return f"split {self.weight.label(bindings)} anew, with the norm over other axes"

    @property
    def subject(self) -> Pattern:
        return self.g


def _is_pair(g: Tensor, v: Tensor) -> bool:
    return is_real(g) and is_real(v) and is_norm_shape(g.shape, v.shape)


def _norm(shape: Shape, tensor: torch.Tensor) -> torch.Tensor:
    """Over the axes where `shape` has length 1, or over all if it has no others."""
    lengths = shape if len(shape) == tensor.ndim else (1,) * tensor.ndim
    axes = [axis for axis, length in enumerate(lengths) if length == 1]
    return precise(tensor).square().sum(axes, keepdim=True).sqrt() if axes else precise(tensor).abs()


def _fold(g: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return precise(v) * (precise(g) / _norm(tuple(g.shape), v))


def _direction(shape: Shape, weight: torch.Tensor) -> torch.Tensor:
    # A slice of zeros has g = 0, and needs some other direction, or torch would divide by zero.
    return weight.masked_fill(_norm(shape, weight) == 0, 1)


class FoldPruning(Transform):
    key: Pattern
    mask: Pattern
    to: Pattern

    def apply(self, edit: Edit) -> bool:
        original, mask = edit.get(self.key), edit.get(self.mask)
        if not (is_real(original) and isinstance(mask, Tensor) and mask.shape == original.shape):
            return False
        weight = computed(original.dtype, original.shape, lambda weight, mask: weight * mask, original, mask)
        edit.remove(self.mask, is_spent=True)
        edit.derive([self.key], {self.to: weight}, {self.to: _unchanged})
        return True

    def inverse(self) -> Transform:
        return _SplitPruning(self)

    def describe(self, bindings: Bindings) -> str:
        return f"multiplied the pruning mask into a plain {self.to.label(bindings)}"

    @property
    def subject(self) -> Pattern:
        return self.mask


class _SplitPruning(Transform):
    fold: FoldPruning

    def apply(self, edit: Edit) -> bool:
        weight = edit.get(self.fold.to)
        if not (is_real(weight) and model_has(edit, Form.PRUNING, self.fold.to)) or self.fold.mask in edit:
            return False
        edit.derive([self.fold.to], {self.fold.key: weight}, {self.fold.key: _unchanged})
        edit.put(self.fold.mask, computed(weight.dtype, weight.shape, lambda weight: weight != 0, weight))
        return True

    def inverse(self) -> Transform:
        return self.fold

    def describe(self, bindings: Bindings) -> str:
        return f"gave {self.fold.to.label(bindings)} a pruning mask that keeps its zeros at zero"

    @property
    def subject(self) -> Pattern:
        return self.fold.to


def _unchanged(moment: Tensor) -> Tensor:
    return moment

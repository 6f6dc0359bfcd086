"""Weight norm and pruning, to and from a plain weight."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from ckptcompat.core.dtypes import DType
from ckptcompat.core.model_spec import Form
from ckptcompat.core.tree import Shape, Tensor
from ckptcompat.tensors.lazy import computed, is_real, values
from ckptcompat.transforms.base import OfKey, Transform
from ckptcompat.transforms.edit import Edit
from ckptcompat.transforms.general.guards import UNPROVED_NORM, is_norm_shape
from ckptcompat.transforms.patterns import Pattern

if TYPE_CHECKING:
    import torch

# The exponents of two within which a slice survives float16, and its squares survive float32.
_HALF_SPAN, _SPAN = 10, 40


def precise(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in float32 at least, since a sum of squares overflows float16."""
    return tensor.float() if tensor.element_size() < 4 else tensor


def result_dtype(edit: Edit, key: Pattern, source: Tensor) -> DType:
    """The source's dtype, or the model's if that is wider, so that float16 is not rounded a second time."""
    dtype = expected.dtype if (expected := edit.expected(key)) else None
    return dtype if dtype and dtype.is_floating and dtype.itemsize > source.dtype.itemsize else source.dtype


class FoldWeightNorm(Transform, verb="fold-weight-norm"):
    """Replaces `g` and `v` with the weight that they stand for."""

    g: Pattern
    v: Pattern
    to: Pattern
    summary = "folded the weight norm into a plain {to}"

    def apply(self, edit: Edit) -> bool:
        g, v = edit.get(self.g), edit.get(self.v)
        if not _is_pair(g, v) or self.to in edit:  # torch never saves the weight beside them.
            return False
        edit.assume(UNPROVED_NORM)
        weight = computed(result_dtype(edit, self.to, v), v.shape, _fold, g, v)
        edit.derive([self.g, self.v], {self.to: weight})
        return True

    def inverse(self) -> Transform:
        return _SplitWeightNorm(self.to, self.g, self.v)

    @property
    def subject(self) -> Pattern:
        return self.g


class _SplitWeightNorm(OfKey):
    g: Pattern
    v: Pattern
    summary = "split {key} into the norm and the direction of a weight norm"

    def apply(self, edit: Edit) -> bool:
        weight = edit.get(self.key)
        if not is_real(weight):
            return False
        default = (*weight.shape[:1], *(1 for _ in weight.shape[1:]))
        shape = self.model_shape(edit, weight) if edit.model else default
        if shape is not None:
            edit.derive([self.key], self.parts(edit, weight, shape))
        return shape is not None

    def parts(self, edit: Edit, weight: Tensor, shape: Shape) -> dict[Pattern, Tensor]:
        dtypes = weight.dtype, expected.dtype if (expected := edit.expected(self.v)) else None
        span = _HALF_SPAN if any(dtype and dtype.name == "float16" for dtype in dtypes) else _SPAN
        return {
            self.g: computed(result_dtype(edit, self.g, weight), shape, partial(_length, shape), weight),
            self.v: computed(weight.dtype, weight.shape, partial(_direction, shape, span), weight),
        }

    def model_shape(self, edit: Edit, weight: Tensor) -> Shape | None:
        """The shape of the model's g, if its v can take the weight."""
        g, fits = edit.expected(self.g), edit.model and edit.model.takes(edit.key(self.v), weight)
        return g.shape if g and fits and edit.model_has(Form.WEIGHT_NORM, self.key) else None


class ResplitWeightNorm(Transform, verb="resplit-weight-norm"):
    """Takes the norm over the model's axes. Without a model, one along the last axis becomes the whole's."""

    g: Pattern
    v: Pattern
    weight: Pattern
    summary = "split {weight} anew, with the norm over other axes"

    def apply(self, edit: Edit) -> bool:
        g, v, split = edit.get(self.g), edit.get(self.v), _SplitWeightNorm(self.weight, self.g, self.v)
        if not _is_pair(g, v):
            return False
        is_along_last_axis = len(g.shape) > 1 and g.shape[-1] > 1
        shape = split.model_shape(edit, v) if edit.model else () if is_along_last_axis else None
        if shape is None or shape == g.shape or {shape, g.shape} == {(), (1,)}:
            return False
        weight = computed(result_dtype(edit, self.v, v), v.shape, _fold, g, v)
        edit.derive([self.g, self.v], split.parts(edit, weight, shape))
        return True

    @property
    def subject(self) -> Pattern:
        return self.g


def _is_pair(g: Tensor, v: Tensor) -> bool:
    return is_real(g) and is_real(v) and is_norm_shape(g.shape, v.shape)


def _axes(shape: Shape, tensor: torch.Tensor) -> list[int]:
    """Those where `shape` has length 1, or all if it has no others."""
    lengths = shape if len(shape) == tensor.ndim else (1,) * tensor.ndim
    return [axis for axis, length in enumerate(lengths) if length == 1]


def _norm(shape: Shape, tensor: torch.Tensor) -> torch.Tensor:
    axes = _axes(shape, tensor)
    return precise(tensor).square().sum(axes, keepdim=True).sqrt() if axes else precise(tensor).abs()


def _factor(shape: Shape, span: int, weight: torch.Tensor) -> torch.Tensor:
    """For each slice beyond the span, the power of two that brings it near 1. For the others, 1."""
    sizes, axes = precise(weight).abs(), _axes(shape, weight)
    exponents = (sizes.amax(axes, keepdim=True) if axes and sizes.numel() else sizes).frexp().exponent
    return (-exponents * (exponents.abs() > span)).clamp(-120, 120).to(sizes.dtype).exp2()


def _length(shape: Shape, weight: torch.Tensor) -> torch.Tensor:
    factor = _factor(shape, _SPAN, weight)
    return _norm(shape, weight * factor) / factor if weight.numel() else _norm(shape, weight)


def _fold(g: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return precise(v) * (precise(g) / _norm(tuple(g.shape), v))


def _direction(shape: Shape, span: int, weight: torch.Tensor) -> torch.Tensor:
    # torch divides by its norm, so a slice of zeros needs some other direction, and a tiny one more length.
    scaled = weight * _factor(shape, span, weight)
    return scaled.masked_fill(_norm(shape, scaled) == 0, 1)


class FoldPruning(Transform, verb="fold-pruning"):
    """Replaces a weight and its mask with their product."""

    key: Pattern
    mask: Pattern
    to: Pattern
    summary = "multiplied the pruning mask into a plain {to}"

    def apply(self, edit: Edit) -> bool:
        original, mask = edit.get(self.key), edit.get(self.mask)
        if not (is_real(original) and isinstance(mask, Tensor) and mask.shape == original.shape):
            return False
        if self.to in edit:  # torch never saves the weight beside them.
            return False
        reason = (
            "torch's masks hold only 0 and 1, in the weight's dtype, so this one may have another meaning"
        )
        edit.assume(reason, unless=lambda: mask.dtype == original.dtype and _is_binary(values(mask)))
        weight = computed(original.dtype, original.shape, lambda weight, mask: weight * mask, original, mask)
        edit.remove(self.mask, is_consumed=True)
        edit.derive([self.key], {self.to: weight}, {self.to: _unchanged})
        return True

    def inverse(self) -> Transform:
        return _SplitPruning(self.to, self.key, self.mask)

    @property
    def subject(self) -> Pattern:
        return self.mask


class _SplitPruning(OfKey):
    original: Pattern
    mask: Pattern
    summary = "gave {key} a pruning mask that keeps its zeros at zero"

    def apply(self, edit: Edit) -> bool:
        weight = edit.get(self.key)
        if not (is_real(weight) and edit.model_has(Form.PRUNING, self.key)) or self.mask in edit:
            return False
        edit.derive([self.key], {self.original: weight}, {self.original: _unchanged})
        edit.put(self.mask, computed(weight.dtype, weight.shape, lambda weight: weight != 0, weight))
        return True


def _is_binary(mask: torch.Tensor) -> bool:
    return bool(((mask == 0) | (mask == 1)).all())


def _unchanged(moment: Tensor) -> Tensor:
    return moment

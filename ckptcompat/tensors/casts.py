"""What a cast does to a tensor's values."""

import torch

from ckptcompat.core.dtypes import DType
from ckptcompat.core.errors import IncompatibleError
from ckptcompat.core.reports import Finding, Grade
from ckptcompat.tensors.blocks import (
    dense,
    equal_elements,
    has_arithmetic,
    summed_entries,
    wide_values,
    widened,
)
from ckptcompat.tensors.bridge import dtype_of, torch_dtype

_USUAL = {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def widens(old: DType, new: torch.dtype) -> bool:
    """Whether `new` is a floating-point type that has every value of `old`."""
    if not (old.is_floating and has_arithmetic(old) and new in _USUAL and new.itemsize > old.itemsize):
        return False
    return torch.finfo(new).max >= torch.finfo(torch_dtype(old)).max  # One byte may be all exponent.


def grade_of_cast(value: torch.Tensor, dtype: torch.dtype) -> Grade | None:
    """Whether the cast keeps the values or rounds them. None if they do not fit."""
    if value.is_quantized or (value.is_complex() and not dtype.is_complex):
        return None
    if value.dtype == dtype or widens(dtype_of(value), dtype):
        return Grade.EXACT
    if not (has_arithmetic(dtype_of(value)) and has_arithmetic(dtype_of(dtype))):
        return None
    value = value.detach()
    if value.layout is not torch.strided:
        return _grade_of_sparse(value, dtype)
    cast = value.to(dtype)
    if {value.dtype, dtype} <= _USUAL and cast.float().sum().isfinite():
        return Grade.EXACT if torch.equal(cast.to(value.dtype), value) else Grade.LOSSY  # All is finite.
    if equal_values(value, cast):
        return Grade.EXACT
    return Grade.LOSSY if _is_inexact(dtype) and _only_rounds(value, cast) else None


def checked_cast(result: torch.Tensor, dtype: DType, owner: str) -> torch.Tensor:
    """A rule's result, which was worked out in a wider type, in the type that it is kept in."""
    target = torch_dtype(dtype)
    if grade_of_cast(result, target) is None:
        cause = f"what a rule computes{f' from {owner}' if owner else ''} does not fit {dtype.name}"
        next_step = "Keep the layer in the form that it was saved in, or fit it to a model of a wider dtype."
        raise IncompatibleError(cause, next_step, [Finding("dtype-overflow", (owner,) * bool(owner), cause)])
    return result.to(target)


def _grade_of_sparse(value: torch.Tensor, dtype: torch.dtype) -> Grade | None:
    """By the stored values, since the dense form may fit no memory."""
    if value.layout is not torch.sparse_coo:
        return grade_of_cast(value.to_dense() if value.is_mkldnn else value.values(), dtype)
    if not value.is_coalesced() and grade_of_cast(summed_entries(value), dtype) is None:
        return None
    return grade_of_cast(value._values(), dtype)


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _only_rounds(value: torch.Tensor, cast: torch.Tensor) -> bool:
    """Whether each number became a neighbour of itself. Infinities and NaN have to stay what they are."""
    old, new = wide_values(value), wide_values(cast)
    if new.is_complex():
        old, new = (torch.view_as_real(side.to(new.dtype).resolve_conj()) for side in (old, new))
    is_near = old.isfinite() & new.isfinite() & (old.sign() * new.sign() >= 0)
    if cast.element_size() == 1:
        # Some stop at their largest value. Half of the number is within range, and rounds alike.
        is_near &= widened((old / 2).to(cast.dtype)).abs() <= torch.finfo(cast.dtype).max / 2
    return bool((is_near | equal_elements(old, new)).all())


def equal_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether they hold the same numbers, whatever their dtypes and layouts. NaN equals NaN."""
    first, second = dense(first), dense(second)
    if not equal_elements(widened(first), widened(second)).all():
        return False
    for integers, other in ((first, second), (second, first)):
        if integers.dtype in (torch.int64, torch.uint64):  # float64 merges neighbours above 2**53.
            same = (other.real if other.is_complex() else other).to(integers.dtype)
            return bool((integers.view(torch.int64) == same.view(torch.int64)).all())
    return True

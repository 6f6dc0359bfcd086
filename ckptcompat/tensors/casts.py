"""What a cast does to a tensor's values."""

import torch

from ckptcompat.core.dtypes import DType
from ckptcompat.core.reports import Grade
from ckptcompat.tensors.blocks import equal_elements, wide_values
from ckptcompat.tensors.bridge import dtype_of

_USUAL = {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def widens(old: DType, new: torch.dtype) -> bool:
    return old.is_floating and new.is_floating_point and new.itemsize > old.itemsize


def grade_of_cast(value: torch.Tensor, dtype: torch.dtype) -> Grade | None:
    """Whether the cast keeps the values or rounds them. None if they do not fit."""
    if value.is_quantized or (value.is_complex() and not dtype.is_complex):
        return None
    if widens(dtype_of(value), dtype):
        return Grade.EXACT
    cast = value.detach().to(dtype)
    if {value.dtype, dtype} <= _USUAL and value.layout is torch.strided and cast.float().sum().isfinite():
        return Grade.EXACT if torch.equal(cast.to(value.dtype), value) else Grade.LOSSY  # All is finite.
    if equal_values(value, cast):
        return Grade.EXACT
    stays_finite = torch.equal(wide_values(value).isfinite(), wide_values(cast).isfinite())
    return Grade.LOSSY if (dtype.is_floating_point or dtype.is_complex) and stays_finite else None


def equal_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether they hold the same numbers, whatever their dtypes and layouts. NaN equals NaN."""
    return bool(equal_elements(wide_values(first), wide_values(second)).all())

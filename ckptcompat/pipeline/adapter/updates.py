"""The merged tensors. Each is worked out a block of rows at a time, when it is written."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING, NamedTuple

from ckptcompat.core import limits
from ckptcompat.core.dtypes import DType
from ckptcompat.core.errors import IncompatibleError
from ckptcompat.core.options import spell
from ckptcompat.core.reports import Finding
from ckptcompat.core.storage import CHUNK_BYTES, ComputedStorage, dense_chunks, rechunk
from ckptcompat.core.tree import StoredTensor, contiguous_stride
from ckptcompat.tensors.lazy import values

if TYPE_CHECKING:
    import torch


class Update(NamedTuple):
    """What is added to a tensor that is taken as rows: `scale * left @ right`, or else `scale * left`."""

    left: StoredTensor
    right: StoredTensor | None
    scale: float
    # DoRA then gives each output this length. An output is a row, or else a column.
    magnitude: StoredTensor | None = None
    is_by_column: bool = False

    def equals(self, other: Update) -> bool:
        is_alike = self.scale == other.scale and (
            not self.magnitude or self.is_by_column == other.is_by_column
        )
        pairs = (self.left, other.left), (self.right, other.right), (self.magnitude, other.magnitude)
        return is_alike and all(same_values(a, b) if a and b else a is b for a, b in pairs)


def transposed(matrix: StoredTensor) -> StoredTensor:
    return replace(matrix, shape=matrix.shape[::-1], stride=matrix.stride[::-1])


def same_values(one: StoredTensor, other: StoredTensor) -> bool:
    if one.identity == other.identity:
        return True
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    streams = (rechunk(dense_chunks(tensor), CHUNK_BYTES) for tensor in (one, other))
    return all(a == b for a, b in zip_longest(*streams))


def merged(base: StoredTensor, update: Update | None, dtype: DType, key: str) -> StoredTensor:
    """The tensor with the update added, rounded once to `dtype`."""
    if update is None and dtype == base.dtype:
        return base
    for factor in (update.left, update.right, update.magnitude) if update else ():
        if factor:
            limits.check_expansion(factor.storage.nbytes, factor.nbytes, f"the update of {key}")
    storage = ComputedStorage(base.numel * dtype.itemsize, partial(_chunks, base, update, dtype, key), key)
    return replace(
        base, dtype=dtype, storage=storage, offset=0, stride=contiguous_stride(base.shape), pending=()
    )


def _chunks(base: StoredTensor, update: Update | None, dtype: DType, key: str) -> Iterator[bytes]:
    from ckptcompat.tensors.ambient import torch_defaults
    from ckptcompat.tensors.blocks import bytes_of
    from ckptcompat.tensors.bridge import torch_dtype

    blocks = _results(base, update, dtype)
    while True:
        with torch_defaults():  # Not across the yield, which would leave it on for the caller.
            if (block := next(blocks, None)) is None:
                return
            old, new = block
            rounded = new.to(torch_dtype(dtype))
            if not rounded.sum().isfinite() and (old.isfinite() & ~rounded.isfinite()).any():
                raise _not_finite(key, dtype, is_overflow=bool(new[old.isfinite()].isfinite().all()))
        yield bytes_of(rounded)


def _results(
    base: StoredTensor, update: Update | None, dtype: DType
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Blocks of the base, each with what becomes of it."""
    import torch

    from ckptcompat.tensors.blocks import blocks

    if update is None:
        yield from ((block, block) for block in blocks(base))
        return
    is_double = any(kind.itemsize == 8 for kind in (base.dtype, update.left.dtype, dtype))
    sums = partial(_sums, base, update, torch.float64 if is_double else torch.float32)
    if update.magnitude is None:
        yield from ((old, new) for _, old, new in sums())
        return
    magnitude = values(update.magnitude).flatten()
    if update.is_by_column:
        squares = torch.zeros(len(magnitude), dtype=torch.float64)
        for _, _, new in sums():
            squares += new.double().square().sum(0)
        yield from ((old, new * (magnitude / squares.sqrt()).to(new.dtype)) for _, old, new in sums())
    else:
        yield from ((old, new * (magnitude[rows] / new.norm(dim=1))[:, None]) for rows, old, new in sums())


def _sums(
    base: StoredTensor, update: Update, wide: torch.dtype
) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
    import torch

    from ckptcompat.tensors.blocks import BLOCK_ELEMENTS
    from ckptcompat.tensors.bridge import torch_dtype

    left = values(update.left).to(wide).reshape(base.shape[0], -1)
    right = values(update.right).to(wide).flatten(1) if update.right else None
    width = base.numel // base.shape[0]
    step = max(BLOCK_ELEMENTS // width, 1)
    for number, chunk in enumerate(rechunk(dense_chunks(base), step * width * base.dtype.itemsize)):
        old = torch.frombuffer(bytearray(chunk), dtype=torch_dtype(base.dtype)).view(-1, width)
        rows = slice(number * step, (number + 1) * step)
        yield rows, old, old.to(wide) + (left[rows] if right is None else left[rows] @ right) * update.scale


def _not_finite(key: str, dtype: DType, is_overflow: bool) -> IncompatibleError:
    if is_overflow:
        kind, cause = "dtype-overflow", f"with the adapter, {key} does not fit {dtype.name}"
        next_step = f"Nothing was written. Choose a wider {spell('dtype')}."
    else:
        kind, cause = "adapter-mismatch", f"the adapter puts NaN or infinity into {key}"
        next_step = "Nothing was written. Its training may have diverged: use an earlier save of it."
    return IncompatibleError(cause, next_step, [Finding(kind, (key,), cause)])

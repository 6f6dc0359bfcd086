"""A tensor's values a block at a time, so that arithmetic on a large file needs little memory."""

import ctypes
import re
from collections.abc import Iterator

import torch

from ckptcompat.core import limits
from ckptcompat.core.dtypes import DType
from ckptcompat.core.storage import dense_chunks, rechunk
from ckptcompat.core.tree import MetaTensor, SparseTensor, StoredTensor, Tensor
from ckptcompat.tensors.ambient import torch_defaults
from ckptcompat.tensors.bridge import Materializer, torch_dtype

BLOCK_ELEMENTS = 1 << 18


def has_arithmetic(dtype: DType) -> bool:
    """Whether torch can compute with it, unlike with packed and raw-bit types."""
    return not re.fullmatch(r"(bits|float4).*|u?int[1-7]", dtype.name)


def blocks(tensor: Tensor) -> Iterator[torch.Tensor]:
    """Flat blocks in row order. Sparse and quantized tensors give the numbers that they stand for."""
    if isinstance(tensor, StoredTensor):
        is_numeric = has_arithmetic(tensor.dtype)
        dtype = torch_dtype(tensor.dtype) if is_numeric else getattr(torch, f"int{8 * tensor.dtype.itemsize}")
        for chunk in rechunk(dense_chunks(tensor), BLOCK_ELEMENTS * tensor.dtype.itemsize):
            yield torch.frombuffer(bytearray(chunk), dtype=dtype)
    elif tensor.numel and not isinstance(tensor, MetaTensor):
        if tensor.parts:
            limits.check_expansion(
                sum(part.nbytes for part in tensor.parts), tensor.nbytes, "a sparse tensor"
            )
        yield from torch.split(dense(Materializer().tensor(tensor)).reshape(-1), BLOCK_ELEMENTS)


@torch_defaults()
def paired_blocks(one: SparseTensor, other: SparseTensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The values of both at every place where either has one, since the dense form may fit no memory."""
    sides = [Materializer().tensor(tensor).detach().to_sparse() for tensor in (one, other)]
    indices = torch.cat([side._indices() for side in sides], dim=1)
    mine, theirs = (widened(side._values()) for side in sides)

    def summed(*values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        union = torch.sparse_coo_tensor(indices, torch.cat(values), one.shape, check_invariants=True)
        flat = union.coalesce().values().flatten()
        return torch.split(flat, BLOCK_ELEMENTS) if flat.numel() else ()

    return zip(summed(mine, torch.zeros_like(theirs)), summed(torch.zeros_like(mine), theirs), strict=True)


def summed_entries(tensor: torch.Tensor) -> torch.Tensor:
    """The numbers in a sparse COO tensor, whose entries at one place stand for their sum."""
    return widened(tensor.detach()).coalesce().values()


def widened(block: torch.Tensor) -> torch.Tensor:
    """The values in a dtype for which torch has every operation."""
    return block.to(torch.complex128 if block.is_complex() else torch.float64)


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The numbers that a tensor stands for, on the CPU, even if it is sparse or quantized."""
    tensor = tensor.detach().cpu()
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def wide_values(tensor: torch.Tensor) -> torch.Tensor:
    return widened(dense(tensor))


def equal_elements(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Element by element, whether they are equal or both NaN."""
    return (one == other) | (one.isnan() & other.isnan())


def bytes_of(tensor: torch.Tensor) -> bytes:
    plain = tensor.resolve_conj().resolve_neg().contiguous()
    return ctypes.string_at(plain.data_ptr(), plain.numel() * plain.element_size())


def largest_difference(one: torch.Tensor, other: torch.Tensor) -> float:
    """The largest absolute difference. NaN equals NaN, and is infinitely far from anything else."""
    wide, other_wide = widened(one), widened(other)
    distances = torch.where(equal_elements(wide, other_wide), 0.0, (wide - other_wide).abs())
    largest = float(distances.nan_to_num(torch.inf, torch.inf).max())
    if not largest and one.dtype == other.dtype and one.dtype in (torch.int64, torch.uint64):
        # float64 merges neighbours above 2**53.
        return float((one.view(torch.int64) - other.view(torch.int64)).abs().max())
    return largest

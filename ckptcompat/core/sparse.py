"""Checks sparse tensors. torch.load does not, and a wrong index makes torch write outside the tensor."""

import math
from array import array
from collections.abc import Iterator
from itertools import islice, pairwise

from ckptcompat.core import limits
from ckptcompat.core.dtypes import STRUCT_CODES
from ckptcompat.core.errors import damaged
from ckptcompat.core.storage import CHUNK_BYTES, dense_chunks, rechunk
from ckptcompat.core.tree import SparseTensor, StoredTensor


def has_valid_shapes(tensor: SparseTensor) -> bool:
    if len({part.dtype for part in tensor.indices}) != 1:
        return False
    first = tensor.indices[0]
    if tensor.form == "sparse_coo":
        axes, entries = first.shape
        is_shaped = axes <= len(tensor.shape) and tensor.values.shape == (entries, *tensor.shape[axes:])
        return is_shaped and first.dtype.name == "int64"
    *batch, entries = tensor.indices[1].shape
    block, (groups, _) = _block(tensor), _grid(tensor)
    rows, columns = tensor.shape[len(batch) : len(batch) + 2]
    return (
        first.dtype.name in ("int32", "int64")
        and first.shape == (*batch, groups + 1)
        and tensor.shape[: len(batch)] == tuple(batch)
        and tensor.values.shape == (*batch, entries, *block, *tensor.shape[len(batch) + 2 :])
        and not (block and (rows % block[0] or columns % block[1]))
    )


def check_indices(tensor: SparseTensor) -> None:
    for part in tensor.indices:
        limits.check_expansion(part.storage.nbytes, part.nbytes, f"a view of {part.storage.owner}")
    entries = tensor.indices[-1].shape[-1]
    numbers = _numbers(tensor.indices[0])
    if tensor.form == "sparse_coo":
        lengths = tensor.shape[: tensor.indices[0].shape[0]]
        is_valid = all(0 <= index < length for length in lengths for index in islice(numbers, entries))
    else:
        groups, length = _grid(tensor)
        batches = (list(islice(numbers, groups + 1)) for _ in range(math.prod(tensor.indices[0].shape[:-1])))
        is_valid = all(
            (starts[0], starts[-1]) == (0, entries) and all(a <= b for a, b in pairwise(starts))
            for starts in batches
        ) and all(0 <= index < length for index in _numbers(tensor.indices[1]))
    if not is_valid:
        raise damaged(f"the sparse tensor {tensor.values.storage.owner} has an index outside its shape")


def _block(tensor: SparseTensor) -> tuple[int, ...]:
    start = len(tensor.indices[1].shape)
    return tensor.values.shape[start : start + 2] if tensor.form.startswith("sparse_bs") else ()


def _grid(tensor: SparseTensor) -> tuple[int, int]:
    """How many blocks lie along the compressed axis, and along the other."""
    start, block = len(tensor.indices[1].shape) - 1, _block(tensor)
    if tensor.form.startswith("sparse_bs") and not (len(block) == 2 and all(block)):
        raise ValueError
    sizes = zip(tensor.shape[start : start + 2], block or (1, 1), strict=True)
    rows, columns = (length // step for length, step in sizes)
    return (rows, columns) if tensor.form.endswith("r") else (columns, rows)


def _numbers(indices: StoredTensor) -> Iterator[int]:
    for chunk in rechunk(dense_chunks(indices), CHUNK_BYTES):
        yield from array(STRUCT_CODES[indices.dtype.name], chunk)

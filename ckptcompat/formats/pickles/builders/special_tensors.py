"""Sparse, quantized, meta and nested tensors."""

import math
import struct
from dataclasses import replace
from typing import Any

from ckptcompat.core import conversions, sparse
from ckptcompat.core.dtypes import DTYPES, STRUCT_CODES
from ckptcompat.core.tree import (
    MetaTensor,
    QuantizedTensor,
    SparseTensor,
    StoredTensor,
    Tensor,
    TreePath,
    contiguous_stride,
)
from ckptcompat.formats.pickles.builders.tensors import (
    JAGGED,
    can_require_grad,
    dtype_named,
    part_of_tensor,
    storage_of,
    view,
)
from ckptcompat.formats.pickles.context import Builder, ReadContext
from ckptcompat.formats.pickles.records import Call, NoPlainForm, name_of
from ckptcompat.formats.pickles.storages import check_extent, checked_shape, checked_sizes, is_size

_COMPRESSED = "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc"
# Types that pack several elements into a byte, and so do not stride as others do.
_PER_BYTE = {"quint4x2": 2, "quint2x4": 4}


def _sparse(reader: ReadContext, call: Call, path: TreePath) -> Tensor:
    layout, data = call.args
    form = (layout.args[0] if isinstance(layout, Call) else name_of(layout)).removeprefix("torch.")
    if form == "sparse_coo":
        indices, values, shape, is_coalesced = data[:1], data[1], data[2], (*data[3:], None)[0]
    elif form in _COMPRESSED:
        indices, values, shape, is_coalesced = data[:2], data[2], data[3], None
    else:
        raise NoPlainForm("an unknown layout") if form.startswith("sparse_") else ValueError
    if call.name.endswith("csr_tensor"):
        reader.note(conversions.TENSOR, "spelled a sparse tensor as today's torch does", path)
    indices, values = (
        tuple(part_of_tensor(reader, part, path) for part in indices),
        part_of_tensor(reader, values, path),
    )
    is_coalesced = None if is_coalesced is None else bool(is_coalesced)
    tensor = SparseTensor(values.dtype, checked_shape(shape), form, indices, values, is_coalesced)
    if not sparse.has_valid_shapes(tensor):
        raise ValueError
    return tensor


def _quantized(reader: ReadContext, call: Call, path: TreePath) -> Tensor:
    record, offset, shape, stride, (scheme, scale, zero_point, *axis), *_ = call.args
    scheme, shape = name_of(scheme).removeprefix("torch."), checked_sizes(shape)
    stored, _ = storage_of(reader, record)
    if per_byte := _PER_BYTE.get(stored.dtype.name):
        if offset or tuple(stride) != contiguous_stride(shape):
            last = offset + sum((n - 1) * step for n, step in zip(shape, checked_sizes(stride), strict=True))
            is_inside = is_size(offset) and (last < per_byte * stored.length or not all(shape))
            raise NoPlainForm("strides over packed elements") if is_inside else ValueError
        check_extent(shape)
        integers = view(reader, (record, 0, (-(-math.prod(shape) // per_byte),), (1,)), path)
    else:
        integers = view(reader, (record, offset, shape, stride), path)
    if not integers.dtype.is_quantized:
        raise ValueError
    if scheme == "per_tensor_affine" and is_size(abs(zero_point)):
        return QuantizedTensor(integers.dtype, shape, integers, scheme, float(scale), int(zero_point))
    if scheme not in ("per_channel_affine", "per_channel_affine_float_qparams") or not is_size(axis[0]):
        raise ValueError
    dtypes = ("float64", "int64") if scheme == "per_channel_affine" else ("float32", "float32")
    scale, zero_point = (
        _per_channel(reader, *pair, path) for pair in zip((scale, zero_point), dtypes, strict=True)
    )
    if not (scale.shape == zero_point.shape == (shape[axis[0]],) and scale.dtype.is_floating):
        raise ValueError
    return QuantizedTensor(integers.dtype, shape, integers, scheme, scale, zero_point, int(axis[0]))


def _per_channel(reader: ReadContext, record: Any, dtype: str, path: TreePath) -> StoredTensor:
    if isinstance(values := reader.convert(record, path), list):  # Up to 1.5.
        reader.spend(len(values))
        data = struct.pack(f"<{len(values)}{STRUCT_CODES[dtype]}", *values)
        return StoredTensor.from_bytes(DTYPES[dtype], (len(values),), data)
    return part_of_tensor(reader, record, path)


def _meta(reader: ReadContext, call: Call, path: TreePath) -> Tensor:
    dtype, shape, _, requires_grad = call.args
    tensor = MetaTensor(dtype_named(dtype), checked_shape(shape))
    if tensor.dtype.is_quantized:
        raise NoPlainForm("a quantized type and no scale")
    return replace(tensor, requires_grad=can_require_grad(tensor, requires_grad))


def _nested(reader: ReadContext, call: Call, path: TreePath) -> Any:
    from ckptcompat.formats.pickles.builders import nested_tensors  # Too rare to slow every start.

    return nested_tensors.build(reader, call, path)


BUILDERS: dict[str, Builder] = {
    "torch._utils._rebuild_nested_tensor": _nested,
    JAGGED: _nested,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_sparse_csr_tensor": _sparse,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_meta_tensor_no_storage": _meta,
}

"""Nested tensors, strided and jagged. Each becomes what its `unbind()` gives: views of one storage."""

import struct
from dataclasses import replace
from itertools import pairwise
from typing import Any

from ckptcompat.core import conversions
from ckptcompat.core.dtypes import STRUCT_CODES
from ckptcompat.core.storage import dense_chunks
from ckptcompat.core.tree import Shape, StoredTensor, TreePath, contiguous_stride
from ckptcompat.formats.pickles.builders.tensors import JAGGED, part_of_tensor
from ckptcompat.formats.pickles.context import ReadContext
from ckptcompat.formats.pickles.records import Call, Global, NoPlainForm, fields_of, is_named_dict
from ckptcompat.formats.pickles.storages import checked_shape, checked_sizes, is_size


def _integers(reader: ReadContext, tensor: StoredTensor, uses: int = 1) -> tuple[int, ...]:
    # Reading any of a storage takes reading all of it, for its checksum.
    if not reader.affords(uses * tensor.numel + tensor.storage.nbytes // 64):
        raise NoPlainForm("very many nested tensors")
    code = STRUCT_CODES[tensor.dtype.name]
    return struct.unpack(f"<{tensor.numel}{code}", b"".join(dense_chunks(tensor)))


def _member(whole: StoredTensor, start: int, shape: Shape, stride: Shape) -> StoredTensor:
    if not all(shape):
        return replace(whole, shape=shape, offset=0, stride=contiguous_stride(shape))
    return replace(whole, shape=shape, offset=whole.offset + start, stride=stride)


def _strided(reader: ReadContext, call: Call, path: TreePath) -> tuple[StoredTensor, ...]:
    buffer, *tables = (part_of_tensor(reader, record, path) for record in call.args)
    if not buffer.is_contiguous:
        raise ValueError
    members = []
    if tables[0].shape:  # Without members, the tables are scalars that mean nothing.
        count, rank = tables[0].shape
        if [table.shape for table in tables] != [(count, rank), (count, rank), (count,)]:
            raise ValueError
        sizes, steps, starts = (_integers(reader, table) for table in tables)
        for index, start in enumerate(starts):
            row = slice(index * rank, (index + 1) * rank)
            shape, stride = checked_shape(sizes[row]), checked_sizes(steps[row])
            reach = sum((length - 1) * step for length, step in zip(shape, stride, strict=True))
            if all(shape) and not (isinstance(start, int) and 0 <= start < buffer.numel - reach):
                raise ValueError
            members.append(_member(buffer, start, shape, stride))
    reader.note(conversions.OBJECT, "turned a nested tensor into a tuple of its tensors", path)
    return tuple(members)


def _unmarked(record: Any) -> Any:
    """The tensor without the attributes that torch gives it as hints for its compiler."""
    match record:
        case Call(
            Global("torch._tensor._rebuild_from_type_v2"), (rebuild, Global("torch.Tensor"), args, state)
        ):
            if is_named_dict(state) and all(name.startswith("_dynamo") for name in fields_of(state)):
                return Call(rebuild, tuple(args))
    return record


def _jagged(reader: ReadContext, call: Call, path: TreePath) -> tuple[StoredTensor, ...]:
    fields = fields_of(call.args[0])
    values, offsets = (
        part_of_tensor(reader, _unmarked(fields[name]), path) for name in ("values", "offsets")
    )
    axis = range(len(values.shape)).index(fields.get("_ragged_idx", 1) - 1)
    bounds = _integers(reader, offsets, uses=len(values.shape))
    if fields.get("lengths") is None:
        lengths = tuple(end - start for start, end in pairwise(bounds))
    else:  # There are gaps between its members.
        lengths = _integers(reader, part_of_tensor(reader, fields["lengths"], path))
    members = []
    for start, length in zip(bounds[:-1], lengths, strict=True):
        if not (is_size(start) and is_size(length) and start + length <= values.shape[axis]):
            raise ValueError
        shape = (*values.shape[:axis], length, *values.shape[axis + 1 :])
        members.append(_member(values, start * values.stride[axis], shape, values.stride))
    reader.note(conversions.OBJECT, "turned a jagged tensor into a tuple of its tensors", path)
    return tuple(members)


def build(reader: ReadContext, call: Call, path: TreePath) -> tuple[StoredTensor, ...]:
    return (_jagged if call.name == JAGGED else _strided)(reader, call, path)

"""Whether two ranks hold the same value, found out with little reading."""

import re
from typing import Any

from ckptcompat.core.keys import leaf_of
from ckptcompat.core.parts import find_parts
from ckptcompat.core.storage import dense_chunks, span_in
from ckptcompat.core.tree import StoredTensor, Tensor
from ckptcompat.files.zip.reader import ZipRecord
from ckptcompat.tensors.lazy import numbers

_SAMPLE_BYTES = 4096
_STATISTIC = re.compile(r"running_.*|num_batches_tracked")


def is_statistic(key: object) -> bool:
    """Whether it names a buffer that each rank fills from its own batches."""
    return isinstance(key, str) and bool(_STATISTIC.fullmatch(leaf_of(key)))


def same(one: Any, other: Any) -> bool:
    """For values that are no containers."""
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        return bool(one == other) or (one != one and other != other)
    if (one.dtype, one.shape, len(one.parts)) != (other.dtype, other.shape, len(other.parts)):
        return False
    return all(map(_same_values, one.parts, other.parts))


def _same_values(one: StoredTensor, other: StoredTensor) -> bool:
    if one.shape != other.shape or not one.numel:
        return one.shape == other.shape
    if (one.stride, one.pending) != (other.stride, other.pending):
        return b"".join(dense_chunks(one)) == b"".join(dense_chunks(other))
    # A zip lists the CRC of each storage, which compares all of it without a read.
    if None not in (sums := (_crc(one), _crc(other))) and one.offset == other.offset:
        if sums[0] == sums[1]:
            return True
        if one.nbytes == one.storage.nbytes == other.storage.nbytes:
            return False
    return _sample(one) == _sample(other)


def _crc(tensor: StoredTensor) -> int | None:
    record = tensor.storage
    return record.crc if isinstance(record, ZipRecord) and record.body.has_crcs else None


def _sample(tensor: StoredTensor) -> bytes:
    """Its start, middle and end."""
    start, end = (place * tensor.dtype.itemsize for place in span_in(tensor))
    if end - start != tensor.nbytes:  # What lies between its elements may differ.
        return b"".join(dense_chunks(tensor))
    length = min(_SAMPLE_BYTES, end - start)
    places = dict.fromkeys((start, (start + end - length) // 2, end - length))
    return b"".join(chunk for place in places for chunk in tensor.storage.part(place, length))


def step_of(state: Any) -> float | None:
    """How often an optimizer has stepped one parameter."""
    step = state.get("step") if isinstance(state, dict) else None
    if isinstance(step, StoredTensor) and step.numel == 1 and step.dtype.itemsize >= 4:
        step = numbers(step)[0]
    return step if isinstance(step, int | float) else None


def last_step(root: Any) -> float | None:
    steps = (step_of(state) for _, node in find_parts(root).optimizers for state in node["state"].values())
    return max((step for step in steps if step is not None), default=None)

"""The persistent ids by which a checkpoint's pickle refers to tensor data."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

from ckptcompat.core import limits
from ckptcompat.core.dtypes import BY_STORAGE_NAME, DTYPES, DType
from ckptcompat.core.errors import UnreadableError, damaged
from ckptcompat.core.tree import Shape
from ckptcompat.formats.pickles.records import Call, Global, PersistentId

_UNTYPED = {"torch.storage.UntypedStorage", "torch.storage._UntypedStorage", "torch.UntypedStorage"}


class StorageId(NamedTuple):
    """What a persistent id says of a storage."""

    key: str
    dtype: DType
    length: int
    location: str
    # Offset and length of a slice, in elements. Up to 0.4.0 a storage could be a slice of another.
    view: tuple[int, int] | None = None

    @property
    def nbytes(self) -> int:
        return self.length * self.dtype.itemsize


def is_size(value: object) -> bool:
    """Whether a value is an integer that torch accepts as a length or an offset."""
    return isinstance(value, int) and 0 <= value < 1 << 63


def checked_shape(record: Any) -> Shape:
    shape = checked_sizes(record)
    # Even with a zero among them, torch multiplies the lengths and the size of an element in 64 bits.
    if not is_size(16 * math.prod(length or 1 for length in shape)):
        raise ValueError
    return shape


def checked_sizes(record: Any) -> Shape:
    if isinstance(record, Call) and record.name == "torch.Size":
        (record,) = record.args
    if not isinstance(record, tuple | list) or len(record) > limits.RANK or not all(map(is_size, record)):
        raise ValueError
    return tuple(map(int, record))


def parse_storage_id(record: PersistentId) -> StorageId:
    match record.value:
        case ("storage", Global(cls), str(key), str(location), length, *rest) if is_size(length):
            dtype = storage_dtype(cls)
            match rest:
                case [] | [None]:
                    return StorageId(key, dtype, length, location)
                case [(_, start, extent)] if is_size(start) and is_size(extent) and start + extent <= length:
                    return StorageId(key, dtype, length, location, (start, extent))
    raise damaged("a reference to tensor data is malformed")


@lru_cache(maxsize=64)
def known_dtype(cls: str) -> DType | None:
    if cls in _UNTYPED:
        return DTYPES["uint8"]
    return BY_STORAGE_NAME.get(cls.rpartition(".")[2].removesuffix("Storage"))


def storage_dtype(cls: str) -> DType:
    if dtype := known_dtype(cls):
        return dtype
    raise UnreadableError(
        f"it holds data of the unknown type {cls}",
        "If a newer PyTorch wrote it, upgrade ckptcompat. Otherwise the file is damaged.",
    )

"""The persistent ids by which a checkpoint's pickle refers to tensor data."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

from ckptcompat.core import limits
from ckptcompat.core.dtypes import BY_STORAGE_NAME, DTYPES, DType
from ckptcompat.core.errors import UnreadableError, damaged
from ckptcompat.core.tree import Shape
from ckptcompat.formats.pickles.records import Call, Global, NoPlainForm, PersistentId

_UNTYPED = {"torch.storage.UntypedStorage", "torch.storage._UntypedStorage", "torch.UntypedStorage"}


class StorageId(NamedTuple):
    """What a persistent id says of a storage."""

    key: str
    dtype: DType
    length: int
    location: str
    # Offset and length of a slice, in elements. Up to 0.4.0 a storage could be a slice of another.
    view: tuple[int, int] | None = None
    # The name of its class, if that is unknown here. Its `dtype` then stands for bytes of unknown number.
    unknown_class: str = ""

    @property
    def nbytes(self) -> int:
        return self.length * self.dtype.itemsize


def is_size(value: object) -> bool:
    """Whether a value is an integer that torch accepts as a length or an offset."""
    return isinstance(value, int) and 0 <= value < 1 << 63


def checked_shape(record: Any) -> Shape:
    check_extent(shape := checked_sizes(record))
    return shape


def check_extent(shape: Shape) -> None:
    # Even with a zero among them, torch multiplies the lengths and the size of an element in 64 bits.
    if not is_size(16 * math.prod(length or 1 for length in shape)):
        raise NoPlainForm("a huge shape") if is_size(math.prod(shape)) else ValueError


def checked_sizes(record: Any) -> Shape:
    if isinstance(record, Call) and record.name == "torch.Size":
        (record,) = record.args
    if not isinstance(record, tuple | list) or not all(map(is_size, record[: limits.RANK])):
        raise ValueError
    if len(record) > limits.RANK:
        raise NoPlainForm(f"more than {limits.RANK} dimensions")
    return tuple(map(int, record))


def parse_storage_id(record: PersistentId) -> StorageId:
    match record.value:
        case ("storage", Global(cls), str(key), str(location), length, *rest) if is_size(length):
            if not (dtype := known_dtype(cls)):
                return StorageId(key, DTYPES["uint8"], length, location, unknown_class=cls[:100])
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
    raise unknown_size(cls)


def unknown_size(cls: str) -> UnreadableError:
    """The refusal for a container in which each storage starts where the one before it ends."""
    return UnreadableError(
        f"it holds data of the unknown type {cls}, without whose size the other data cannot be found",
        "If a newer PyTorch wrote it, upgrade ckptcompat, or save it again in torch's default format.",
    )

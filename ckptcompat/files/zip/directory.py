"""The structures of a zip, and the reading of its directory.

`zipfile` takes five times as long for each record, which decides the speed of a file with many tensors.
"""

import struct
from collections.abc import Callable
from typing import TypeVar

from ckptcompat.core import limits
from ckptcompat.core.errors import damaged, truncated
from ckptcompat.files.byte_source import ByteSource

# The signatures of a record's header and of its entry in the directory.
LOCAL, CENTRAL = b"PK\x03\x04", b"PK\x01\x02"
# Each starts with its signature.
END = b"PK\x05\x06", struct.Struct("<4sHHHHIIH")
END64 = b"PK\x06\x06", struct.Struct("<4sQHHIIQQQQ")
LOCATOR = b"PK\x06\x07", struct.Struct("<4sIQI")
EXTRA = struct.Struct("<HH")
ZIP64_EXTRA = 1
# In a 32-bit field, this says that the value is in the zip64 extra field.
OVERFLOW = 0xFFFFFFFF

# Of a central entry, only what is read.
_ENTRY = struct.Struct("<4s4xHH4xIIIHHH8xI")
_UTF8 = 0x800
_LONGEST_COMMENT = 0xFFFF


T = TypeVar("T")
# Takes the raw name, the flags, the method, the CRC, the stored and the full size, and the header's offset.
_Describe = Callable[[bytes, int, int, int, int, int, int], T]


def read_directory(source: ByteSource, describe: _Describe[T]) -> dict[str, T]:
    """Return what `describe` makes of each file's entry, by name. Folders are left out."""
    try:
        start, length, count = _locate(source)
        if length > limits.JSON_BYTES:
            raise limits.exceeded("bytes in its zip directory", limits.JSON_BYTES)
        return _members(source.read_at(start, length), count, describe)
    except (struct.error, ValueError) as error:
        raise damaged("the directory of its zip cannot be read") from error


def _locate(source: ByteSource) -> tuple[int, int, int]:
    """The directory's offset, its length and its number of entries."""
    tail_length = min(source.size, END[1].size + _LONGEST_COMMENT)
    tail = source.read_at(source.size - tail_length, tail_length)
    found = tail.rfind(END[0], 0, max(tail_length - END[1].size + len(END[0]), 0))
    if found < 0:
        raise truncated("the directory at the end of its zip is missing")
    *_, count, length, start, _ = END[1].unpack_from(tail, found)
    end = source.size - tail_length + found
    zip64_bytes = END64[1].size + LOCATOR[1].size
    records = source.read_at(end - zip64_bytes, zip64_bytes) if end >= zip64_bytes else b""
    if records.startswith(END64[0]) and records[END64[1].size :].startswith(LOCATOR[0]):
        *_, count, length, start = END64[1].unpack_from(records)
        end -= zip64_bytes
    if start + length < end:
        # As when several zips are in a row, of which the last would pass for the whole file.
        raise damaged("its zip directory describes only the end of the file")
    if start + length > end:
        raise ValueError
    return start, length, count


def _members(data: bytes, count: int, describe: _Describe[T]) -> dict[str, T]:
    members: dict[str, T] = {}
    number, position, end, unpack = 0, 0, len(data), _ENTRY.unpack_from
    while position != end:
        number += 1
        signature, flags, method, crc, stored, size, name_length, extra, comment, offset = unpack(
            data, position
        )
        name_end = position + _ENTRY.size + name_length
        raw_name = data[name_end - name_length : name_end]
        position = name_end + extra + comment
        if signature != CENTRAL or position > end:
            raise ValueError
        if OVERFLOW in (size, stored, offset):
            size, stored, offset = _widened(data[name_end : name_end + extra], [size, stored, offset])
        name = raw_name.decode() if flags & _UTF8 or raw_name.isascii() else raw_name.decode("cp437")
        if name in members:
            raise damaged("its zip has two records of one name")
        if name[-1:] != "/":
            members[name] = describe(raw_name, flags, method, crc, stored, size, offset)
    if (number - count) % 0x10000:  # Some writers let the count wrap around.
        raise ValueError
    return members


def _widened(extra: bytes, values: list[int]) -> list[int]:
    position = 0
    while True:
        kind, length = EXTRA.unpack_from(extra, position)
        position += EXTRA.size + length
        if kind == ZIP64_EXTRA:
            field = extra[position - length : position]
            wide = iter(struct.unpack_from(f"<{values.count(OVERFLOW)}Q", field))
            return [next(wide) if value == OVERFLOW else value for value in values]

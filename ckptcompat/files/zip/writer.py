"""Writes a zip of stored, aligned records, front to back, so that one checksum can cover the whole file."""

import struct
from collections.abc import Callable, Iterable
from typing import IO

from ckptcompat.core.storage import CHUNK_BYTES
from ckptcompat.files.checksum import crc32
from ckptcompat.files.zip.directory import CENTRAL, END, END64, EXTRA, LOCAL, LOCATOR, OVERFLOW, ZIP64_EXTRA

# What these skip stays zero: the method, which is "stored", the time, a comment and attributes.
_HEADER, _ENTRY = struct.Struct("<4sHH4xHIIIHH"), struct.Struct("<4sHHH4xHIIIHH10xI")
_ALIGNMENT = 64
_FIXED_BYTES = _HEADER.size + EXTRA.size
_PADDING_FIELD = 0x4246  # As torch's own.
_PADDINGS = [EXTRA.pack(_PADDING_FIELD, length) + bytes(length) for length in range(_ALIGNMENT)]
_VERSION, _ZIP64_VERSION = 20, 45
_HAS_DESCRIPTOR, _DESCRIPTOR = 8, b"PK\x07\x08"
_FIRST_DAY = 0x21  # 1980-01-01, so that the same content gives the same bytes.
_ZIP64_FROM = OVERFLOW


class ZipWriter:
    def __init__(self, file: IO[bytes], advance: Callable[[int], None]) -> None:
        self._write, self._advance = file.write, advance
        self._position = 0
        self._directory: list[bytes] = []

    def add(self, name: bytes, size: int, chunks: Iterable[bytes]) -> None:
        offset = self._position
        if size <= CHUNK_BYTES:
            data = b"".join(chunks)
            flags, crc = 0, crc32(data)
            self._position += self._write(self._header(name, flags, crc, size, b"")) + self._write(data)
            self._advance(size)
        else:
            flags, crc = _HAS_DESCRIPTOR, self._stream(name, size, chunks)

        version, extra = _VERSION, b""
        if size >= _ZIP64_FROM or offset >= _ZIP64_FROM:
            version, extra = _ZIP64_VERSION, struct.pack("<HHQQQ", ZIP64_EXTRA, 24, size, size, offset)
            size = offset = OVERFLOW
        entry = _ENTRY.pack(
            CENTRAL, version, version, flags, _FIRST_DAY, crc, size, size, len(name), len(extra), offset
        )
        self._directory.append(entry + name + extra)

    def close(self) -> None:
        count, start = len(self._directory), self._position
        length = self._write(b"".join(self._directory))
        if count >= 0xFFFF or start + length >= _ZIP64_FROM:
            sizes = count, count, length, start
            self._write(
                END64[1].pack(END64[0], END64[1].size - 12, _ZIP64_VERSION, _ZIP64_VERSION, 0, 0, *sizes)
            )
            self._write(LOCATOR[1].pack(LOCATOR[0], 0, start + length, 1))
            count, length, start = 0xFFFF, OVERFLOW, OVERFLOW
        self._write(END[1].pack(END[0], 0, 0, count, count, length, start, 0))

    def _stream(self, name: bytes, size: int, chunks: Iterable[bytes]) -> int:
        """Write a large record, and return its CRC. That is known only afterwards, so it follows the data."""
        is_zip64 = size >= _ZIP64_FROM
        extra = struct.pack("<HHQQ", ZIP64_EXTRA, 16, 0, 0) if is_zip64 else b""
        header = self._header(name, _HAS_DESCRIPTOR, 0, OVERFLOW if is_zip64 else 0, extra)
        self._position += self._write(header)
        crc = 0
        for chunk in chunks:
            crc = crc32(chunk, crc)
            self._position += self._write(chunk)
            self._advance(len(chunk))
        descriptor = _DESCRIPTOR + struct.pack("<IQQ" if is_zip64 else "<III", crc, size, size)
        self._position += self._write(descriptor)
        return crc

    def _header(self, name: bytes, flags: int, crc: int, size: int, extra: bytes) -> bytes:
        version = _ZIP64_VERSION if extra else _VERSION
        extra += _PADDINGS[-(self._position + _FIXED_BYTES + len(name) + len(extra)) % _ALIGNMENT]
        fixed = _HEADER.pack(LOCAL, version, flags, _FIRST_DAY, crc, size, size, len(name), len(extra))
        return fixed + name + extra

"""The records of a zip, as storages that check their CRC while they are read. torch itself never does."""

import struct
import zlib
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from ckptcompat.core import limits
from ckptcompat.core.errors import UnreadableError, damaged
from ckptcompat.core.storage import CHUNK_BYTES
from ckptcompat.core.tree import Storage
from ckptcompat.files.byte_source import HEAD_BYTES, ByteSource
from ckptcompat.files.checksum import crc32
from ckptcompat.files.zip import piecewise
from ckptcompat.files.zip.directory import LOCAL, read_directory

if TYPE_CHECKING:
    from ckptcompat.files.zip.spill import Spill

# Of a local header, the signature and the lengths of the name and the extra field.
_HEADER = struct.Struct("<4s22xHH")
_HEADER_BYTES = _HEADER.size
_ENCRYPTED = 1
_METHODS = _STORED, _DEFLATED = 0, 8
# A small record is read at one go with its header, whose extra field is seldom longer than this.
_SMALL, _USUAL_EXTRA = 4096, 128
_BLOCK = 8192
# A compressed record is read whole for each part of it. After so many, it is unpacked for good.
_PARTS_BEFORE_UNPACKING = 4


class ZipArchive:
    def __init__(self, source: ByteSource, outer_size: int) -> None:
        body = _Body(source)
        self.members = read_directory(source, partial(ZipRecord, body))
        limits.check_unpacking(outer_size, 0, sum([record.nbytes for record in self.members.values()]))
        # torch.serialization.set_crc32_options(False) writes zero for every CRC.
        body.has_crcs = any(record.crc for record in self.members.values())
        # All but the storages, which torch numbers. There can be thousands of those.
        self.named = [name for name in self.members if not name[-1:].isdigit()]

    def record(self, name: str) -> "ZipRecord":
        if not (record := self.members.get(name)):
            raise damaged(f"its zip lacks the record {name}")
        if record.flags & _ENCRYPTED or record.method not in _METHODS:
            raise UnreadableError(
                f"the zip record {name} is encrypted or has a compression that torch does not use",
                "Unpack the zip and pack it again without either.",
            )
        return record

    def read(self, name: str, limit: int) -> bytes:
        record = self.record(name)
        if record.nbytes > limit:
            raise limits.exceeded(f"bytes in the record {name}", limit)
        return b"".join(record.chunks())


class _Body:
    """What the records of one zip share."""

    def __init__(self, source: ByteSource) -> None:
        self.source, self.has_crcs = source, True
        self._block_start, self._block = 0, b""
        self._parts_read: dict[bytes, int] = {}
        self._unpacked: dict[bytes, ByteSource] = {}
        self._spill: Spill | None = None

    def unpacked(self, record: "ZipRecord") -> ByteSource | None:
        """A compressed record's data, once enough parts of it have been asked for."""
        name = record.raw_name
        self._parts_read[name] = count = self._parts_read.get(name, 0) + 1
        if count == _PARTS_BEFORE_UNPACKING + 1:
            from ckptcompat.files.zip.spill import Spill

            with suppress(OSError):  # Without room for it, reading is only slower.
                self._spill = self._spill or Spill()
                self._unpacked[name] = self._spill.add(record.chunks())
        return self._unpacked.get(name)

    def read_ahead(self, offset: int, length: int) -> tuple[bytes, int]:
        """A block that holds the range, as far as the file does, and where in it the range starts.

        Small records lie side by side, so one read serves many.
        """
        start = offset - self._block_start
        if start < 0 or start + length > len(self._block):
            block = self.source.read_at(offset, min(max(length, _BLOCK), self.source.size - offset))
            self._block_start, self._block, start = offset, block, 0
        return self._block, start


@dataclass(eq=False, slots=True)
class ZipRecord(Storage):
    """One file of a zip."""

    body: _Body
    raw_name: bytes
    flags: int
    method: int
    crc: int
    stored_size: int
    nbytes: int
    offset: int
    owner: str = ""
    _is_checked: bool = False

    @property
    def is_compressed(self) -> bool:
        return self.method != _STORED

    def head(self) -> bytes:
        if not self.is_compressed:
            return self._stored().head()
        try:
            return zlib.decompressobj(-zlib.MAX_WBITS).decompress(self._stored().head(), HEAD_BYTES)
        except zlib.error as error:
            raise damaged(f"{self._name} cannot be decompressed") from error

    def chunks(self) -> Iterator[bytes]:
        if self.nbytes <= _SMALL and self.method == _STORED:
            block, start, _ = self._locate(_USUAL_EXTRA + self.nbytes)
            data = block[start : start + self.nbytes]
            if len(data) == self.nbytes and crc32(data) == self.crc:
                return iter((data,))
        return self._checked_chunks()

    def read_into(self, buffer: memoryview) -> None:
        if self.is_compressed or self.nbytes <= _SMALL:
            Storage.read_into(self, buffer)
            return
        crc = 0
        with closing(self._stored().read_into(buffer)) as pieces:
            for piece in pieces:
                crc = crc32(piece, crc)
        self._require(crc)

    def check(self) -> None:
        if not self._is_checked:
            Storage.check(self)  # `super()` does not work in a dataclass with slots.

    def trust(self) -> None:
        self._is_checked = True

    def check_header(self) -> None:
        self._locate(0)

    def part(self, start: int, length: int) -> Iterator[bytes]:
        if self.is_compressed and length < self.nbytes and (unpacked := self.body.unpacked(self)):
            return unpacked.window(start, length).chunks()
        if not self.is_compressed and (self._is_checked or not self.body.has_crcs):
            return self._stored().window(start, length).chunks()
        if self.is_compressed or length == self.nbytes or (ledgers := piecewise.ledgers()) is None:
            # The CRC covers the whole record, so the first part to be read pays for checking all of it.
            return Storage.part(self, start, length)
        if self not in ledgers:
            ledgers[self] = piecewise.Ledger(self._stored(), self._require)
        return ledgers[self].part(start, length)

    @property
    def _name(self) -> str:
        name = self.raw_name.decode(errors="replace")
        return f"the data of {self.owner}" if self.owner else f"the record {name}"

    def _checked_chunks(self) -> Iterator[bytes]:
        chunks, crc = self._stored().chunks(), 0
        for chunk in _inflate(chunks, self.nbytes, self._name) if self.is_compressed else chunks:
            crc = crc32(chunk, crc)
            yield chunk
        self._require(crc)

    def _require(self, crc: int) -> None:
        if self.body.has_crcs and crc != self.crc:
            raise damaged(f"{self._name} fails its CRC check")
        self._is_checked = True

    def _stored(self) -> ByteSource:
        return self.body.source.window(self._locate(0)[2], self.stored_size)

    def _locate(self, more: int) -> tuple[bytes, int, int]:
        """A block with the header and `more` bytes, and where the data starts in it and in the file."""
        length = _HEADER_BYTES + len(self.raw_name)
        if self.offset + length > self.body.source.size:
            raise damaged(f"{self._name} lies outside the file")
        block, start = self.body.read_ahead(self.offset, length + more)
        signature, name_length, extra = _HEADER.unpack_from(block, start)
        start += _HEADER_BYTES
        # No CRC covers the directory, so a damaged name shows only against its second copy.
        is_named = name_length == len(self.raw_name) and block[start : start + name_length] == self.raw_name
        is_sized = self.stored_size == self.nbytes or self.is_compressed
        if not (signature == LOCAL and is_named and is_sized):
            raise damaged(f"{self._name} has no valid header")
        return block, start + name_length + extra, self.offset + length + extra


def peek(storage: Storage, start: int, length: int) -> bytes:
    """A few bytes, without checking the whole record for their sake. They may be damaged."""
    if isinstance(storage, ZipRecord) and not storage.is_compressed:
        return storage._stored().read_at(start, length)
    return b"".join(storage.part(start, length))


def _inflate(chunks: Iterator[bytes], nbytes: int, what: str) -> Iterator[bytes]:
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    try:
        for chunk in chunks:
            while not inflater.eof and (piece := inflater.decompress(chunk, CHUNK_BYTES)):
                chunk, nbytes = inflater.unconsumed_tail, nbytes - len(piece)
                if nbytes < 0:
                    raise damaged(f"{what} is longer than its header says")
                yield piece
    except zlib.error as error:
        raise damaged(f"{what} cannot be decompressed") from error
    if nbytes:
        raise damaged(f"{what} is shorter than its header says")

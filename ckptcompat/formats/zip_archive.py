"""The records of a zip, as storages that check their CRC while they are read. torch itself never does."""

import struct
import zlib
from collections.abc import Iterator

from ckptcompat.errors import UnreadableError, damaged
from ckptcompat.formats import limits
from ckptcompat.formats.checksum import crc32
from ckptcompat.formats.source import CHUNK_BYTES, ByteSource
from ckptcompat.formats.zip_directory import END, LOCAL, Member, read_directory
from ckptcompat.tree import Storage

# Of a local header, the signature and the lengths of the name and the extra field.
_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED = 1
_STORED, _DEFLATED = 0, 8
# A small record is read at one go with its header, whose extra field is seldom longer than this.
_SMALL, _USUAL_EXTRA = 4096, 128
_BLOCK = 8192


def recognises(head: bytes) -> bool:
    return head.startswith((LOCAL[0], END[0]))


class ZipArchive:
    def __init__(self, source: ByteSource, outer_size: int) -> None:
        self.source, self.members = source, read_directory(source)
        limits.check_expansion(outer_size, sum(member.size for member in self.members.values()))
        # torch.serialization.set_crc32_options(False) writes zero for every CRC.
        self.has_crcs = any(member.crc for member in self.members.values())
        self._block_start, self._block = 0, b""

    def read_ahead(self, offset: int, length: int) -> bytes:
        """Short only at the end of the file. Small records lie side by side, so one read serves many."""
        start = offset - self._block_start
        if start < 0 or start + length > len(self._block):
            block = self.source.read_at(offset, min(max(length, _BLOCK), self.source.size - offset))
            self._block_start, self._block, start = offset, block, 0
        return self._block[start : start + length]

    def storage(self, name: str) -> "ZipRecord":
        member = self.members[name]
        if member.flags & _ENCRYPTED or member.method not in (_STORED, _DEFLATED):
            raise UnreadableError(
                f"the zip record {name} is encrypted or has a compression that torch does not use",
                "Unpack the zip and pack it again without either.",
            )
        return ZipRecord(self, member)

    def read(self, name: str, limit: int) -> bytes:
        record = self.storage(name)
        if record.nbytes > limit:
            raise limits.exceeded(f"bytes in the record {name}", limit)
        return b"".join(record.chunks())


class ZipRecord(Storage):
    def __init__(self, archive: ZipArchive, member: Member) -> None:
        self.archive, self.member, self.nbytes = archive, member, member.size
        self.is_compressed = member.method != _STORED
        self._is_checked = not archive.has_crcs

    def head(self) -> bytes:
        if not self.is_compressed:
            return self._stored().head()
        try:
            return zlib.decompressobj(-zlib.MAX_WBITS).decompress(self._stored().head(), 2048)
        except zlib.error as error:
            raise damaged(f"{self._name} cannot be decompressed") from error

    def chunks(self) -> Iterator[bytes]:
        if self.nbytes <= _SMALL and not self.is_compressed:
            start, read = self._header(_USUAL_EXTRA + self.nbytes)
            data = read[start : start + self.nbytes]
            if len(data) == self.nbytes and crc32(data) == self.member.crc:
                return iter((data,))
        return self._checked_chunks()

    def check(self) -> None:
        if not (self.archive.has_crcs and self._is_checked):
            super().check()

    def part(self, start: int, length: int) -> Iterator[bytes]:
        # The CRC covers the whole record, so the first part to be read pays for checking all of it.
        if self.is_compressed or not self._is_checked:
            return super().part(start, length)
        return self._stored().window(start, length).chunks()

    @property
    def _name(self) -> str:
        return (
            f"the data of {self.owner}"
            if self.owner
            else f"the record {self.member.raw_name.decode(errors='replace')}"
        )

    def _checked_chunks(self) -> Iterator[bytes]:
        chunks, crc = self._stored().chunks(), 0
        for chunk in _inflate(chunks, self.nbytes, self._name) if self.is_compressed else chunks:
            crc = crc32(chunk, crc)
            yield chunk
        if self.archive.has_crcs and crc != self.member.crc:
            raise damaged(f"{self._name} fails its CRC check")
        self._is_checked = True

    def _stored(self) -> ByteSource:
        return self.archive.source.window(self.member.offset + self._header(0)[0], self.member.stored_size)

    def _header(self, more: int) -> tuple[int, bytes]:
        """The header's length, and the bytes from its start to `more` beyond its name."""
        source, member = self.archive.source, self.member
        name_end = _HEADER.size + len(member.raw_name)
        if member.offset > source.size - name_end:
            raise damaged(f"{self._name} lies outside the file")
        read = self.archive.read_ahead(member.offset, name_end + more)
        signature, name_length, extra_length = _HEADER.unpack_from(read)
        # No CRC covers the directory, so a damaged name shows only against its second copy.
        is_named = read[_HEADER.size : name_end] == member.raw_name and name_length == len(member.raw_name)
        if not (
            signature == LOCAL[0] and is_named and (self.is_compressed or member.stored_size == self.nbytes)
        ):
            raise damaged(f"{self._name} has no valid header")
        return name_end + extra_length, read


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

"""The records of a zip, as storages that check their CRC while they are read. torch itself never does."""

import struct
import zipfile
import zlib
from collections.abc import Iterator

from ckptcompat.errors import UnreadableError, damaged, truncated
from ckptcompat.formats import limits
from ckptcompat.formats.source import CHUNK_BYTES, ByteSource, with_crc_check
from ckptcompat.tree import Storage

SIGNATURE = b"PK\x03\x04"
LOCAL_HEADER = struct.Struct("<4s22xHH")
_END_SIGNATURE = b"PK\x05\x06"
_ENCRYPTED = 1
_ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    NotImplementedError,
    OSError,
    OverflowError,
    ValueError,
)


def recognises(head: bytes) -> bool:
    return head.startswith((SIGNATURE, _END_SIGNATURE))


class ZipArchive:
    def __init__(self, source: ByteSource, outer_size: int) -> None:
        self.source = source
        try:
            listed = zipfile.ZipFile(source.stream()).infolist()
        except _ZIP_ERRORS as error:
            tail = min(source.size, 1 << 16)
            if _END_SIGNATURE not in source.read_at(source.size - tail, tail)[:-18]:
                raise truncated("the directory at the end of its zip is missing") from error
            raise damaged("the directory of its zip cannot be read") from error
        members = [info for info in listed if not info.filename.endswith("/")]
        self.members = {info.filename: info for info in members}
        if len(self.members) != len(members):
            raise damaged("its zip has two records of one name")
        if members and min(info.header_offset for info in listed) != 0:
            # `zipfile` finds the last of several zips in a row, and would pass it off as the whole file.
            raise damaged("its zip directory describes only the end of the file")
        limits.check_expansion(outer_size, sum(info.file_size for info in members))
        # torch.serialization.set_crc32_options(False) writes zero for every CRC.
        self.has_crcs = any(info.CRC for info in members)

    def storage(self, name: str) -> "ZipRecord":
        info = self.members[name]
        if info.flag_bits & _ENCRYPTED or info.compress_type not in (
            zipfile.ZIP_STORED,
            zipfile.ZIP_DEFLATED,
        ):
            raise UnreadableError(
                f"the zip record {name} is encrypted or has a compression that torch does not use",
                "Unpack the zip and pack it again without either.",
            )
        return ZipRecord(self, info)

    def read(self, name: str, limit: int) -> bytes:
        record = self.storage(name)
        if record.nbytes > limit:
            raise limits.exceeded(f"bytes in the record {name}", limit)
        return b"".join(record.chunks())


class ZipRecord(Storage):
    def __init__(self, archive: ZipArchive, info: zipfile.ZipInfo) -> None:
        self.archive, self.info, self.nbytes = archive, info, info.file_size
        self._is_checked = not archive.has_crcs

    @property
    def is_compressed(self) -> bool:
        return self.info.compress_type != zipfile.ZIP_STORED

    def head(self) -> bytes:
        if not self.is_compressed:
            return self._stored().head()
        try:
            return zlib.decompressobj(-zlib.MAX_WBITS).decompress(self._stored().head(), 2048)
        except zlib.error as error:
            raise damaged(f"{self._name} cannot be decompressed") from error

    def chunks(self) -> Iterator[bytes]:
        chunks = self._stored().chunks()
        if self.is_compressed:
            chunks = _inflate(chunks, self.nbytes, self._name)
        yield from with_crc_check(chunks, self.info.CRC, self._name) if self.archive.has_crcs else chunks
        self._is_checked = True

    def part(self, start: int, length: int) -> Iterator[bytes]:
        # The CRC covers the whole record, so the first part to be read pays for checking all of it.
        if self.is_compressed or not self._is_checked:
            return super().part(start, length)
        return self._stored().window(start, length).chunks()

    @property
    def _name(self) -> str:
        return f"the data of {self.owner}" if self.owner else f"the record {self.info.filename}"

    def _stored(self) -> ByteSource:
        source, offset = self.archive.source, self.info.header_offset
        if not 0 <= offset <= source.size - LOCAL_HEADER.size:
            raise damaged(f"{self._name} lies outside the file")
        signature, name_length, extra_length = LOCAL_HEADER.unpack(source.read_at(offset, LOCAL_HEADER.size))
        # No CRC covers the directory, so a damaged name shows only against its second copy.
        name = source.read_at(offset + LOCAL_HEADER.size, name_length)
        is_named = self.info.orig_filename in (name.decode(errors="replace"), name.decode("cp437"))
        is_sized = self.is_compressed or self.info.compress_size == self.nbytes
        if not (signature == SIGNATURE and is_named and is_sized):
            raise damaged(f"{self._name} has no valid header")
        return source.window(offset + LOCAL_HEADER.size + name_length + extra_length, self.info.compress_size)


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

"""The records of a zip, as storages that check their CRC while they are read. torch itself never does."""

import struct
import zipfile
import zlib
from collections.abc import Iterator

from ckptcompat.errors import UnreadableError, damaged, truncated
from ckptcompat.formats import limits
from ckptcompat.formats.source import CHUNK_BYTES, ByteSource, reading, with_crc_check
from ckptcompat.tree import Storage

SIGNATURE = b"PK\x03\x04"
LOCAL_HEADER = struct.Struct("<4s22xHH")
_END_SIGNATURE = b"PK\x05\x06"
_ENCRYPTED = 1
_ZIP_ERRORS = zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, OverflowError, ValueError


class ZipArchive:
    def __init__(self, source: ByteSource) -> None:
        self.source = source
        try:
            with reading():
                self.zip = zipfile.ZipFile(source.file)
        except _ZIP_ERRORS as error:
            tail = min(source.size, 1 << 16)
            if _END_SIGNATURE not in source.read_at(source.size - tail, tail)[:-18]:
                raise truncated("the directory at the end of its zip is missing") from error
            raise damaged("the directory of its zip cannot be read") from error
        members = [info for info in self.zip.infolist() if not info.filename.endswith("/")]
        self.members = {info.filename: info for info in members}
        if len(self.members) != len(members):
            raise damaged("its zip has two records of one name")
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

    @property
    def is_compressed(self) -> bool:
        return self.info.compress_type != zipfile.ZIP_STORED

    def chunks(self) -> Iterator[bytes]:
        what = f"the data of {self.owner}" if self.owner else f"the record {self.info.filename}"
        source, offset = self.archive.source, self.info.header_offset
        if not 0 <= offset <= source.size - LOCAL_HEADER.size:
            raise damaged(f"{what} lies outside the file")
        signature, name_length, extra_length = LOCAL_HEADER.unpack(source.read_at(offset, LOCAL_HEADER.size))
        if signature != SIGNATURE or not (self.is_compressed or self.info.compress_size == self.nbytes):
            raise damaged(f"{what} has no valid header")
        chunks = source.chunks(
            offset + LOCAL_HEADER.size + name_length + extra_length, self.info.compress_size
        )
        if self.is_compressed:
            chunks = _inflate(chunks, self.nbytes, what)
        return with_crc_check(chunks, self.info.CRC, what) if self.archive.has_crcs else chunks


def _inflate(chunks: Iterator[bytes], nbytes: int, what: str) -> Iterator[bytes]:
    """Yield exactly `nbytes`, in chunks of full size, so that no element is split between two."""
    inflater, ready = zlib.decompressobj(-zlib.MAX_WBITS), b""
    try:
        for chunk in chunks:
            while piece := inflater.decompress(chunk, CHUNK_BYTES - len(ready)):
                chunk, ready, nbytes = inflater.unconsumed_tail, ready + piece, nbytes - len(piece)
                if nbytes < 0:
                    raise damaged(f"{what} is longer than its header says")
                if len(ready) == CHUNK_BYTES:
                    yield ready
                    ready = b""
    except zlib.error as error:
        raise damaged(f"{what} cannot be decompressed") from error
    if nbytes:
        raise damaged(f"{what} is shorter than its header says")
    yield ready

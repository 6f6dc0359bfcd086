"""What a file may be packed in: a zip, a tar, gzip, bz2, xz, lzma or zlib."""

import bz2
import gzip
import lzma
import re
import tarfile
import zlib
from collections.abc import Iterator
from typing import Any

from ckptcompat.core import limits
from ckptcompat.core.errors import damaged, truncated
from ckptcompat.core.storage import CHUNK_BYTES
from ckptcompat.files.byte_source import ByteSource

_SIGNATURE = re.compile(
    rb"(?s)(?P<zip>PK\x03\x04|PK\x05\x06)|(?P<tar>.{257}ustar)"
    rb"|(?P<gzip>\x1f\x8b)|(?P<bz2>BZh[1-9])|(?P<xz>\xfd7zXZ\0)"
    rb"|(?P<lzma>\x5d\0\0)|(?P<zlib>\x78[\x01\x5e\x9c\xda])"
)
_OPENERS: dict[str, Any] = {"gzip": gzip.open, "bz2": bz2.open, "xz": lzma.open, "lzma": lzma.open}
_LONGEST_TAR_HEADER = 1 << 16


def kind_of(head: bytes) -> str | None:
    """Which of these a file is, by its first bytes."""
    kind = found.lastgroup if (found := _SIGNATURE.match(head)) else None
    if kind == "zlib":  # Its two bytes are too easily met by chance.
        try:
            zlib.decompressobj().decompress(head, len(head))
        except zlib.error:
            return None
    return kind


def decompress(source: ByteSource, kind: str, outer_size: int) -> Iterator[bytes]:
    """Yield the content. The limit follows `outer_size`, the size on disk, so layers do not multiply it."""
    total = 0
    try:
        for chunk in _inflated(source) if kind == "zlib" else _opened(source, kind):
            limits.check_unpacking(outer_size, total, len(chunk))
            total += len(chunk)
            yield chunk
    except EOFError:
        raise truncated(f"its {kind} stream stops after {total:,} or more bytes") from None
    except (MemoryError, OSError, lzma.LZMAError, zlib.error) as error:
        raise damaged(f"its {kind} stream cannot be decompressed") from error


def _opened(source: ByteSource, kind: str) -> Iterator[bytes]:
    with _OPENERS[kind](source.stream()) as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def _inflated(source: ByteSource) -> Iterator[bytes]:
    inflater = zlib.decompressobj()
    for chunk in source.chunks():
        while piece := inflater.decompress(chunk, CHUNK_BYTES):
            chunk = inflater.unconsumed_tail
            yield piece
        if inflater.unused_data:
            raise zlib.error
    if not inflater.eof:
        raise EOFError


def tar_members(source: ByteSource) -> dict[str, ByteSource]:
    """The files of a tar. They are read in place, so their names never reach the file system."""
    found: dict[str, ByteSource] = {}
    position = 0
    try:
        with tarfile.open(fileobj=source.stream(), mode="r:", tarinfo=_BoundedInfo) as archive:
            for number, member in enumerate(archive):
                if number == limits.ARCHIVE_MEMBERS:
                    raise limits.exceeded("members in an archive", limits.ARCHIVE_MEMBERS)
                if member.size < 0 or member.offset < position or (member.isreg() and member.name in found):
                    raise tarfile.HeaderError
                position = member.offset_data
                if member.isreg() and not member.issparse():
                    found[member.name] = source.window(position, member.size)
    except (tarfile.TarError, IndexError, OSError, OverflowError, RecursionError, ValueError) as error:
        # `tarfile` has one exception for both faults.
        ends_early = any(word in str(error) for word in ("end of", "empty", "truncated"))
        if ends_early or source.size % tarfile.BLOCKSIZE:
            raise truncated("its tar ends in the middle of a member") from error
        raise damaged("its tar has a malformed header") from error
    return found


class _BoundedInfo(tarfile.TarInfo):
    """Refuses an oversized extended header, which `tarfile` would read whole."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        if self.type in b"xgXLK" and not 0 <= self.size <= _LONGEST_TAR_HEADER:
            raise tarfile.ReadError("oversized header")
        member: tarfile.TarInfo = super()._proc_member(archive)  # type: ignore[misc]
        return member

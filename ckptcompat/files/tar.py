"""The members of a tar. They are read in place, so their names never reach the file system."""

import tarfile

from ckptcompat.core import limits
from ckptcompat.core.errors import damaged, truncated
from ckptcompat.files.byte_source import ByteSource

_LONGEST_HEADER = 1 << 16


def members(source: ByteSource) -> dict[str, ByteSource]:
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
        if source.size % tarfile.BLOCKSIZE or any(
            word in str(error) for word in ("end of", "empty", "truncated")
        ):
            raise truncated("its tar ends in the middle of a member") from error
        raise damaged("its tar has a malformed header") from error
    return found


class _BoundedInfo(tarfile.TarInfo):
    """`tarfile` reads an extended header whole, whatever size it claims."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        if self.type in b"xgXLK" and not 0 <= self.size <= _LONGEST_HEADER:
            raise tarfile.ReadError("oversized header")
        member: tarfile.TarInfo = super()._proc_member(archive)  # type: ignore[misc]
        return member

"""gzip, bz2 and xz around a checkpoint."""

import re
import zlib
from collections.abc import Iterator
from typing import Any

from ckptcompat.core import limits
from ckptcompat.core.errors import damaged, truncated
from ckptcompat.core.storage import CHUNK_BYTES
from ckptcompat.files.byte_source import ByteSource

_SIGNATURES = {"gzip": rb"\x1f\x8b", "bz2": rb"BZh[1-9]", "xz": rb"\xfd7zXZ\0"}


def kind_of(head: bytes) -> str | None:
    return next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, head)), None)


def decompress(source: ByteSource, kind: str, outer_size: int) -> Iterator[bytes]:
    """`outer_size` is that of the file on disk, so that layers of compression do not multiply the limit."""
    import bz2
    import gzip
    import lzma

    openers: dict[str, Any] = {"gzip": gzip.open, "bz2": bz2.open, "xz": lzma.open}
    total = 0
    try:
        with openers[kind](source.stream()) as file:
            while chunk := file.read(CHUNK_BYTES):
                total += len(chunk)
                limits.check_expansion(outer_size, total)
                yield chunk
    except EOFError:
        raise truncated(f"its {kind} stream stops after {total:,} or more bytes") from None
    except (MemoryError, OSError, lzma.LZMAError, zlib.error) as error:
        raise damaged(f"its {kind} stream cannot be decompressed") from error

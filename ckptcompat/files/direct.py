"""Reads a long range of a file straight into its final place, in a few threads."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from ckptcompat.core.errors import UnreadableError, truncated

_PIECE_BYTES = 2 << 20
_THREADS = 4


def read_pieces(descriptor: int, start: int, buffer: memoryview) -> Iterator[memoryview]:
    """Yield the pieces of `buffer` in order. The caller can checksum one while the next ones are read."""

    def read(offset: int) -> memoryview:
        rest = piece = buffer[offset : offset + _PIECE_BYTES]
        while rest:
            try:
                length = os.preadv(descriptor, [rest], start + offset + len(piece) - len(rest))
            except OSError as error:
                raise UnreadableError(f"cannot read it: {error.strerror}", "Check the disk.") from error
            if not length:
                raise truncated("it shrank while it was being read")
            rest = rest[length:]
        return piece

    offsets = range(0, len(buffer), _PIECE_BYTES)
    if len(offsets) < _THREADS:
        yield from map(read, offsets)
        return
    # It is left only when every thread is done, so none writes to memory that has been freed.
    with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as pool:
        yield from pool.map(read, offsets)

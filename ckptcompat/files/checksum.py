"""CRC-32. zlib-ng gives the same values as zlib, and measured nine times as fast."""

from collections.abc import Callable

# The CRC of two runs of bytes end to end, from the CRC of each and the length of the second.
crc32_combine: Callable[[int, int, int], int] | None

try:
    from zlib_ng.zlib_ng import crc32, crc32_combine
except ImportError:  # A platform for which it has no wheel.
    from zlib import crc32

    crc32_combine = None

__all__ = ["crc32", "crc32_combine"]

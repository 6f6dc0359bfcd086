"""Checks a record's CRC from the parts that are read anyway, in whatever order they come.

Otherwise the first part pays for reading the whole record, and a flat buffer is read twice.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ckptcompat.core.errors import IncompatibleError
from ckptcompat.core.tree import Storage
from ckptcompat.files.byte_source import ByteSource
from ckptcompat.files.checksum import crc32, crc32_combine


class Ledger:
    """The CRCs of the stretches of one record that have been read."""

    def __init__(self, data: ByteSource, require: Callable[[int], None]) -> None:
        self._data, self._require = data, require
        # The start and the CRC of each, by its end. A part that follows one lengthens it.
        self._stretches: dict[int, tuple[int, int]] = {}

    def part(self, start: int, length: int) -> Iterator[bytes]:
        first, crc = self._stretches.pop(start, (start, 0))
        for chunk in self._data.window(start, length).chunks():
            crc = crc32(chunk, crc)
            yield chunk
        self._stretches[start + length] = first, crc

    def settle(self) -> None:
        """Read what no stretch covers, and raise if the whole is damaged."""
        assert crc32_combine is not None
        position = whole = 0
        stretches = sorted((start, end, crc) for end, (start, crc) in self._stretches.items())
        for start, end, crc in (*stretches, (self._data.size, self._data.size, 0)):
            if start >= position:  # What overlaps an earlier one is read again as part of a gap.
                for chunk in self._data.window(position, start - position).chunks():
                    whole = crc32(chunk, whole)
                position, whole = end, crc32_combine(whole, crc, end - start)
        self._require(whole)


_ledgers: ContextVar[dict[Storage, Ledger] | None] = ContextVar("ledgers", default=None)


def ledgers() -> dict[Storage, Ledger] | None:
    """Those of the enclosing `checked_at_the_end`, if there is one."""
    return _ledgers.get()


@contextmanager
def checked_at_the_end() -> Iterator[None]:
    """For a block whose work is thrown away if it raises: damage in a part may show only when it ends."""
    opened: dict[Storage, Ledger] = {}
    token = _ledgers.set(opened if crc32_combine is not None else None)
    try:
        yield
    except IncompatibleError:  # Damage may be why a value overflows.
        _settle(opened)
        raise
    else:
        _settle(opened)
    finally:
        _ledgers.reset(token)


def _settle(opened: dict[Storage, Ledger]) -> None:
    for ledger in opened.values():
        ledger.settle()

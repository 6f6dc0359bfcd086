"""Counts what a file has used of the limits, so that the checkpoints inside it share them.

The pickles of one checkpoint, such as its shards, each have the limits to themselves.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class Tally:
    def __init__(self) -> None:
        self.used: defaultdict[str, int] = defaultdict(int)
        # The size of the file on disk, by which limits grow.
        self.stored = 0
        # Once set, whatever is read gets only what is left.
        self.is_shared = False

    def taken(self, what: str) -> int:
        """How much of a limit is gone for a reader that starts now."""
        return self.used[what] if self.is_shared else 0


_current: ContextVar[Tally | None] = ContextVar("tally", default=None)


@contextmanager
def counting() -> Iterator[None]:
    token = _current.set(Tally())
    try:
        yield
    finally:
        _current.reset(token)


def current() -> Tally:
    return _current.get() or Tally()

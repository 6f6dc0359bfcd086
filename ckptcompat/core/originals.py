"""Remembers what the plain values of a tree were in the file, since live objects need them so."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple


class Original(NamedTuple):
    # It is kept so that its id cannot be used again.
    value: Any
    # The pickle's record, or the caller's own object, and how a part of a record becomes a tree.
    record: Any
    convert: Callable[[Any], Any] | None


class _Int(int):
    __slots__ = ()


class _Text(str):
    __slots__ = ()


class Originals(dict[int, Original]):
    """By the id of the plain value, which stays with it wherever rules move it."""

    def remember(self, value: Any, record: Any, convert: Callable[[Any], Any] | None = None) -> Any:
        """Return the value to put into the tree. Python shares small numbers and short strings."""
        if isinstance(value, int | str):
            value = _Int(value) if isinstance(value, int) else _Text(value)
        if not isinstance(value, bytes) and value != ():
            self.setdefault(id(value), Original(value, record, convert))
        return value


_current: ContextVar[Originals | None] = ContextVar("originals", default=None)


@contextmanager
def remembered() -> Iterator[Originals]:
    """Have every reader remember meanwhile, also those of shards and of pickles inside other containers."""
    token = _current.set(originals := Originals())
    try:
        yield originals
    finally:
        _current.reset(token)


@contextmanager
def forgotten() -> Iterator[None]:
    """Remember nothing meanwhile. What is remembered keeps all the records of its pickle in memory."""
    token = _current.set(None)
    try:
        yield
    finally:
        _current.reset(token)


def wanted() -> Originals | None:
    return _current.get()

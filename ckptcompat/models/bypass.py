"""Lets ckptcompat's own calls of `load_state_dict` reach torch while `patch_torch` is in force."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_bypassed = ContextVar("is_bypassed", default=False)


@contextmanager
def unpatched() -> Iterator[None]:
    token = _is_bypassed.set(True)
    try:
        yield
    finally:
        _is_bypassed.reset(token)


def is_bypassed() -> bool:
    return _is_bypassed.get()

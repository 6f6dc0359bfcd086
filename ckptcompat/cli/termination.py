"""Ctrl-C, and SIGTERM, with which a scheduler or a CI service cancels a command."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType


def unwinding_on_sigterm() -> AbstractContextManager[None]:
    """Exit by an exception, so that the command ends its processes and removes its temporary files."""
    return _handling_sigterm(lambda number, _: sys.exit(128 + number))


@contextmanager
def exiting_on_ctrl_c() -> Iterator[None]:
    """Exit as typer does, also before it has started."""
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def sigterm_as_ctrl_c() -> AbstractContextManager[None]:
    """Raise KeyboardInterrupt, on which a zoo still reports what it has finished."""
    return _handling_sigterm(signal.default_int_handler)


@contextmanager
def _handling_sigterm(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)

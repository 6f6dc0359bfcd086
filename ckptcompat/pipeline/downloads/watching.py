"""Lets a front end show every download of a call, with the file's name."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ckptcompat.formats.output.write import Progress
from ckptcompat.pipeline.downloads.transfer import Watcher

_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watched_by(watcher: Watcher) -> Iterator[None]:
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def watcher_for(progress: Progress | None) -> Watcher:
    return _watcher.get() or (lambda _, done, total: progress and done and progress(done, total or done))

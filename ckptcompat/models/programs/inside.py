"""Applies the patch within a program's own process. Like `patching.patch`, it imports little at first."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import TracebackType

from ckptcompat.core.options.flags import as_flags
from ckptcompat.core.reports import Change
from ckptcompat.core.text import printable
from ckptcompat.models.patching import patch
from ckptcompat.models.patching.request import Patch

_PACKAGE = Path(__file__).parents[2]
# A dataset may read a file for each sample.
_MOST_FILES = 5


def start(folder: str, classes: list[str], allow_empty_load: bool) -> None:
    notices = _Notices()

    @cache
    def finder() -> Callable[[str], type | None]:
        from ckptcompat.models.programs.classes import ProgramClasses

        return ProgramClasses(Path(folder), classes, notices.say).find

    patch.start(Patch(lambda name: finder()(name), allow_empty_load, notices.announce, as_flags))
    show = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        trace = _without_our_frames(trace)
        show(kind, error.with_traceback(trace), trace)

    sys.excepthook = excepthook


class _Notices:
    """Writes past the program's warning filters, and past any stream that it has put in place of stderr."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._files: dict[str, set[str]] = {}

    def announce(self, source: str, changes: Sequence[Change]) -> None:
        for text in map(str, changes):
            files = self._files.setdefault(text, set())
            if len(files) < _MOST_FILES or source in files:
                files.add(source)
                self.say(f"{source}: {text}")
            else:
                self.say(f"further files: {text}")

    def say(self, text: str) -> None:
        if text not in self._said and sys.__stderr__:
            self._said.add(text)
            with suppress(OSError, ValueError):  # It may be closed.
                sys.__stderr__.write(f"ckptcompat: {printable(text)}\n")
                sys.__stderr__.flush()


def _without_our_frames(trace: TracebackType | None) -> TracebackType | None:
    kept = []
    while trace:
        if not Path(trace.tb_frame.f_code.co_filename).is_relative_to(_PACKAGE):
            kept.append(trace)
        trace = trace.tb_next
    for each in reversed(kept):
        trace = TracebackType(trace, each.tb_frame, each.tb_lasti, each.tb_lineno)
    return trace

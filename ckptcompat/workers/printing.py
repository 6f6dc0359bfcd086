"""Shows what a model prints once, although it is built and run many times, in several processes.

A job marks in its output where a round begins. The caller drops the lines that an earlier round had, so
that text which repeats itself within one round, such as a table, stays whole.
"""

import os
import re
import sys
from contextlib import suppress

_MARK = "\x1e"
_PIECE = re.compile(f"([^\r\n{_MARK}]*)(\r\n|[\r\n{_MARK}])")
# A line is passed on unfinished beyond this length.
_LONGEST = 1 << 12

_marked_outputs: list[int] = []


def mark_rounds_in(descriptor: int) -> None:
    _marked_outputs[:] = [descriptor]


def begin_round() -> None:
    """Say that the model's code is about to be called anew. Outside a job, this does nothing."""
    for descriptor in _marked_outputs:
        with suppress(AttributeError, OSError, ValueError):  # The model's code may have closed either.
            sys.stderr.flush()
            os.write(descriptor, _MARK.encode())


class Repeats:
    """Filters one job's output. `earlier` has the hashes of the lines of all finished rounds."""

    def __init__(self, earlier: set[int]) -> None:
        self._earlier, self._round, self._unfinished = earlier, set[int](), ""

    def drop(self, text: str, *, is_last: bool = False) -> str:
        text = self._unfinished + text + (_MARK if is_last else "")
        end = max(map(text.rfind, f"\r\n{_MARK}")) + 1
        kept, self._unfinished = list[str](), text[end:]
        for line, ending in _PIECE.findall(text[:end]):
            if line or ending != _MARK:
                self._round.add(hash(line))
                if hash(line) not in self._earlier:
                    kept += line, ending.strip(_MARK)
            if ending == _MARK:
                self._earlier |= self._round
                self._round = set()
        if len(self._unfinished) > _LONGEST:
            kept.append(self._unfinished)
            self._unfinished = ""
        return "".join(kept)

"""Finds the line of the user's code that something happened in."""

import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import FrameType

_FRAME = re.compile(r'File "([^"\n]+)", line (\d+)')


@cache
def _folders() -> tuple[str, str, str]:
    spec = importlib.util.find_spec("torch")
    torch = Path(spec.origin if spec and spec.origin else __file__).parent
    return (
        f"{torch}{os.sep}",
        f"{Path(__file__).parents[1]}{os.sep}",
        # Not from `sysconfig`: this may be called while that is setting itself up.
        f"{Path(traceback.__file__).parent}{os.sep}",
    )


@cache
def is_torchs(file: str) -> bool:
    return file.startswith(_folders()[0])


@cache
def is_users(file: str) -> bool:
    torch, ours, standard = _folders()
    return not file.startswith((torch, ours, "<")) and ("-packages" in file or not file.startswith(standard))


@cache
def is_installed(file: str) -> bool:
    """Whether it lies in a folder that a package installer fills."""
    roots = (Path(entry) for entry in sys.path if entry and file.startswith(f"{entry}{os.sep}"))
    return any(root.name.endswith("-packages") or any(root.glob("*.dist-info")) for root in roots)


def of_caller() -> str | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else None


def of_error(error: BaseException) -> str | None:
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return _first(reversed(frames))


def in_dump(text: str) -> str | None:
    """In what `faulthandler` wrote, which has the innermost frame first."""
    return _first(_FRAME.findall(text))


def _first(frames: Iterable[tuple[str, int]]) -> str | None:
    return next((f"{file}:{line}" for file, line in frames if is_users(file)), None)

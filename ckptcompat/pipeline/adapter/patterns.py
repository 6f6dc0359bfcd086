"""Matches the regular expressions of a config against the names of layers, as PEFT does.

A crafted one can take years, and `re` cannot be interrupted. So another process does it, under a limit.
"""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import TypeVar

from ckptcompat.core import limits
from ckptcompat.core.errors import UnreadableError, damaged
from ckptcompat.core.text import describe_exception, shortened

_Value = TypeVar("_Value")
# Its watchdog ends it even if this process is killed first.
_MATCHER = r"""
import faulthandler, json, re, sys
patterns, names, seconds = json.load(sys.stdin)
faulthandler.dump_traceback_later(2 * seconds, exit=True)
found = [[] for _ in names]
for number, pattern in enumerate(patterns):
    try:
        match = re.compile(rf"(.*\.)?({pattern})$").match
    except Exception:
        found = pattern
        break
    for numbers, name in zip(found, names):
        if len(numbers) < 8 and match(name):
            numbers.append(number)
json.dump(found, sys.stdout)
"""


def values_for(names: Sequence[str], table: Mapping[str, _Value], option: str) -> list[list[_Value]]:
    """For each name, the values of the first few patterns that match it, in the table's order."""
    if not table:
        return [[] for _ in names]
    command, request = (
        [sys.executable, "-I", "-S", "-c", _MATCHER],
        json.dumps([[*table], names, limits.PATTERN_SECONDS]),
    )
    try:
        done = subprocess.run(
            command, input=request.encode(), capture_output=True, timeout=limits.PATTERN_SECONDS, check=True
        )
        found = json.loads(done.stdout)
    except subprocess.TimeoutExpired:
        raise limits.exceeded(f"seconds for matching its {option}", limits.PATTERN_SECONDS) from None
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        cause = f"cannot run Python to match its {option}: {describe_exception(error)[:100]}"
        raise UnreadableError(cause, "Check that sys.executable can be started.") from error
    if isinstance(found, str):
        raise damaged(f"{shortened(found)!r} in the adapter's {option} is no regular expression")
    values = list(table.values())
    return [
        [values[number] for number in numbers] or ([table[name]] if name in table else [])
        for name, numbers in zip(names, found, strict=True)
    ]

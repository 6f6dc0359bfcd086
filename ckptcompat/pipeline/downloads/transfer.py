"""What is to be fetched and what came of it, whoever serves the file."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

# Is given a file's name, the bytes that have come, and its size if the server has told it.
Watcher = Callable[[str, int, int | None], object]

TRANSIENT_STATUSES = 408, 425, 429, 500, 502, 503, 504
# The pause before each further attempt.
_PAUSES = 0.5, 2.0
# The longest that a server's Retry-After can make one.
_LONGEST_PAUSE = 60.0


@dataclass(frozen=True)
class Download:
    address: str
    sha256: str | None
    cache: Path
    is_offline: bool
    # How long the server may stay silent.
    timeout: float
    # Whether the address names a folder that PEFT saved.
    is_adapter: bool = False


@dataclass
class Fetched:
    path: str = ""
    # Why there is no path; or, with one, why the copy could not be compared with the server's.
    trouble: str = ""
    # The commit of a repository on the hub.
    revision: str | None = None
    # What may help, if there is no path.
    next_step: str = ""
    # The address of the folder in which the file lies, fit to be shown.
    folder: str = ""
    # The name of the repository or subfolder, if the address names that and no file.
    folder_name: str = ""


class Failure(Exception):
    def __init__(self, reason: str, next_step: str = "") -> None:
        super().__init__(reason)
        self.next_step = next_step


class Refused(Failure):
    """The server has answered, and has no such file for us."""


class OutOfReach(Failure):
    """Another attempt may succeed."""

    def __init__(self, reason: str, retry_after: float = 0) -> None:
        super().__init__(reason, "Check the network and any proxy, and try again.")
        self.retry_after = retry_after


def patiently(attempt: Callable[[], T]) -> T:
    for pause in _PAUSES:
        try:
            return attempt()
        except OutOfReach as failure:
            time.sleep(min(max(pause, failure.retry_after), _LONGEST_PAUSE))
    try:
        return attempt()
    except OutOfReach as failure:
        raise OutOfReach(f"{failure}, in {len(_PAUSES) + 1} attempts") from None


def retry_after(header: str) -> float:
    """The header holds seconds or a date. One that is missing or malformed asks for no pause."""
    from requests.adapters import Retry

    try:
        return Retry().parse_retry_after(header)
    except Exception:
        return 0

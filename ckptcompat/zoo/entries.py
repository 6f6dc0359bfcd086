"""The models of a zoo, and the choice of those that one run checks."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ckptcompat.engine.options import Choices
from ckptcompat.engine.tables import suggest
from ckptcompat.errors import UsageError
from ckptcompat.text import count
from ckptcompat.verification.request import DEFAULT_TIMEOUT, Request

_REMOTE = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)


@dataclass(frozen=True)
class Entry:
    """One model. Its paths are as the manifest gives them, and so are relative to `folder`."""

    name: str
    folder: Path
    checkpoint: str
    factory: str | None = None
    sha256: str | None = None
    reference: str | None = None
    select: str | None = None
    choices: Choices = field(default_factory=Choices)
    # The other arguments of `verify`.
    checks: Mapping[str, Any] = field(default_factory=dict)
    timeout: float = DEFAULT_TIMEOUT
    # In bytes.
    memory: int | None = None
    download_timeout: float = 30.0
    depends: tuple[str, ...] = ()

    def request(self) -> Request:
        assert self.factory is not None
        return Request(
            self.factory,
            self.checkpoint,
            select=self.select,
            choices=self.choices,
            reference=self.reference,
            timeout=self.timeout,
            **self.checks,
        )

    @property
    def gpus(self) -> int:
        """How many real GPUs it needs."""
        request = self.request() if self.factory else None
        return max(request.require_gpus, max(request.gpus, default=-1) + 1) if request else 0


def is_remote(location: str) -> bool:
    return _REMOTE.match(location) is not None


def shown(location: str) -> str:
    """A URL may carry a password or a signed query, and reports get published."""
    if not is_remote(location) or location.startswith("hf://"):
        return location
    parts = urlsplit(location)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def choose(names: Sequence[str], only: Sequence[str], shard: str | None) -> list[str]:
    """The names that contain or match one of `only`, dealt out in turn among the shards."""
    for pattern in only:
        if not any(_matches(name, pattern) for name in names):
            raise UsageError(f"-k {pattern!r} matches no model", _like(pattern, names))
    chosen = [name for name in names if not only or any(_matches(name, pattern) for pattern in only)]
    if shard is None:
        return chosen
    found = re.fullmatch(r"(\d+)/(\d+)", str(shard).strip())
    if not (found and 1 <= int(found[1]) <= int(found[2])):
        raise UsageError(f"--shard {shard!r} is not I/N", "Count from 1: three shards are 1/3, 2/3 and 3/3.")
    if int(found[1]) > len(chosen):
        cause = f"--shard {shard} would check nothing: there is a choice of {count(len(chosen), 'model')}"
        raise UsageError(cause, "Use fewer shards.")
    return chosen[int(found[1]) - 1 :: int(found[2])]


def _matches(name: str, pattern: str) -> bool:
    name, pattern = name.casefold(), pattern.casefold()
    return pattern in name or fnmatchcase(name, pattern)


def _like(pattern: str, names: Sequence[str]) -> str:
    advice = suggest(pattern, names)
    return advice if len(advice) < 200 else "--list prints the names."

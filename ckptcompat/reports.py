"""What the library returns, and what `--json` prints."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, is_dataclass
from enum import StrEnum
from typing import Any

import ckptcompat
from ckptcompat.text import printable, summarize_keys


class Grade(StrEnum):
    EXACT = "exact"
    ASSUMED = "assumed"
    LOSSY = "lossy"
    UNDECIDED = "undecided"


class Verdict(StrEnum):
    PASS = "pass"
    WARN = "warn"
    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"


class Record:
    _derived: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """The record as JSON values."""
        assert is_dataclass(self)
        names = (*(field.name for field in fields(self)), *self._derived)
        return {name: _to_json(getattr(self, name)) for name in names}


def _to_json(value: Any) -> Any:
    if isinstance(value, Record):
        return value.to_dict()
    if isinstance(value, list | tuple):
        return [_to_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value.value if isinstance(value, StrEnum) else value


@dataclass(frozen=True)
class Change(Record):
    """What one rule did, or left undecided, in one part of a checkpoint."""

    rule: str
    grade: Grade
    message: str
    # The dotted path of the dict that holds `keys`; empty for the root.
    path: str = ""
    # The names as the rule found them; for an addition, the new names.
    keys: tuple[str, ...] = ()
    # How to decide it, or to turn it off.
    hint: str = ""

    _derived = ("applied",)

    @property
    def applied(self) -> bool:
        return self.grade is not Grade.UNDECIDED

    def __str__(self) -> str:
        place = f" in {self.path}" if self.path else ""
        keys = f": {summarize_keys(self.keys)}" if self.keys else ""
        return printable(f"[{self.grade}] {self.rule}{place}: {self.message}{keys}. {self.hint}".rstrip())


@dataclass(frozen=True)
class Evidence(Record):
    """Something seen in a file that bounds its release. Bounds are inclusive; None is open."""

    seen: str
    earliest: str | None = None
    latest: str | None = None
    # Saving again renews the container but not the contents, so the two are dated apart.
    about: str = "container"


@dataclass(frozen=True)
class Origin(Record):
    """The range of releases that wrote the original file. Migrated files carry it along."""

    earliest: str | None
    latest: str | None
    evidence: tuple[Evidence, ...]
    # The rules that earlier migrations applied.
    rules: tuple[str, ...] = ()


@dataclass(frozen=True)
class Layer(Record):
    """A layer of a pickled or scripted model."""

    path: str
    type: str


@dataclass(frozen=True)
class EmbeddedSource(Record):
    """Code that a file carries as text."""

    name: str
    text: str


@dataclass(frozen=True)
class MigrationReport(Record):
    """What a file was, and what was or would be done to it."""

    source: str
    container: str
    tensors: int
    tensor_bytes: int
    origin: Origin
    to: str
    changes: tuple[Change, ...]
    # The path of the state dict that was fitted to the model, if there was a model.
    selected: str | None = None
    # The model's keys that the file does not fill, where that was allowed.
    missing_keys: tuple[str, ...] = ()
    # None unless a file was written.
    destination: str | None = None
    # Where the input is kept, if it was replaced.
    backup: str | None = None
    verification: ckptcompat.VerificationReport | None = None

    _derived = ("needs_migration",)

    @property
    def needs_migration(self) -> bool:
        return any(change.applied for change in self.changes)


@dataclass(frozen=True)
class Finding(Record):
    """One fault, or one reason for doubt."""

    kind: str
    names: tuple[str, ...]
    message: str
    # The verdict that this finding alone would give.
    severity: Verdict = Verdict.FAIL
    # The line of the user's code, as `path:number`, where it is known.
    location: str | None = None
    fix: str = ""

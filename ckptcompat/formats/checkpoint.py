from dataclasses import dataclass, field
from typing import Any

from ckptcompat.reports import Change, Evidence


@dataclass
class Checkpoint:
    """What a reader returns. Its tensors can be read for as long as the file is open."""

    root: Any
    container: str
    evidence: list[Evidence] = field(default_factory=list)
    # What reading itself changed, such as an object that became a dict.
    conversions: list[Change] = field(default_factory=list)
    # What an earlier migration wrote about the file's origin.
    origin_record: bytes | None = None

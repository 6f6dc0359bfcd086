"""Not written yet."""

from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.formats.candidate import Candidate, Clues, Confidence


def confidence(clues: Clues) -> Confidence:
    return Confidence.NONE


def read(candidate: Candidate) -> Checkpoint | None:
    return None

"""Short texts that change when a value or a file does."""

import hashlib
import stat
from collections.abc import Callable
from pathlib import Path

_CHUNK_BYTES = 1 << 20


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def file_digest(path: Path, between_chunks: Callable[[], object] = lambda: None) -> str:
    """The SHA-256, or else what is there instead of a file.

    Sizes and times would be faster, but a copy can keep both and a checkout keeps neither.
    """
    try:
        if not stat.S_ISREG(mode := path.stat().st_mode):
            return f"type {stat.S_IFMT(mode)}"
        hashed = hashlib.sha256()
        with path.open("rb", buffering=0) as file:
            while chunk := file.read(_CHUNK_BYTES):
                hashed.update(chunk)
                between_chunks()
        return hashed.hexdigest()
    except (OSError, ValueError) as error:
        return type(error).__name__

"""What a result may depend on, and short texts that change when it does."""

import glob
import hashlib
import os
import stat
from collections.abc import Callable
from pathlib import Path

_CHUNK_BYTES = 1 << 20


def fingerprint_of(dependency: str, between_chunks: Callable[[], object] = lambda: None) -> str:
    """Fingerprint a dependency, given as `kind:subject`."""
    kind, _, subject = dependency.partition(":")
    try:
        match kind:
            case "file":
                return _content(Path(subject), between_chunks)
            case "folder":
                return digest(sorted(child.name for child in Path(subject).iterdir()))
            case "module":  # Everything that an import of this name could find there.
                patterns = ".py", ".pyc", "*.so", "*.pyd", "", "/__init__.py"
                return digest([sorted(glob.glob(glob.escape(subject) + end)) for end in patterns])  # noqa: PTH207
            case "variable":  # It may be a secret.
                return digest(os.environ.get(subject))
    except (OSError, ValueError) as error:
        return type(error).__name__
    raise ValueError(dependency)


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def _content(path: Path, between_chunks: Callable[[], object]) -> str:
    """The SHA-256. Sizes and times would be faster, but a copy can keep both and a checkout keeps neither."""
    if not stat.S_ISREG(mode := path.stat().st_mode):
        return f"type {stat.S_IFMT(mode)}"
    hashed = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(_CHUNK_BYTES):
            hashed.update(chunk)
            between_chunks()
    return hashed.hexdigest()

"""What a result may depend on, and short texts that change when it does."""

import glob
import os
from collections.abc import Callable
from pathlib import Path

from ckptcompat.files.digests import digest, file_digest


def fingerprint_of(dependency: str, between_chunks: Callable[[], object] = lambda: None) -> str:
    """Fingerprint a dependency, given as `kind:subject`."""
    kind, _, subject = dependency.partition(":")
    try:
        match kind:
            case "file":
                return file_digest(Path(subject), between_chunks)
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

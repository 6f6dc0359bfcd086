"""Where a zoo's pins lie, which follows from the names of its manifest and its models."""

import hashlib
import re
from pathlib import Path

_SUFFIX = ".references"
_FILE = re.compile(r"[a-z0-9_-]+-[0-9a-f]{12}\.(npz|json)")


def folder_of(source: Path) -> Path:
    """That of a manifest, or of a folder of checkpoints. Two manifests do not share one."""
    if source.is_dir() or not source.name:
        return source / f"ckptcompat{_SUFFIX}"
    return source.with_name(source.name.removesuffix(".toml") + _SUFFIX)


def file_name(model: str) -> str:
    """The words are for people. The hash keeps names apart, whatever a file system makes of them."""
    words = re.sub(r"[^a-z0-9_]+", "-", model.lower())[-60:].strip("-") or "model"
    return f"{words}-{hashlib.sha256(model.encode(errors='backslashreplace')).hexdigest()[:12]}.npz"


def is_pin(path: Path) -> bool:
    return path.parent.name.endswith(_SUFFIX) and bool(_FILE.fullmatch(path.name))

"""What the ends of file names mean. A name never decides how a file is read."""

import re
from collections.abc import Iterable

from ckptcompat.formats.registry import CONTAINERS


def _any_of(suffixes: Iterable[str]) -> str:
    return f"({'|'.join(map(re.escape, suffixes))})"


_COMPRESSED, _ARCHIVE = r"(\.gz|\.bz2|\.xz)", r"(\.tar|\.zip|\.tgz)"
_SINGLE = _any_of(suffix for c in CONTAINERS if not c.is_multi_file for suffix in c.suffixes)
_INDEX = _any_of(suffix for c in CONTAINERS if c.is_multi_file for suffix in c.suffixes)
_SAFETENSORS = _any_of(suffix for c in CONTAINERS if c.is_safetensors for suffix in c.suffixes)


def suggests_checkpoint(name: str) -> bool:
    pattern = rf"({_SINGLE}{_ARCHIVE}?{_COMPRESSED}?|{_INDEX}|model.*\.(bin|tar|tar\.gz|tgz))$"
    return re.search(pattern, name, re.IGNORECASE) is not None


def without_format(name: str) -> str:
    """Cut off an end that would be untrue of a file that `torch.save` wrote."""
    return re.sub(rf"((\.tar|\.zip)?{_COMPRESSED}|\.tgz|\.zip|{_INDEX}|{_SAFETENSORS})$", "", name)


def without_suffixes(name: str) -> str:
    """Cut off every suffix that checkpoints and their packing have."""
    return re.sub(rf"(?i)({_SINGLE}|{_ARCHIVE}|{_COMPRESSED}|\.(bin|pkl|index|json))+$", "", name)

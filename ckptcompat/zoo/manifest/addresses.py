"""Where a manifest says that a file is: a path, a URL or an address on the Hugging Face hub."""

import re
from typing import Any
from urllib.parse import urlsplit

from ckptcompat.core.errors import UsageError
from ckptcompat.core.options.kinds import toml_path

HUB_ADDRESS = re.compile(r"hf://(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>[^/]+))?(?:/(?P<file>.+))?/?")

_REMOTE = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)


def is_remote(location: str) -> bool:
    return _REMOTE.match(location) is not None


def shown(location: str) -> str:
    """The location without a URL's password or signed query, since reports get published."""
    if not is_remote(location) or location.startswith("hf://"):
        return location
    parts = urlsplit(location)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def toml_address(value: Any) -> str:
    """Read a manifest's path or address, and refuse one that cannot be fetched."""
    if not (isinstance(value, str) and is_remote(text := value.strip())):
        return toml_path(value)
    try:
        parts = urlsplit(text)
    except ValueError as error:
        raise UsageError(f"this address is malformed: {error}", "Correct it.") from None
    if parts.scheme == "hf" and not HUB_ADDRESS.fullmatch(text):
        next_step = "Write hf://owner/repository/file or hf://owner/repository@revision/file."
        raise UsageError(f"{text!r} is no address on the hub", next_step)
    if parts.scheme != "hf" and not (parts.scheme in ("http", "https") and parts.hostname):
        raise UsageError(
            f"{shown(text)!r} cannot be fetched", "Give a path, or an https:// or hf:// address."
        )
    return text

"""The grammar of addresses: a URL, or a place on the Hugging Face hub."""

import re
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from ckptcompat.core.errors import UsageError
from ckptcompat.core.options.kinds import toml_path
from ckptcompat.core.text import is_remote, shown

_KIND = r"(?:(?P<kind>model|dataset|space|kernel)s/)?"
_REPOSITORY = r"(?P<repository>[\w.-]+/[\w.-]+)"
_REF_WITH_SLASHES = r"refs/pr/\d+|refs/convert/[\w.-]+"
_FILE = r"(?:/(?P<file>.*?))?/*"
# The grammar of huggingface_hub. Its own parser is in newer releases only, and the package is optional.
# The second pattern takes every segment as it stands, so `datasets/name` is a dataset without an owner.
_HUB_PATTERNS = (
    rf"hf://(?!buckets/){_KIND}{_REPOSITORY}(?:@(?P<revision>{_REF_WITH_SLASHES}|[^/]+))?{_FILE}",
    rf"hf://(?!buckets/)(?P<kind>){_REPOSITORY}(?:@(?P<revision>[^/]+))?{_FILE}",
)


class HubFile(NamedTuple):
    kind: str
    repository: str
    revision: str | None
    # Empty for the repository's standard checkpoint.
    file: str


def hub_readings(address: str) -> list[HubFile]:
    """What an hf:// address can mean, in the order in which to try. Empty if it is malformed."""
    matches = filter(None, (re.fullmatch(pattern, address) for pattern in _HUB_PATTERNS))
    readings = (
        HubFile(
            m["kind"] or "model", m["repository"], m["revision"] and unquote(m["revision"]), m["file"] or ""
        )
        for m in matches
    )
    return list(dict.fromkeys(readings))


def toml_address(value: Any) -> str:
    """Read a manifest's path or address, and refuse one that cannot be fetched."""
    if not (isinstance(value, str) and is_remote(text := value.strip())):
        return toml_path(value)
    try:
        parts = urlsplit(text)
    except ValueError as error:
        raise UsageError(f"this address is malformed: {error}", "Correct it.") from None
    if parts.scheme == "hf" and not hub_readings(text):
        next_step = "Write hf://owner/repository/file or hf://owner/repository@revision/file."
        raise UsageError(f"{text!r} is no address of a repository on the hub", next_step)
    if parts.scheme != "hf" and not (parts.scheme in ("http", "https") and parts.hostname):
        raise UsageError(
            f"{shown(text)!r} cannot be fetched", "Give a path, or an https:// or hf:// address."
        )
    return text

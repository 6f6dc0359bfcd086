"""The grammar of addresses: a URL, or a place on the Hugging Face hub."""

import re
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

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
_HUB_HOSTS = "huggingface.co", "www.huggingface.co", "hf.co"
_PAGE = rf"/{_KIND}{_REPOSITORY}(?:/(?:blob|tree)/(?P<revision>{_REF_WITH_SLASHES}|[^/]+){_FILE}|/*)"


class HubFile(NamedTuple):
    kind: str
    repository: str
    revision: str | None
    # Empty for the repository's standard checkpoint.
    file: str

    @property
    def address(self) -> str:
        kind = "" if self.kind == "model" else f"{self.kind}s/"
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return f"hf://{kind}{self.repository}{revision}/{self.file}".rstrip("/")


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


def hub_address_of_page(url: str) -> str | None:
    """The hf:// address of what a page of the hub's web site shows."""
    parts = urlsplit(url)
    if not (parts.hostname in _HUB_HOSTS and (m := re.fullmatch(_PAGE, parts.path))):
        return None
    revision = None if m["revision"] in (None, "main") else unquote(m["revision"])
    return HubFile(m["kind"] or "model", m["repository"], revision, unquote(m["file"] or "")).address


def check_address(address: str) -> None:
    """Refuse an address that cannot be fetched."""
    try:
        parts = urlsplit(address)
    except ValueError:  # Its text may quote the password.
        raise UsageError(f"{shown(address)!r} is malformed", "Correct it.") from None
    is_sound = any(".." not in f"{x.revision}/{x.file}".split("/") for x in hub_readings(address)[:1])
    if parts.scheme == "hf" and not is_sound:
        next_step = (
            "Write hf://owner/repository, hf://owner/repository/file or hf://owner/repository@revision/file."
        )
        raise UsageError(f"{shown(address)!r} is no address of a repository on the hub", next_step)
    if parts.scheme != "hf" and not (parts.scheme in ("http", "https") and parts.hostname):
        next_step = "Give a path, or an https:// or hf:// address."
        raise UsageError(f"{shown(address)!r} cannot be fetched", next_step)


def toml_address(value: Any) -> str:
    """Read a manifest's path or address."""
    if not (isinstance(value, str) and is_remote(text := value.strip())):
        return toml_path(value)
    check_address(text)
    return text

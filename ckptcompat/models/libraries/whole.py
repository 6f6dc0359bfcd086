"""Asks a library whose conversion takes a whole state dict."""

from collections.abc import Mapping
from typing import Any

from ckptcompat.core.owners import Made
from ckptcompat.models.libraries.tracing import Conversion, traced
from ckptcompat.tensors.lazy import is_plain


def converted(conversion: Conversion, entries: Mapping[str, Any], *, may_drop: bool) -> dict[str, Made]:
    """The library sees only plain tensors. Any other entry stays as it is."""
    tensors = {key: value for key, value in entries.items() if is_plain(value)}
    made = traced(conversion, tensors)
    used = {source for entry in made.values() for source in entry.sources}
    staying = (key for key in entries if key not in used and not (may_drop and key in tensors))
    return {key: Made(entries[key], (key,)) for key in staying} | made

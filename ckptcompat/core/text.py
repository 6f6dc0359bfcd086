"""Short, safe phrases for messages and reports."""

import difflib
import re
from collections.abc import Iterable

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
_SCHEME = r"(?i)[a-z][a-z0-9+.-]+://"


def printable(text: str, keep: str = "") -> str:
    """Spell out control characters, so that text from a file cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(nbytes: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if nbytes < 1000 or unit == "TB":
            break
        nbytes /= 1000
    return f"{nbytes:.0f} {unit}" if unit == "bytes" else f"{nbytes:.1f} {unit}"


def dotted(path: Iterable[object]) -> str:
    return ".".join(map(str, path))


def is_within(path: str, places: Iterable[str]) -> bool:
    """Whether a dotted path is at or below one of the places. A `*` in it stands for any key."""
    segments = path.split(".")
    inner = (place.split(".") if place else [] for place in places)
    return any(
        len(x) <= len(segments) and all(a in (b, "*") for a, b in zip(segments, x, strict=False))
        for x in inner
    )


def describe_exception(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}".removesuffix(": ")


def pattern_of(key: str) -> str:
    """The key with a `*` for each segment that is a number."""
    return _INDEX.sub("*", key)


def summarize_keys(keys: Iterable[str], limit: int = 5) -> str:
    """Group keys by pattern, as in `layer.*.{weight,bias} (48), head.weight and 7 more`."""
    by_pattern: dict[str, list[str]] = {}
    for key in keys:
        by_pattern.setdefault(pattern_of(key), []).append(key)

    by_layer: dict[str, dict[str, int]] = {}
    for pattern, members in by_pattern.items():
        layer, dot, leaf = (pattern if len(members) > 1 else members[0]).rpartition(".")
        by_layer.setdefault(layer + dot, {})[leaf] = len(members)

    shown: list[str] = []
    hidden = 0
    for layer, leaves in by_layer.items():
        if len(shown) == limit:
            hidden += sum(leaves.values())
            continue
        names = list(leaves)[:limit]
        total = sum(leaves[name] for name in names)
        hidden += sum(leaves.values()) - total
        label = f"{layer}{{{','.join(names)}}}" if layer and len(names) > 1 else layer + ", ".join(names)
        label = printable(label[:200]) or "the whole file"
        shown.append(f"{label} ({total})" if total > len(names) else label)
    return ", ".join(shown) + (f" and {hidden:,} more" if hidden else "")


def shortened(text: str, limit: int = 60) -> str:
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def suggest(word: str, choices: Iterable[str]) -> str:
    """Name the closest of the choices, or else list them."""
    choices = list(choices)
    close = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"The choices are: {', '.join(choices)}."


def is_remote(location: object) -> bool:
    """Whether this is an address. Only text can be one, since a Path has lost a slash."""
    return isinstance(location, str) and "://" in location and re.match(_SCHEME, location) is not None


def shown(location: str) -> str:
    """The location without a URL's password or signed query, since reports get published."""
    if not is_remote(location):
        return location
    scheme, _, rest = location.partition("://")
    # A password with a slash or the like in it would otherwise pass for a port and a path.
    if re.match(r"[^/?#@\[]*:(?!\d*([/?#]|$))[^@]*@", rest):
        rest = rest.partition("@")[2]
    if scheme == "hf":  # Here an @ starts the revision, and a file may have any name.
        return "hf://" + re.split(r"\?\w+=", rest)[0]
    authority, slash, path = re.split("[?#]", rest)[0].partition("/")
    return f"{scheme.lower()}://{authority.rpartition('@')[2]}{slash}{path}"

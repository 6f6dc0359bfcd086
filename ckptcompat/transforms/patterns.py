"""The one grammar for keys. A pattern matches a whole key, segment by segment.

*           any text inside one segment         {name}      the same, captured
**          any number of whole segments        {**name}    the same, captured
"""

import re
from collections.abc import Mapping

Bindings = Mapping[str, str]

_MANY = re.compile(r"\*\*|\{\*\*([A-Za-z]\w*)\}", re.ASCII)
_ONE = re.compile(r"(\*|\{[A-Za-z]\w*\})", re.ASCII)


class Pattern:
    def __init__(self, text: str) -> None:
        self.text = text
        self._segments = text.split(".")
        self.captures: set[str] = set()
        self.has_wildcard = False
        # Every segment is matched with a dot after it, so that `**` can stand for no segment at all.
        self._regex = re.compile("".join(map(self._compile, self._segments)))

    def __repr__(self) -> str:
        return f"Pattern({self.text!r})"

    def match(self, key: str) -> Bindings | None:
        found = self._regex.fullmatch(key + ".")
        return found.groupdict() if found else None

    def covers(self, key: str) -> bool:
        """Whether it matches the key or one of the layers above it."""
        return self._regex.match(key + ".") is not None

    def fill(self, bindings: Bindings) -> str:
        return "".join(
            bindings[many[1]] if (many := _MANY.fullmatch(segment)) else segment.format_map(bindings) + "."
            for segment in self._segments
        )[:-1]

    def label(self, bindings: Bindings) -> str:
        """The key without the path of its layer, which is alike for many matches."""
        named = [segment for segment in self._segments if not _MANY.fullmatch(segment)]
        return ".".join(named).format_map(bindings) or "a tensor"

    def _compile(self, segment: str) -> str:
        if many := _MANY.fullmatch(segment):
            return self._group(many[1], r"(?:[^.]*\.)*")
        parts = _ONE.split(segment)
        if not segment or "**" in segment or any(brace in text for text in parts[::2] for brace in "{}"):
            raise ValueError(f"{self.text!r} has the malformed segment {segment!r}")
        parts[::2] = map(re.escape, parts[::2])
        parts[1::2] = [
            self._group(None, "[^.]*") if p == "*" else self._group(p[1:-1], "[^.]+") for p in parts[1::2]
        ]
        return "".join(parts) + r"\."

    def _group(self, name: str | None, regex: str) -> str:
        if name is None:
            self.has_wildcard = True
            return regex
        if name in self.captures:
            return f"(?P={name})"
        self.captures.add(name)
        return f"(?P<{name}>{regex})"

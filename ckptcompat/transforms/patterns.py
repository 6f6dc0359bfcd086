"""The one grammar for keys. A pattern matches a whole key, segment by segment.

*           any text inside one segment         {name}      the same, captured
**          any number of whole segments        {**name}    the same, captured
{*} {{} {}} the character itself

Where one pattern is turned into another, their bare wildcards pair up in order.
"""

import re
from collections.abc import Mapping
from functools import cached_property

Bindings = Mapping[str, str]

_MANY = re.compile(r"\*\*|\{\*\*([A-Za-z]\w*)\}", re.ASCII)
_ONE = re.compile(r"(\{[*{}]\}|\*|\{[A-Za-z]\w*\})", re.ASCII)
ESCAPES = {character: f"{{{character}}}" for character in "*{}"}


class Pattern:
    def __init__(self, text: str) -> None:
        self.text = text
        # For each capture, how the pattern spells it.
        self.captures: dict[str, str] = {}
        # Its longest run of plain text, which is far quicker to look for than a match.
        self.literal = ""
        self._template = self._label = ""
        # Every segment is matched with a dot after it, so that `**` can stand for no segment at all.
        self._source = "".join(map(self._compile, text.split(".") if text else ()))

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        return re.compile(self._source)  # Most patterns are ruled out by their literal, and never need it.

    def match(self, key: str) -> Bindings | None:
        found = self._regex.fullmatch(key and key + ".")
        return found.groupdict() if found else None

    def covers(self, key: str) -> bool:
        """Whether it matches the key or one of the layers above it."""
        return self._regex.match(key + ".") is not None

    def replace_start(self, key: str, new: "Pattern") -> str | None:
        """The key with `new` for the part that this covers."""
        found = self._regex.match(key + ".")
        return found and (new._template.format_map(found.groupdict()) + f"{key}."[found.end() :])[:-1]

    def fill(self, bindings: Bindings) -> str:
        return self._template.format_map(bindings)[:-1]

    def label(self, bindings: Bindings) -> str:
        """The key without the path of its layer, which is alike for many matches."""
        return self._label.format_map(bindings)[:-1] or "a tensor"

    def _compile(self, segment: str) -> str:
        if many := _MANY.fullmatch(segment):
            name = many[1] or self._unused("_many")
            self._template += f"{{{name}}}"
            return self._group(name, segment, r"(?:[^.]*\.)*")
        parts = _ONE.split(segment)
        if not segment or "**" in segment or any(brace in text for text in parts[::2] for brace in "{}"):
            raise ValueError(f"{self.text!r} has the malformed segment {segment!r}")
        self.literal = max(self.literal, *parts[::2], key=len)
        regex = ""
        for index, part in enumerate(parts):
            if part in ESCAPES.values():
                regex += re.escape(part[1])
                plain = part[1] if part[1] == "*" else 2 * part[1]
                self._template, self._label = self._template + plain, self._label + plain
                continue
            is_text = index % 2 == 0
            name = self._unused("_one") if part == "*" else part[1:-1]
            wildcard = "[^.]*" if part == "*" else "[^.]+"
            regex += re.escape(part) if is_text else self._group(name, part, wildcard)
            self._template += part if is_text else f"{{{name}}}"
            self._label += part if is_text or part == "*" else f"{{{name}}}"
        self._template += "."
        self._label += "."
        return regex + r"\."

    def _unused(self, prefix: str) -> str:
        return f"{prefix}{sum(name.startswith(prefix) for name in self.captures)}"

    def _group(self, name: str, spelling: str, regex: str) -> str:
        if name in self.captures:
            return f"(?P={name})"
        self.captures[name] = spelling
        return f"(?P<{name}>{regex})"

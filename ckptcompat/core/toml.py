"""Reads TOML files and their tables strictly, so that a mistake is reported with its place."""

import re
import unicodedata
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

import tomli  # The parser of `tomllib`, compiled. Every run reads all the built-in rules.

from ckptcompat.core.errors import UsageError
from ckptcompat.core.text import suggest

T = TypeVar("T")
Parser = Callable[[Any], T]


def read_text(path: Path, noun: str) -> str:
    """A text file as any editor saves it."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read this {noun}: {error.strerror or error}", "Check the path.") from None
    try:
        # Notepad's "Unicode" and PowerShell's `>` write UTF-16.
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        if b"\0" in data:
            raise UsageError(f"this is no {noun}, but a binary file", "Name a TOML file.") from None
        line = data[: error.start].count(b"\n") + 1
        raise UsageError(f"line {line} of this {noun} is not UTF-8", "Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path, noun: str) -> dict[str, Any]:
    text = read_text(path, noun)
    try:
        return tomli.loads(text)
    except (RecursionError, tomli.TOMLDecodeError) as error:
        next_step = f"{noun.capitalize()}s are TOML: {_likely_mistake(text, str(error))}."
        raise UsageError(f"cannot read this {noun}: {error}", next_step) from None


def _likely_mistake(text: str, error: str) -> str:
    """Text copied from a web page brings along things that are hard to see."""
    place = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(place[1]) - 1] if place else ""
    if line.lstrip().startswith("```"):
        return "remove the ``` lines of Markdown"
    if blank := re.search("[\u00a0\u2000-\u200d\u202f\u3000]", line):
        return f"remove the {unicodedata.name(blank[0]).lower()} in column {blank.start() + 1} of that line"
    return 'text goes in straight quotes, as in key = "a.b"'


class Table:
    """A table that has only the `allowed` keys. `place` names it in errors."""

    def __init__(self, values: Any, place: str, allowed: Collection[str]) -> None:
        self.place = place
        if not isinstance(values, dict):
            raise UsageError(f"{place} must be a table")
        self.values: dict[str, Any] = values
        for name in values:
            if name not in allowed:
                raise UsageError(f"{place} has the unknown key {name!r}", suggest(name, allowed))

    def require(self, name: str, parse: Parser[T]) -> T:
        if name not in self.values:
            raise UsageError(f"{self.place} lacks the key {name!r}", "Add it.")
        try:
            return parse(self.values[name])
        except UsageError:
            raise
        except ValueError as error:
            raise UsageError(f"{name!r} in {self.place} is wrong: {error}") from None

    def get(self, name: str, parse: Parser[T], default: T) -> T:
        return self.require(name, parse) if name in self.values else default


def of_type(kind: type[T]) -> Parser[T]:
    def parse(value: Any) -> T:
        if type(value) is not kind:
            raise ValueError(f"expected {kind.__name__}, found {value!r}")
        return value

    return parse


def list_of(parse: Parser[T]) -> Parser[tuple[T, ...]]:
    return lambda value: tuple(map(parse, of_type(list)(value)))


def one_of(choices: dict[str, T]) -> Parser[T]:
    def parse(value: Any) -> T:
        if of_type(str)(value) not in choices:
            raise ValueError(f"{value!r} is unknown. {suggest(value, choices)}")
        return choices[value]

    return parse

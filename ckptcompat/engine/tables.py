"""Reads a TOML table strictly, so that a mistake is reported with its place."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from ckptcompat.errors import UsageError

T = TypeVar("T")
Parser = Callable[[Any], T]


class Table:
    def __init__(self, values: Any, place: str, allowed: Iterable[str]) -> None:
        self.place = place
        if not isinstance(values, dict):
            raise UsageError(f"{place} must be a table")
        self.values: dict[str, Any] = values
        allowed = list(allowed)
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


def suggest(word: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    close = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"The choices are: {', '.join(choices)}."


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

"""Reads one `[[transforms]]` table of a rule file."""

from collections.abc import Sequence
from dataclasses import MISSING, fields
from functools import cache
from types import UnionType
from typing import Any, cast, get_args

from ckptcompat.core.dtypes import DTYPES, DType
from ckptcompat.core.errors import UsageError
from ckptcompat.core.text import describe_exception
from ckptcompat.core.toml import Parser, Table, list_of, of_type, one_of
from ckptcompat.core.tree import Shape
from ckptcompat.transforms.base import Transform
from ckptcompat.transforms.general import plugins
from ckptcompat.transforms.patterns import Pattern

_text = of_type(str)
_compiled = cache(Pattern)  # Rules repeat their patterns.


def pattern(value: Any) -> Pattern:
    if not _text(value):
        raise ValueError("it is empty")
    return _compiled(value)


def _length(value: Any) -> int:
    if of_type(int)(value) < 0:
        raise ValueError(f"{value} is negative")
    return int(value)


def _number(value: Any) -> float:
    return value if type(value) is int else of_type(float)(value)


# By the type of a transform's field.
_ARGUMENTS: dict[Any, Parser[Any]] = {
    Any: lambda value: value,
    DType: lambda value: one_of(DTYPES)(_text(value).removeprefix("torch.")),
    Pattern: pattern,
    Shape: list_of(_length),
    bool: of_type(bool),
    dict[str, str]: lambda value: {key: _text(word) for key, word in of_type(dict)(value).items()},
    float: _number,
    int: of_type(int),
    str: _text,
    tuple[Pattern, ...]: list_of(pattern),
    Sequence[int]: list_of(of_type(int)),
    tuple[str, ...]: list_of(_text),
}


def read_transform(values: dict[str, Any], place: str) -> Transform:
    table = Table(values, place, values)
    verb: Any = Transform.by_verb.get(table.require("verb", _text))
    if verb is None:
        return _read_plugin(table)
    parsers = _parsers(verb)
    table = Table(values, place, ("verb", *parsers))
    wanted = (field.name for field in fields(verb) if field.name in values or field.default is MISSING)
    arguments = {name: table.require(name, parsers[name]) for name in wanted}
    try:
        return cast(Transform, verb(**arguments))
    except ValueError as error:
        raise UsageError(f"{place} is wrong: {error}", "Correct it.") from None


@cache
def _parsers(verb: Any) -> dict[str, Parser[Any]]:
    types: dict[str, Any] = {field.name: field.type for field in fields(verb)}
    return {name: _parser(annotation) for name, annotation in types.items()}


@cache
def _parser(annotation: Any) -> Parser[Any]:
    # A module that postpones its annotations gives text. `get_type_hints` would add 4 ms to every start.
    kind = eval(annotation) if isinstance(annotation, str) else annotation
    # TOML has no None, so a field of the type `X | None` is read as an X.
    return _ARGUMENTS[get_args(kind)[0] if type(kind) is UnionType else kind]


def _read_plugin(table: Table) -> Transform:
    entry = table.require("verb", one_of({**dict.fromkeys(Transform.by_verb), **plugins.installed()}))
    assert entry is not None
    try:
        function = entry.load()
    except Exception as error:
        cause = f"loading the verb {entry.name} of {table.place} raised {describe_exception(error)}"
        raise UsageError(cause, f"Check the package that provides {entry.value}.") from error
    keys, to = (table.require(side, _some_patterns) for side in ("keys", "to"))
    arguments = {key: value for key, value in table.values.items() if key not in ("verb", "keys", "to")}
    return plugins.PythonTransform(keys, entry.name, function, to, arguments)


def _some_patterns(value: Any) -> tuple[Pattern, ...]:
    if not (patterns := list_of(pattern)([value] if isinstance(value, str) else value)):
        raise ValueError("it is empty")
    return patterns

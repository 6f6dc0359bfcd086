"""Reads one `[[transforms]]` table of a rule file."""

from typing import Any

from ckptcompat.core.dtypes import DTYPES
from ckptcompat.core.errors import UsageError
from ckptcompat.core.text import describe_exception
from ckptcompat.core.toml import Parser, Table, list_of, of_type, one_of
from ckptcompat.transforms import VERBS
from ckptcompat.transforms.base import Transform
from ckptcompat.transforms.general import plugins
from ckptcompat.transforms.patterns import Pattern

_text = of_type(str)


def pattern(value: Any) -> Pattern:
    if not _text(value):
        raise ValueError("it is empty")
    return Pattern(value)


def _length(value: Any) -> int:
    if of_type(int)(value) < 0:
        raise ValueError(f"{value} is negative")
    return int(value)


def _number(value: Any) -> float:
    return value if type(value) is int else of_type(float)(value)


# By the annotation of a transform's field.
_ARGUMENTS: dict[str, Parser[Any]] = {
    "Any": lambda value: value,
    "DType": lambda value: one_of(DTYPES)(_text(value).removeprefix("torch.")),
    "Pattern": pattern,
    "Shape": list_of(_length),
    "bool": of_type(bool),
    "dict[str, str]": lambda value: {key: _text(word) for key, word in of_type(dict)(value).items()},
    "float": _number,
    "int": of_type(int),
    "str": _text,
    "tuple[Pattern, ...]": list_of(pattern),
    "tuple[int, ...]": list_of(of_type(int)),
    "tuple[str, ...]": list_of(_text),
}


def read_transform(values: dict[str, Any], place: str) -> Transform:
    table = Table(values, place, values)
    name = table.require("verb", _text)
    if name not in VERBS:
        installed = plugins.installed()
        entry = table.require("verb", one_of({**dict.fromkeys(VERBS), **installed}))
        assert entry is not None
        try:
            function = entry.load()
        except Exception as error:
            cause = f"loading the verb {name} of {place} raised {describe_exception(error)}"
            raise UsageError(cause, f"Check the package that provides {entry.value}.") from error
        keys, to = (table.require(side, _some_patterns) for side in ("keys", "to"))
        arguments = {key: value for key, value in values.items() if key not in ("verb", "keys", "to")}
        return plugins.PythonTransform(name, function, keys, to, arguments)

    verb = VERBS[name]
    table = Table(values, place, ("verb", *verb.fields))
    arguments = {
        field: table.require(field, _ARGUMENTS[annotation.removesuffix(" | None")])
        for field, annotation in verb.fields.items()
        if field in values or not hasattr(verb, field)
    }
    try:
        return verb(**arguments)
    except ValueError as error:
        raise UsageError(f"{place} is wrong: {error}", "Correct it.") from None


def _some_patterns(value: Any) -> tuple[Pattern, ...]:
    if not (patterns := list_of(pattern)([value] if isinstance(value, str) else value)):
        raise ValueError("it is empty")
    return patterns

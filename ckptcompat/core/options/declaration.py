"""An option as a field of a frozen dataclass, and how advice names one."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import MISSING, dataclass
from typing import Any, ClassVar, Generic, TypeVar, dataclass_transform, get_args

from ckptcompat.core.errors import UsageError
from ckptcompat.core.text import shortened

Given = TypeVar("Given")
Kept = TypeVar("Kept")

# Stands for the value where advice only mentions an option.
ANY_VALUE = object()


class Option(Generic[Given, Kept]):
    """A field that is given one type, checks it, and keeps another. Type checkers see both.

    Each subclass is a kind of value. `flags` are needed only where the name does not give them.
    """

    by_name: ClassVar[dict[str, Option[Any, Any]]] = {}

    # The type in which the command line hands it over.
    typed: ClassVar[Any] = str
    default: Any = None
    metavar: str | None = None
    # The part of `--help` that lists it.
    heading: str | None = None

    def __init__(self, help: str, *flags: str, **overrides: Any) -> None:
        self.help, self.flags = help, flags
        vars(self).update(overrides)

    @property
    def accepts(self) -> Any:
        """The type that a caller may give."""
        return get_args(type(self).__orig_bases__[0])[0]  # type: ignore[attr-defined]

    def check(self, value: Any) -> Kept:
        """Return the value to keep, which must pass again. Raise `BadValue` for one that will not do."""
        return value  # type: ignore[no-any-return]

    def from_toml(self, value: Any) -> Any:
        """Turn a manifest's value into one that `check` takes."""
        return value

    def from_command_line(self, value: Any) -> Any:
        """Turn a value of the type `typed` into one that `check` takes."""
        return value

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.flags = name, self.flags or (f"--{name.replace('_', '-')}",)
        self.by_name.setdefault(name, self)

    def __get__(self, options: object, owner: type) -> Kept:
        if options is None and self.default is MISSING:
            raise AttributeError(self.name)  # Which tells `dataclass` that it is required.
        return self.default if options is None else vars(options)[self.name]  # type: ignore[no-any-return]

    def __set__(self, options: object, value: Given) -> None:
        vars(options)[self.name] = self.converted(value, self.check)

    def converted(self, value: Any, convert: Callable[[Any], Any]) -> Any:
        """Pass a value through `check` or `from_toml`, and name this option if it is refused."""
        try:
            return convert(value)
        except BadValue as error:
            raise UsageError(
                f"{_speller.get()({self: value})} {error.fault}", error.next_step, option=self.name
            ) from None


class BadValue(Exception):
    """`fault` continues a sentence that begins with the option and its value."""

    def __init__(self, fault: str, next_step: str) -> None:
        self.fault, self.next_step = fault, next_step


# Frozen is left unsaid here, or else mypy would take an inherited option for the type that it is given.
@dataclass_transform(kw_only_default=True)
class Options:
    """The base of each group of options. A subclass is a frozen dataclass, and making one checks it."""

    def __init_subclass__(cls, *, kw_only: bool = True) -> None:
        dataclass(frozen=True, kw_only=kw_only, eq=False, repr=False)(cls)

    # Written once, since generating these for every group would slow each start.
    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(**{vars(self)})"

    def __post_init__(self) -> None:
        """Refuse options that do not go together."""

    @classmethod
    def declared(cls) -> dict[str, Option[Any, Any]]:
        """The options of this group by name, the inherited ones first."""
        members = (member for base in reversed(cls.__mro__) for member in vars(base).items())
        return {name: member for name, member in members if isinstance(member, Option)}

    def values_of(self, group: type[Options]) -> dict[str, Any]:
        """The keywords with which to pass one of its groups on."""
        return {name: getattr(self, name) for name in group.declared()}


# Writes options, each with a value or `ANY_VALUE`, as the user of one front end types them.
Speller = Callable[[Mapping[Option[Any, Any], Any]], str]


def as_keywords(options: Mapping[Option[Any, Any], Any]) -> str:
    """The speller of the library: `drop=["fc"]`."""
    return ", ".join(
        f"`{option.name}=`" if value is ANY_VALUE else f"{option.name}={literal(value)}"
        for option, value in options.items()
    )


def as_factory_keywords(options: Mapping[Option[Any, Any], Any]) -> str:
    """For the calls in which the option `model` is the argument `factory`."""
    words = ((option.name, as_keywords({option: value})) for option, value in options.items())
    return ", ".join(word.replace("model", "factory", 1) if name == "model" else word for name, word in words)


def literal(value: Any) -> str:
    """A value as Python and TOML both write it."""
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{literal(key)}: {literal(item)}' for key, item in value.items())}}}"
    if value is ...:
        return "..."
    if isinstance(value, float):
        return f"{value:g}"
    return (
        json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
        if isinstance(value, str)
        else shortened(repr(value))
    )


_speller: ContextVar[Speller] = ContextVar("speller", default=as_keywords)


def current_speller() -> Speller:
    return _speller.get()


@contextmanager
def spelled_by(speller: Speller) -> Iterator[None]:
    """Let a front end spell the options in every message that is made meanwhile, as a locale does."""
    token = _speller.set(speller)
    try:
        yield
    finally:
        _speller.reset(token)


def spell(name: str | None = None, /, **values: Any) -> str:
    """Name options in a message: `spell("model")`, or `spell(drop=["fc"])` for advice that can be pasted.

    Call it as the message is made, never on import.
    """
    named = {name: ANY_VALUE} if name else values
    return _speller.get()({Option.by_name[key]: value for key, value in named.items()})

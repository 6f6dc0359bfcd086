"""Dataclasses that are quick to define, for the modules that every `migrate` imports.

`dataclass` compiles up to six methods for each class, which was a fifth of the time of migrating a usual
file. Here the methods are shared, and `frozen` and the arguments are left to mypy to check. A class with many
instances asks for `slots`, and gets a compiled `__init__` too.
"""

from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(field_specifiers=(field,))
def lean_dataclass(
    *, frozen: bool = False, eq: bool = True, slots: bool = False
) -> Callable[[type[T]], type[T]]:
    def define(plain: type[T]) -> type[T]:
        plain.__doc__ = plain.__doc__ or plain.__name__  # Or else it would work one out from the signature.
        cls: Any = dataclass(init=slots, eq=False, repr=False, slots=slots)(plain)
        cls.__repr__ = _repr
        if not slots:
            cls.__init__ = _initializer(cls)
        if eq:
            values = attrgetter(*(member.name for member in fields(cls)))
            cls.__eq__ = lambda a, b: values(a) == values(b) if type(a) is type(b) else NotImplemented
            cls.__hash__ = (lambda self: hash(values(self))) if frozen else None
        return cls  # type: ignore[no-any-return]

    return define


def _initializer(cls: Any) -> Callable[..., None]:
    """Any other default stays an attribute of the class."""
    factories = [(m.name, m.default_factory) for m in fields(cls) if m.default_factory is not MISSING]

    def initialize(self: object, /, *values: Any, **named: Any) -> None:
        made = {name: make() for name, make in factories}
        vars(self).update(made | dict(zip(cls.__match_args__, values, strict=False)) | named)

    return initialize


def _repr(self: Any) -> str:
    shown = (f"{member.name}={getattr(self, member.name)!r}" for member in fields(self) if member.repr)
    return f"{type(self).__name__}({', '.join(shown)})"

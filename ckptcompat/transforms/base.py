from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, dataclass_transform

from ckptcompat.transforms.edit import Edit
from ckptcompat.transforms.patterns import Bindings, Pattern


@dataclass_transform(eq_default=False)
class Transform(ABC):
    """Each subclass is a dataclass, whose fields are the keys of its table in a rule file."""

    def __init_subclass__(cls) -> None:
        cls.__doc__ = cls.__doc__ or cls.__name__
        dataclass(cls, init=False, eq=False, repr=False)  # Compiling methods for each would slow every start.

    def __init__(self, *values: Any, **named: Any) -> None:
        vars(self).update(zip(vars(type(self))["__match_args__"], values, strict=False), **named)
        self.__post_init__()

    def __post_init__(self) -> None:  # noqa: B027
        """Raise ValueError for arguments that make no sense."""

    @abstractmethod
    def apply(self, edit: Edit) -> bool:
        """Record the change in `edit`, or return False if this is not the rule's case."""

    def inverse(self) -> Transform | None:
        """The transform that undoes this one, if any does."""
        return None

    def describe(self, bindings: Bindings) -> str:
        """What it did, for the report. Empty if that is not worth a word."""
        return ""

    @property
    def subject(self) -> Pattern | None:
        """The key that must exist for it to apply."""
        return None


class OfKey(Transform):
    key: Pattern

    @property
    def subject(self) -> Pattern | None:
        return self.key


class Guard(Transform):
    """Changes nothing, but tells a rule's case from one that only resembles it."""

    def inverse(self) -> Transform:
        return self

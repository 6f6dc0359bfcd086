from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar, dataclass_transform

from ckptcompat.transforms.edit import Edit
from ckptcompat.transforms.patterns import Bindings, Pattern


@dataclass_transform(eq_default=False)
class Transform(ABC):
    """The fields of a subclass are the keys of its table in a rule file.

    It is written like a dataclass, but compiling methods for each verb would slow every start.
    """

    # With their annotations. A field's default is the attribute of the class.
    fields: ClassVar[dict[str, str]] = {}

    def __init_subclass__(cls) -> None:
        inherited = (getattr(base, "fields", {}) for base in reversed(cls.__bases__))
        cls.fields = {name: kind for some in (*inherited, cls.__annotations__) for name, kind in some.items()}

    def __init__(self, *values: Any, **named: Any) -> None:
        vars(self).update(zip(self.fields, values, strict=False), **named)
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

"""What all verbs have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, dataclass_transform

from ckptcompat.transforms.edit import Edit
from ckptcompat.transforms.patterns import Bindings, Pattern


@dataclass_transform(eq_default=False)
class Transform(ABC):
    """One step of a rule. A subclass is a dataclass, and its fields are its keys in a rule file.

    It refuses arguments that make no sense with a ValueError from `__post_init__`.
    """

    by_verb: ClassVar[dict[str, type["Transform"]]] = {}
    # What it did, for the report, with its fields in braces. Empty if that is not worth a word.
    summary: ClassVar[str] = ""

    def __init_subclass__(cls, verb: str | None = None) -> None:
        dataclass(eq=False, repr=False)(cls)
        if verb:
            cls.by_verb[verb] = cls

    @abstractmethod
    def apply(self, edit: Edit) -> bool:
        """Record the change in `edit`, or return False if this is not the rule's case."""

    def inverse(self) -> "Transform | None":
        """The transform that undoes this one, if any does."""
        return None

    def describe(self, bindings: Bindings) -> str:
        """The summary for one place."""
        if not self.summary:
            return ""
        return self.summary.format_map({name: _label(value, bindings) for name, value in vars(self).items()})

    @property
    def subject(self) -> Pattern | None:
        """The key that must exist for it to apply."""
        return None


def _label(value: Any, bindings: Bindings) -> Any:
    if isinstance(value, tuple):
        return ", ".join(str(_label(item, bindings)) for item in value)
    return value.label(bindings) if isinstance(value, Pattern) else value


class OfKey(Transform):
    """A verb that needs one key to exist."""

    key: Pattern

    @property
    def subject(self) -> Pattern | None:
        return self.key


class OfKeys(Transform):
    """A verb that needs several keys to exist."""

    keys: tuple[Pattern, ...]

    @property
    def subject(self) -> Pattern:
        return self.keys[0]


class Expectation(Transform):
    """Changes nothing, but tells a rule's case from one that only resembles it."""

    def inverse(self) -> Transform:
        return self

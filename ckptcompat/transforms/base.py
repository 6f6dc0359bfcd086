from __future__ import annotations

from abc import ABC, abstractmethod
from typing import dataclass_transform

from ckptcompat.lean import lean_dataclass
from ckptcompat.transforms.edit import Edit
from ckptcompat.transforms.patterns import Bindings, Pattern


@dataclass_transform(eq_default=False)
class Transform(ABC):
    """Each subclass is a dataclass, whose fields are the keys of its table in a rule file."""

    def __init_subclass__(cls) -> None:
        lean_dataclass(eq=False)(cls)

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

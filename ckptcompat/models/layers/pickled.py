"""A layer's fields on their way from the file to the instance."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from packaging.version import Version
from torch import nn

from ckptcompat.core.reports import Grade, Origin

REGISTRIES = "_parameters", "_buffers", "_modules"
# A field that every module has from that release on. It dates a layer more closely than the container does.
_MARKS = {
    "0.2.0": "_forward_pre_hooks",
    "1.0": "_state_dict_hooks",
    "1.6": "_non_persistent_buffers_set",
    "1.8": "_is_full_backward_hook",
    "1.12": "_load_state_dict_post_hooks",
}


class Outcome(NamedTuple):
    """What a repair did, or could not do, and to which fields."""

    keys: tuple[str, ...]
    grade: Grade = Grade.EXACT
    # Needed unless it is exact.
    message: str = ""
    hint: str = ""


@dataclass(frozen=True)
class PickledLayer:
    cls: type[nn.Module]
    # What becomes the instance's `__dict__`.
    fields: dict[str, Any]
    # The names that were in the file.
    saved: frozenset[str]
    origin: Origin

    def __contains__(self, name: str) -> bool:
        return any(name in place for place in self._places()) or hasattr(self.cls, name)

    def get(self, name: str) -> Any:
        """An attribute, parameter, buffer or child; None if there is none."""
        return next((place[name] for place in self._places() if name in place), None)

    def _places(self) -> list[dict[str, Any]]:
        return [self.fields, *(self.fields[name] for name in REGISTRIES)]

    def add(self, **values: Any) -> tuple[str, ...]:
        """Set those attributes that are absent, and name them."""
        absent = {name: value for name, value in values.items() if name not in self}
        self.fields.update(absent)
        return tuple(absent)

    def predates(self, release: str) -> bool:
        return _MARKS[release] not in self.saved

    def file_allows(self, release: str) -> bool:
        """Whether that release can have written the container."""
        earliest, latest = self.origin.earliest or release, self.origin.latest or release
        return Version(earliest) <= Version(release) <= Version(latest)

    @property
    def has_own_forward(self) -> bool:
        """Whether an author's code reads the fields, so that torch's meaning of them may not hold."""
        return not self.cls.forward.__module__.startswith("torch.")

from collections.abc import Mapping
from typing import Any

from ckptcompat.transforms.patterns import Bindings, Pattern


class Edit:
    """What a rule would do at one place in a dict. Nothing changes until the planner accepts it."""

    def __init__(self, entries: Mapping[str, Any], bindings: Bindings) -> None:
        self.entries = entries
        self.bindings = bindings
        self.written: dict[str, Any] = {}
        # For each written key, the key that it had before; None if it is new.
        self.sources: dict[str, str | None] = {}
        self.removed: dict[str, None] = {}
        self.versions: dict[str, int] = {}
        self.collisions: list[tuple[str, str]] = []
        # Why the contents alone do not prove that the rule applies.
        self.doubt = ""

    def key(self, pattern: Pattern) -> str:
        return pattern.fill(self.bindings)

    def __contains__(self, key: str) -> bool:
        return key in self.written or (key in self.entries and key not in self.removed)

    def get(self, key: str) -> Any:
        return self.written.get(key, self.entries.get(key)) if key in self else None

    def put(self, key: str, value: Any) -> None:
        self.sources.setdefault(key, key if key in self else None)
        self.written[key] = value

    def remove(self, key: str) -> None:
        self.written.pop(key, None)
        self.sources.pop(key, None)
        if key in self.entries:
            self.removed[key] = None

    def move(self, old: str, new: str) -> None:
        value, source = self.get(old), self.sources.get(old, old)
        self.remove(old)
        if new in self:
            self.collisions.append((old, new))
        self.written[new], self.sources[new] = value, source

    @property
    def dropped(self) -> list[str]:
        return [key for key in self.removed if key not in self.sources.values()]

    @property
    def keys(self) -> list[str]:
        """The keys that it touches, by their old names where they have one."""
        return [*(source or key for key, source in self.sources.items()), *self.dropped]

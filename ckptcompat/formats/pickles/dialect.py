from dataclasses import dataclass
from functools import cache

from packaging.version import Version

_version = cache(Version)


@dataclass(frozen=True)
class Dialect:
    """What the release that will read a pickle understands. None is today's."""

    release: Version | None = None

    def has(self, release: str) -> bool:
        return self.release is None or self.release >= _version(release)

    @property
    def is_legacy(self) -> bool:
        return not self.has("1.6")

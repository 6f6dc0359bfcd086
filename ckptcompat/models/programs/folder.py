"""The source files under a program's folder."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ckptcompat.models.sources.definitions import SourceFile

_INSTALLED = frozenset({"site-packages", "dist-packages", "node_modules", "__pycache__"})
_SIGNS_OF_AN_ENVIRONMENT = "pyvenv.cfg", "conda-meta"
# A dataset may lie there too. Shallow folders come first.
_MOST_ENTRIES = 200_000


class Folder:
    def __init__(self, root: Path) -> None:
        self._root = root.resolve()
        self._files: dict[Path, SourceFile] = {}

    def holds(self, path: Path) -> bool:
        """Whether it is below the folder, and neither hidden nor part of an environment there."""
        real = path.resolve()
        if not (path.is_absolute() and real.is_relative_to(self._root)):
            return False
        between = [place for place in (real, *real.parents) if self._root in place.parents]
        return not any(map(_is_foreign, between))

    def read(self, path: Path) -> SourceFile:
        if path not in self._files:
            root = self._root if path.is_relative_to(self._root) else path.parent
            self._files[path] = SourceFile(path, root)
        return self._files[path]

    def defining(self, module: str, name: str) -> SourceFile | None:
        """The file of that module, if it defines that class."""
        if module == "__main__" or not all(part.isidentifier() for part in module.split(".")):
            return None
        stem = self._root.joinpath(*module.split("."))
        paths = (path for path in (stem / "__init__.py", stem.with_suffix(".py")) if os.path.isfile(path))  # noqa: PTH113 - it never raises.
        return next((file for file in map(self.read, filter(self.holds, paths)) if file.defines(name)), None)

    def all_defining(self, name: str) -> list[SourceFile]:
        return [file for file in map(self.read, self._sources) if file.defines(name)]

    @cached_property
    def _sources(self) -> list[Path]:
        entries = zip(self._entries(), range(_MOST_ENTRIES), strict=False)
        paths = (Path(entry.path) for entry, _ in entries if entry.name.endswith(".py") and entry.is_file())
        return sorted(filter(self.holds, paths))

    def _entries(self) -> Iterator[os.DirEntry[str]]:
        waiting = deque([self._root])
        while waiting:
            with suppress(OSError), os.scandir(waiting.popleft()) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False) and not _is_foreign(Path(entry.path)):
                        waiting.append(Path(entry.path))
                    yield entry


def _is_foreign(path: Path) -> bool:
    signs = (path / sign for sign in _SIGNS_OF_AN_ENVIRONMENT)
    return path.name[0] == "." or path.name in _INSTALLED or any(map(os.path.exists, signs))

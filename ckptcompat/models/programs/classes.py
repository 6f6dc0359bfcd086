"""The classes that a program under `run` trusts."""

import importlib.util
import sys
from collections.abc import Callable, Iterable
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from ckptcompat.core.options.declaration import spell, spelled_by
from ckptcompat.core.options.flags import as_flags
from ckptcompat.core.text import describe_exception
from ckptcompat.engine.optimizers.owners import nearness
from ckptcompat.models.patching.patch import subclasses
from ckptcompat.models.programs.folder import Folder
from ckptcompat.models.rebuilding.trust import Trusted, trusting
from ckptcompat.models.sources.definitions import EXCERPT, SourceFile
from ckptcompat.models.sources.named_classes import named_class

_MAIN = "__main__", "__mp_main__"


class ProgramClasses:
    def __init__(self, folder: Path, specs: list[str], say: Callable[[str], None]) -> None:
        self._folder, self._specs, self._say = Folder(folder), specs, say

    def find(self, name: str) -> type | None:
        """By its full name if that leads anywhere, and else by its bare one, since code moves."""
        if found := self._named(name):
            return found
        module, _, bare = name.rpartition(".")
        if not bare.isidentifier():
            return None
        if found := self._imported(name):
            return found
        if file := self._folder.defining(module, bare):
            return self._defined(file, bare)
        if self._is_installed(module):  # A class of the same name is then another one.
            return None
        imported = {kind for kind in self._in_reach() if kind.__name__ == bare}
        imported = {kind for kind in imported if not kind.__module__.startswith(EXCERPT)}
        # A class that was defined anew leaves the old one behind until that is collected.
        kinds = {f"{x.__module__}.{bare}": x for x in imported if _lookup(f"{x.__module__}.{bare}") is x}
        files = {f"{file.module}.{bare}": file for file in self._folder.all_defining(bare)}
        # What was imported for an earlier name is no sign of what the program means.
        kinds = {home: x for home, x in kinds.items() if not (home in files and files[home].was_run_by_us)}
        return self._moved(name, kinds, files)

    def _moved(self, name: str, kinds: dict[str, type], files: dict[str, SourceFile]) -> type | None:
        def likeness(home: str) -> tuple[int, bool]:
            return nearness((*home.split(".")[::-1],), (*name.split(".")[::-1],)), home in kinds

        homes = sorted({*kinds, *files})
        best = [home for home in homes if likeness(home) == max(map(likeness, homes))]
        if len(best) > 1 and name[0] != "?":
            self._say(f"{name} could be {' or '.join(best)}, so none is used. Name one with {_option()}.")
        if len(best) != 1:
            return None
        found = kinds.get(best[0]) or self._defined(files[best[0]], name.rpartition(".")[2])
        if found and name[0] != "?":
            self._say(f"[assumed] took {best[0]} for the file's {name}. {_option()} names another.")
        return found

    @cached_property
    def _named(self) -> Trusted:
        return trusting([named_class(text, self._folder.read) for text in self._specs])

    def _imported(self, name: str) -> type | None:
        found = _lookup(name)
        return found if isinstance(found, type) and self._is_trusted(found) else None

    def _is_trusted(self, kind: type) -> bool:
        if kind.__module__.partition(".")[0] in ("torch", "ckptcompat"):  # Those have a closed list.
            return False
        file = _fields(sys.modules.get(kind.__module__)).get("__file__")
        is_own = isinstance(file, str) and self._folder.holds(Path(file))
        # A library's layers compare its Enums by identity, as timm's do, which no stand-in can answer.
        return is_own or issubclass(kind, nn.Module | Enum)

    def _in_reach(self) -> Iterable[type]:
        """The classes that the program has imported and may mean."""
        own = (value for value in [*vars(sys.modules["__main__"]).values()] if isinstance(value, type))
        return filter(self._is_trusted, {*subclasses(nn.Module), *own})

    def _is_installed(self, module: str) -> bool:
        top = module.partition(".")[0]
        if top in _MAIN or not top.isidentifier():
            return False
        try:
            spec = importlib.util.find_spec(top)
        except (ImportError, ValueError):
            return False
        if spec is None:
            return False
        places = spec.submodule_search_locations or [spec.origin or ""]
        return not any(spec.origin != "built-in" and self._folder.holds(Path(place)) for place in places)

    def _defined(self, file: SourceFile, name: str) -> type | None:
        try:
            return file.load(name)
        except (Exception, SystemExit) as error:
            self._say(f"cannot get {name} from {file.path}, which raised {describe_exception(error)}")
            return None


def _option() -> str:
    with spelled_by(as_flags):
        return spell("classes")


def _fields(owner: object) -> dict[str, Any]:
    return getattr(owner, "__dict__", {})


def _lookup(name: str) -> object:
    """What a dotted name is among the modules that are imported. `getattr` could import more of them."""
    parts = name.split(".")
    for cut in range(len(parts) - 1, 0, -1):
        module = ".".join(parts[:cut])
        if (found := sys.modules.get("__main__" if module in _MAIN else module)) is not None:
            for part in parts[cut:]:
                found = _fields(found).get(part)
            return found
    return None

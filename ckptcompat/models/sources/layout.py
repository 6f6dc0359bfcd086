"""How a Python file that the user names is imported: alone, or as a module of its package."""

import re
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

# Not by `ast`, since the file may be for Python 2.
_IMPORT = re.compile(
    rb"^[ \t]*(?:from[ \t]*(\.+)|(?:from|import)[ \t]+(\w+)(?:\.| +import +\(?\s*)(\w+))", re.M
)


class Layout(NamedTuple):
    # The folders that go before and after the others on `sys.path`.
    first: list[str]
    last: list[str]
    # Empty for a file that is run by itself.
    module: str = ""


def layout_of(file: Path) -> Layout:
    """A file is a module of its package if its imports say so. Any other is run as a script would be."""
    file = file.resolve()
    packages = len(list(takewhile(_is_package, file.parents)))
    if needed := _depth_of_imports(file):
        root = file.parents[min(max(needed, packages), len(file.parents) - 1)]
        module = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        hides_package = (file.parent / f"{module.partition('.')[0]}.py").exists()
        return Layout([str(root)], [*[str(file.parent)] * (not hides_package), str(Path.cwd())], module)
    root = file.parents[min(packages, len(file.parents) - 1)]
    return Layout([str(file.parent)], [str(Path.cwd()), str(root)])


def _is_package(folder: Path) -> bool:
    return folder.name.isidentifier() and (folder / "__init__.py").is_file()


def _depth_of_imports(file: Path) -> int:
    """How many of the folders around it the file takes for packages."""
    depths = [0]
    with suppress(OSError):
        for dots, top, below in _IMPORT.findall(file.read_bytes()):
            depths.append(len(dots) or _depth_of(file, top.decode(), below.decode()))
    return max(depths)


def _depth_of(file: Path, top: str, below: str) -> int:
    """Where `top.below` leads to a folder around the file. A neighbour of that name comes first."""
    if (file.parent / top).is_dir():
        return 0
    has_namesake = (file.parent / f"{top}.py").is_file()
    for depth, folder in enumerate(file.parents, 1):
        holds = (folder / below).is_dir() or (folder / f"{below}.py").is_file()
        if folder.name == top and (holds or (_is_package(folder) and not has_namesake)):
            return depth
    return 0

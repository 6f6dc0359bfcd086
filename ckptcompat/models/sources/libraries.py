"""Finds the installed libraries that a model's code begins by importing, without running that code."""

import ast
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path

from ckptcompat.models.sources.factory import Spec

# A module, and the names that are taken from it. Asking for a name may import much more.
Import = tuple[str, tuple[str, ...]]
_ALREADY_THERE = sys.stdlib_module_names | {"torch", "numpy", "ckptcompat"}


def leading_imports(factory: object, is_installed: Callable[[str], bool]) -> list[Import]:
    """The imports up to the first statement that might prepare for a later one, as by setting a variable.

    The model's own modules are read in turn, and are never in the result.
    """
    if not isinstance(factory, str):
        return []
    spec = Spec.split(factory)
    reader = _Reader(spec, is_installed)
    with suppress(_Unknown, OSError, SyntaxError, ValueError, ImportError, RecursionError):
        if module := spec.layout.module:
            reader.read_module(module, spec.attribute)
        else:
            reader.read_file(Path(spec.module), "", spec.attribute)
    return reader.found


class _Unknown(Exception):
    """From here on, only running the code would tell what it does."""


class _Reader:
    def __init__(self, spec: Spec, is_installed: Callable[[str], bool]) -> None:
        self.found: list[Import] = []
        first, last, module = spec.layout
        self._path, self._is_installed = [*first, *sys.path, *last], is_installed
        self._own = module.partition(".")[0]
        self._seen = set[Path]()

    def read_module(self, name: str, function: str = "", *, may_be_absent: bool = False) -> None:
        """Read one of the model's own modules, after the packages around it."""
        path, parts = self._path, name.split(".")
        for depth, part in enumerate(parts, 1):
            if not (found := PathFinder.find_spec(part, path)):
                if may_be_absent:
                    return
                raise _Unknown
            locations = found.submodule_search_locations
            if found.origin:
                package = ".".join(parts[: depth - (locations is None)])
                self.read_file(Path(found.origin), package, function if depth == len(parts) else "")
            path = list(locations or ())

    def read_file(self, file: Path, package: str, function: str) -> None:
        """Read a module's statements, and then those of its `function`."""
        if file in self._seen:
            return
        self._seen.add(file)
        body = ast.parse(file.read_bytes()).body
        called = [node for node in body if isinstance(node, ast.FunctionDef) and node.name == function]
        for node in (*body, *(called[-1].body if called else ())):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    self._follow(alias.name, ())
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                self._follow(module, tuple(alias.name for alias in node.names))
            elif not _only_defines(node):
                raise _Unknown

    def _follow(self, module: str, names: tuple[str, ...]) -> None:
        top = module.partition(".")[0]
        if top in _ALREADY_THERE:
            return
        if not (found := PathFinder.find_spec(top, self._path)):
            raise _Unknown
        place = found.origin or next(iter(found.submodule_search_locations or ()), "")
        if top != self._own and self._is_installed(place):
            self.found.append((module, names))
            return
        self.read_module(module)
        for name in names:
            self.read_module(f"{module}.{name}", may_be_absent=True)


def _only_defines(node: ast.stmt) -> bool:
    if isinstance(node, ast.If):
        return ast.unparse(node.test) in ("__name__ == '__main__'", "TYPE_CHECKING") and not node.orelse
    if isinstance(node, ast.Assign | ast.AnnAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        has_call = any(isinstance(part, ast.Call) for part in ast.walk(node))
        return all(isinstance(target, ast.Name) for target in targets) and not has_call
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_docstring or isinstance(node, ast.FunctionDef | ast.ClassDef)

"""Gets a class from a source file, without setting off the work that the file does when it is run.

A training script often has no `__main__` guard. Importing it would train, and overwrite the checkpoint.
"""

import ast
import copy
import importlib
import importlib.util
import symtable
import sys
import warnings
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from ckptcompat.core.errors import UsageError

# How the name of a module starts that holds only some definitions of a file.
EXCERPT = "_ckptcompat_"
_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
_IMPORTS = ast.Import, ast.ImportFrom
# By the last part of their names, the calls with which files make their constants.
_HARMLESS = """
    device is_available device_count getLogger get_logger namedtuple partial TypeVar OrderedDict defaultdict
    dict list tuple set frozenset range len int float str bool min max sum zip enumerate sorted format
    tensor Tensor FloatTensor LongTensor array zeros ones eye arange linspace sqrt log exp view reshape
    to cuda dirname abspath realpath join
"""


class SourceFile:
    def __init__(self, path: Path, root: Path) -> None:
        self.path, self._root = path, root
        parts = path.relative_to(root).with_suffix("").parts
        self._package = ".".join(parts[:-1])
        self.module = self._package if parts[-1] == "__init__" and self._package else ".".join(parts)
        self.was_run_by_us = False
        self._excerpt: ModuleType | None = None
        self._done: set[ast.stmt] = set()

    def defines(self, name: str) -> bool:
        return name.encode() in self._source and name in self.classes

    @cached_property
    def classes(self) -> set[str]:
        return {statement.name for statement in self._body if isinstance(statement, ast.ClassDef)}

    def load(self, name: str) -> type:
        """Import the file if it only defines things. Otherwise run just what the class refers to."""
        module = self._imported()
        if module is None or name not in vars(module):
            # Its neighbours are found as they were when it ran as a script.
            added = [folder for folder in {str(self._root), str(self.path.parent)} if folder not in sys.path]
            sys.path += added
            self.was_run_by_us |= module is None
            try:
                is_whole = module is None and self._is_importable() and all(map(_is_passive, self._body))
                module = importlib.import_module(self.module) if is_whole else self._run_for(name)
            finally:
                sys.path[:] = [folder for folder in sys.path if folder not in added]
        if not isinstance(found := vars(module).get(name), type):
            raise UsageError(f"{self.path} changes {name} as it runs", "Import it in the program.")
        return found

    @cached_property
    def _source(self) -> bytes:
        try:
            return self.path.read_bytes()
        except OSError:
            return b""

    @cached_property
    def _body(self) -> list[ast.stmt]:
        try:
            with warnings.catch_warnings(action="ignore"):
                return [*_with_single_imports(ast.parse(self._source, str(self.path)).body)]
        except (RecursionError, SyntaxError, ValueError):  # It may be for Python 2.
            return []

    def _imported(self) -> ModuleType | None:
        """The program may have imported it under any name."""
        for module in [*sys.modules.values()]:
            file = getattr(module, "__dict__", {}).get("__file__") if module is not self._excerpt else None
            if isinstance(file, str) and file.endswith(self.path.name) and Path(file).resolve() == self.path:
                return module
        return None

    def _is_importable(self) -> bool:
        """Whether its name leads to this file, through packages that only define things."""
        top, *_ = parts = self.module.split(".")
        if not all(part.isidentifier() for part in parts) or top == "__main__":
            return False
        spec = importlib.util.find_spec(top)
        places = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
        if not any(self.path.is_relative_to(Path(place).resolve()) for place in places[:1]):
            return False
        above = (self._root.joinpath(*parts[:depth], "__init__.py") for depth in range(1, len(parts)))
        return all(_is_passive(x) for path in above for x in SourceFile(path, self._root)._body)

    def _run_for(self, name: str) -> ModuleType:
        if self._excerpt is None:
            # Under a name of its own, so that a later import of the file still runs all of it.
            self._excerpt = ModuleType(EXCERPT + self.module.replace(".", "_"))
            vars(self._excerpt).update(__file__=str(self.path), __package__=self._package)
            sys.modules[self._excerpt.__name__] = self._excerpt
        futures = [x for x in self._body if isinstance(x, ast.ImportFrom) and x.module == "__future__"]
        for statement in (x for x in self._needed_by(name) if x not in self._done):
            code = compile(ast.Module([*futures, statement], []), self.path, "exec", dont_inherit=True)
            # A library that is not installed may be needed only to train.
            with suppress(ImportError) if isinstance(statement, _IMPORTS) else nullcontext():
                exec(code, vars(self._excerpt))
            self._done.add(statement)
        return self._excerpt

    def _needed_by(self, name: str) -> list[ast.stmt]:
        """The statements that bind the name, and those that bind what these use. None does other work."""
        binding: dict[str, list[ast.stmt]] = {}
        for statement in self._body:
            for bound in () if _is_main_guard(statement) else _bound_by(statement):
                binding.setdefault(bound, []).append(statement)
        needed: set[ast.stmt] = set()
        seen: set[str] = set()

        def is_constant(name: str, open: frozenset[str] = frozenset()) -> bool:
            """Half of its assignments would give another value than the program had."""
            return name in open or all(
                _is_passive(statement)
                and (
                    isinstance(statement, _DEFINITIONS)
                    or all(is_constant(used, open | {name}) for used in _used_by(statement))
                )
                for statement in binding.get(name, ())
            )

        def add(name: str) -> None:
            if name in seen:
                return
            seen.add(name)
            found = binding.get(name) or (
                [] if name in vars(sys.modules["builtins"]) else binding.get("*", [])
            )
            for statement in found if is_constant(name) else ():
                needed.add(statement)
                for used in _used_by(statement):
                    add(used)

        add(name)
        return [statement for statement in self._body if statement in needed]


def _with_single_imports(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        if isinstance(statement, _IMPORTS):
            for alias in statement.names:
                (single := copy.copy(statement)).names = [alias]
                yield single
        else:
            yield statement


def _is_passive(statement: ast.stmt) -> bool:
    """Whether it only imports, defines, or makes a constant."""
    match statement:
        case ast.If() if _is_main_guard(statement):
            return all(map(_is_passive, statement.orelse))
        case ast.If(test, body, orelse):
            return _is_harmless(test) and all(map(_is_passive, [*body, *orelse]))
        case ast.Try(body, handlers, orelse, finalbody):
            handled = (inner for handler in handlers for inner in handler.body)
            return all(map(_is_passive, [*body, *handled, *orelse, *finalbody]))
        case ast.Assign() | ast.AnnAssign() | ast.AugAssign() | ast.Expr():
            return _is_harmless(statement)
    return isinstance(statement, (*_DEFINITIONS, *_IMPORTS, ast.Pass))


def _is_harmless(node: ast.AST) -> bool:
    """Whether it calls nothing that works, and sets nothing of another module's, such as os.environ."""
    for inner in ast.walk(node):
        if isinstance(inner, ast.Attribute | ast.Subscript) and isinstance(inner.ctx, ast.Store):
            return False
        callee: Any = inner.func if isinstance(inner, ast.Call) else None
        if callee and getattr(callee, "attr", getattr(callee, "id", "")) not in _HARMLESS.split():
            return False
    return True


def _is_main_guard(statement: ast.stmt) -> bool:
    tests = "__name__ == '__main__'", "'__main__' == __name__"
    return isinstance(statement, ast.If) and ast.unparse(statement.test) in tests


def _bound_by(node: ast.AST) -> Iterator[str]:
    """The global names that it sets, or whose values it changes in plain sight."""
    match node:
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
            yield name
        case ast.alias(name, alias):
            yield alias or name.partition(".")[0]
        case ast.Name(name, ast.Store()):
            yield name
        case ast.Subscript(ast.Name(name), _, ast.Store()) | ast.Attribute(ast.Name(name), _, ast.Store()):
            yield name
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append" | "extend" | "update" | "insert"))):
            yield name
        case ast.ImportFrom("__future__") | ast.comprehension():
            pass
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _bound_by(child)


def _used_by(statement: ast.stmt) -> set[str]:
    """The global names that it may read. A function's arguments and variables are its own."""

    def within(table: symtable.SymbolTable) -> Iterator[str]:
        yield from (x.get_name() for x in table.get_symbols() if x.is_referenced() and x.is_global())
        for child in table.get_children():
            yield from within(child)

    return set(within(symtable.symtable(ast.unparse(statement), "", "exec")))

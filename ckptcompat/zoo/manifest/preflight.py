"""Finds what is wrong with a manifest's entry without importing torch or the model's code."""

import ast
import difflib
import glob
import os
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from ckptcompat.core import releases
from ckptcompat.core.errors import UsageError
from ckptcompat.core.text import is_remote, suggest
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.models.sources.factory import AUTO, Spec
from ckptcompat.verification.input_grammar import form_of, parse_value, split_keyword
from ckptcompat.zoo.manifest.entries import Entry
from ckptcompat.zoo.manifest.keys import errors_name_key

# With one of these, a module may have names that its source does not spell.
_DYNAMIC = {"*", "__getattr__", "globals", "locals", "vars", "setattr", "exec", "modules"}


def check_options(entry: Entry) -> None:
    """Refuse rule files, rule ids and patterns that are wrong."""
    with errors_name_key("rules"):
        PlanSettings.parse(releases.NEWEST, entry)


def check_files(entry: Entry) -> None:
    """Refuse files and functions that do not exist, and inputs that have no known form."""
    for key, location in (("checkpoint", entry.checkpoint), ("reference", entry.reference)):
        if location and not is_remote(location):
            with errors_name_key(key):
                _check_path(entry.folder, location)
    if entry.sha256 and not is_remote(entry.checkpoint) and (entry.folder / entry.checkpoint).is_dir():
        raise UsageError("a folder has no sha256", "Name a file, or leave the key out.", option="sha256")
    classes = (("classes", spec) for spec in entry.classes)
    for key, spec in (("factory", entry.factory), ("loss", entry.loss), *classes):
        if isinstance(spec, str) and (key, spec) != ("factory", AUTO):
            with errors_name_key(key):
                _check_spec(entry.folder, spec)
    if isinstance(entry.inputs, list):
        with errors_name_key("inputs"):
            for text in entry.inputs:
                _check_input(entry.folder, split_keyword(text)[1])
    for pattern in entry.depends:
        if not matching(entry.folder, pattern):
            next_step = "Paths are relative to the manifest."
            raise UsageError(f"{pattern!r} matches no file", next_step, option="depends")


def matching(folder: Path, pattern: str) -> list[Path]:
    """The files that a glob names, and those below the folders that it names."""
    found = [folder / path for path in glob.glob(pattern, root_dir=folder, recursive=True)]  # noqa: PTH207
    return sorted(file for path in found for file in (path, *path.rglob("*")) if file.is_file())


def _check_path(folder: Path, name: str) -> None:
    if os.path.lexists(path := folder / name):
        return
    neighbours = [other.name for other in path.parent.glob("*")] if os.path.isdir(path.parent) else []  # noqa: PTH112
    close = difflib.get_close_matches(path.name, neighbours, n=1)
    advice = f"Did you mean {close[0]!r}?" if close else f"Paths are relative to the manifest, in {folder}."
    raise UsageError(f"there is no file {name!r}", advice)


def _check_input(folder: Path, text: str) -> None:
    form = form_of(text)
    if form in ("array file", "arguments file"):
        _check_path(folder, text)
    elif form == "function":
        _check_spec(folder, text)
    elif form is None:
        parse_value(text, lambda item: _check_input(folder, item.strip()) if form_of(item.strip()) else None)


def _check_spec(folder: Path, text: str) -> None:
    spec = Spec.split(text)
    if not (spec.module and spec.attribute):
        raise UsageError(f"{text!r} names no function", "Write file.py:name or package.module:name.")
    if not spec.is_file:
        return  # Only the process that runs the model can tell what it can import.
    _check_path(folder, spec.module)
    try:
        spelled, defined = _names_in((folder / spec.module).read_bytes())
    except (OSError, RecursionError, SyntaxError, ValueError):
        return  # A fault of that file, which fails its models and no others.
    if (name := spec.attribute.partition(".")[0]) not in spelled and not spelled & _DYNAMIC:
        raise UsageError(f"{spec.module} has no {name!r}", suggest(name, defined))


@lru_cache(maxsize=32)
def _names_in(source: bytes) -> tuple[set[str], list[str]]:
    """Every identifier in the source, and the names of its functions and classes."""
    tree = ast.parse(source)
    defined = [node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    return set(_identifiers(tree)), defined


def _identifiers(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        for field in ("name", "asname", "id"):
            if isinstance(value := getattr(node, field, None), str):
                yield value.partition(".")[0]
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "sys":
            yield node.attr

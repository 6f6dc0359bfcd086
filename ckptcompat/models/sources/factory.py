"""Finds the functions and classes that the user names."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptcompat.core.errors import UsageError
from ckptcompat.core.options import spell
from ckptcompat.core.options.declaration import as_keywords, spelled_by
from ckptcompat.core.text import describe_exception, suggest
from ckptcompat.models.sources.layout import Layout, layout_of

if TYPE_CHECKING:
    from torch import nn

Factory = str | Callable[..., "nn.Module"]
# In place of a factory: the checkpoint says what its model is.
AUTO = "auto"


class Spec(NamedTuple):
    """Names a function of the user's, as `package.module:name` or `path/to/file.py:name`."""

    module: str
    attribute: str

    @classmethod
    def split(cls, text: str) -> Spec:
        """Split at the last colon, since a path may hold one too. A part that is missing is empty."""
        module, _, attribute = text.rpartition(":")
        return cls(module, attribute)

    @property
    def is_file(self) -> bool:
        return self.module.endswith(".py") or Path(self.module).name != self.module

    @property
    def layout(self) -> Layout:
        return layout_of(Path(self.module)) if self.is_file else Layout([str(Path.cwd())], [], self.module)


def name_of(factory: object) -> str:
    return factory if isinstance(factory, str) else getattr(factory, "__name__", type(factory).__name__)


def check_factory(factory: object) -> None:
    torch = sys.modules.get("torch")  # Without it there can be no model.
    is_model = torch and isinstance(factory, torch.nn.Module)
    if is_model or not (isinstance(factory, str) or callable(factory)):
        next_step = "Pass a function that builds a new model, since each check needs a fresh one."
        raise UsageError(f"expected a factory, not a {type(factory).__name__}", next_step)


def checked_spec(text: str, role: str) -> Spec:
    """Split `text`, and refuse it if a part or its file is missing. `role` is what errors call it."""
    spec = Spec.split(text)
    if not (spec.module and spec.attribute):
        is_source = role == "factory" and os.path.exists(text)  # noqa: PTH110
        next_step = form(role) + " A checkpoint is the source, which is another argument." * is_source
        raise UsageError(f"{text!r} names no {role}", next_step)
    if spec.is_file and not (spec.module.endswith(".py") and Path(spec.module).is_file()):
        raise UsageError(f"there is no Python file {spec.module} for the {role}", form(role))
    return spec


def resolve(text: str, role: str) -> Any:
    """Import what a spec names."""
    spec = checked_spec(text, role)
    with importable(text), users_code(f"the {role} {text}: importing {spec.module}", form(role)):
        module = _imported(spec)
    try:
        return reduce(getattr, spec.attribute.split("."), module)
    except AttributeError:
        own = [key for key, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__]
        cause = f"the {role} {text}: {spec.module} has no {spec.attribute!r}"
        raise UsageError(cause, suggest(spec.attribute, own)) from None


@contextmanager
def importable(factory: object) -> Iterator[None]:
    """Put the folders of a spec on `sys.path` during the block. A function needs none."""
    is_spec = isinstance(factory, str) and factory != AUTO
    first, last, _ = Spec.split(str(factory)).layout if is_spec else Layout([], [])
    last = [folder for folder in dict.fromkeys(last) if folder not in (*first, *sys.path)]
    sys.path[:] = *first, *sys.path, *last
    try:
        yield
    finally:
        for folder in {*first, *last} & set(sys.path):
            sys.path.remove(folder)


@contextmanager
def users_code(doing: str, next_step: str) -> Iterator[None]:
    """Turn what the user's code raises into a `UsageError`."""
    try:
        with spelled_by(as_keywords):  # If it calls ckptcompat, it does so from Python.
            yield
    except UsageError:
        raise
    except ModuleNotFoundError as error:
        raise _missing_import(doing, error) from error
    except (Exception, SystemExit) as error:
        raise UsageError(f"{doing} raised {describe_exception(error)}", next_step) from error


def _missing_import(doing: str, error: ModuleNotFoundError) -> UsageError:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith("<")]
    place = frames[-1] if frames[-1].filename not in (__file__, importlib.__file__) else None
    cause = f"{doing} raised {describe_exception(error)}" + (
        f", at {place.filename}:{place.lineno}" if place else ""
    )
    package, _, inner = (error.name or "what it needs").partition(".")
    if inner and package in sys.modules:
        home = next(iter(getattr(sys.modules[package], "__path__", ())), "another place")
        return UsageError(
            cause, f"The {package} in {home} has no {inner}. Install the version that the code needs."
        )
    return UsageError(
        cause,
        f"Install {package} for {sys.executable}. If it is your own, run from the folder that holds it.",
    )


def form(role: str) -> str:
    if role != "factory":
        name = "Class" if role == "class" else "function"
        return f"Write package.module:{name} or path/to/file.py:{name}."
    return (
        f"Write package.module:factory or path/to/file.py:factory; {spell('model_args')} gives it arguments."
    )


def _imported(spec: Spec) -> ModuleType:
    if not (name := spec.layout.module):
        return _import_file(Path(spec.module))
    top, root = name.partition(".")[0], Path(spec.layout.first[0])
    found = importlib.util.find_spec(top) if spec.is_file else None
    if found and not any(root / top == Path(x).resolve() for x in found.submodule_search_locations or ()):
        cause = f"{spec.module} is in a package {top}, and Python has another of that name: {found.origin}"
        raise UsageError(
            cause, f"Give {root / top} an __init__.py, and use a process that has not imported the other."
        )
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    # A name of its own, so that it cannot replace a module that the caller has imported.
    spec = importlib.util.spec_from_file_location(f"_ckptcompat_model_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

"""Builds the user's model."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ckptcompat.core.errors import UsageError
from ckptcompat.core.options import spell
from ckptcompat.core.options.declaration import as_keywords, spelled_by
from ckptcompat.core.text import describe_exception, suggest

if TYPE_CHECKING:
    from torch import nn

Factory = str | Callable[..., "nn.Module"]


def name_of(factory: object) -> str:
    return factory if isinstance(factory, str) else getattr(factory, "__name__", type(factory).__name__)


def not_a_factory(value: object) -> UsageError:
    return UsageError(
        f"expected a factory, not a {type(value).__name__}",
        "Pass a function that builds a new model, since each check needs a fresh one.",
    )


def check_factory(factory: object) -> None:
    torch = sys.modules.get("torch")  # Without it there can be no model.
    if not (isinstance(factory, str) or callable(factory)) or (
        torch and isinstance(factory, torch.nn.Module)
    ):
        raise not_a_factory(factory)


def build(factory: Factory, model_args: Mapping[str, Any] | None = None) -> nn.Module:
    return Builder(factory, model_args)()


class Builder:
    """Makes a new model at each call, and imports the model's code once."""

    def __init__(self, factory: Factory, model_args: Mapping[str, Any] | None = None) -> None:
        check_factory(factory)
        self.factory, self.model_args, self.name = factory, model_args or {}, name_of(factory)
        self._function = None if isinstance(factory, str) else factory

    def __call__(self) -> nn.Module:
        from torch import nn

        found = resolve(self.name, "factory") if self._function is None else self._function
        if isinstance(found, nn.Module):
            return self._built_on_import(found)
        self._function = found
        with (
            importable(self.factory),
            users_code(f"the factory {self.name}: building the model", _form("factory")),
        ):
            model = found(**self.model_args)
        if not isinstance(model, nn.Module):
            cause = f"the factory {self.name} gave a {type(model).__name__}, not a torch.nn.Module"
            raise UsageError(cause, _form("factory"))
        return model

    def _built_on_import(self, model: nn.Module) -> nn.Module:
        """A file is run again for each model, so that one belongs to nobody else. A package's does."""
        if self.model_args or not _is_file(self.name.rpartition(":")[0]):
            raise UsageError(f"the factory {self.name} is a model that is already built", _form("factory"))
        return model


def split_spec(spec: str, role: str) -> tuple[str, str]:
    place, _, attribute = spec.rpartition(":")
    if not (place and attribute):
        raise UsageError(f"{spec!r} names no {role}", _form(role))
    if _is_file(place) and not (place.endswith(".py") and Path(place).is_file()):
        raise UsageError(f"there is no Python file {place} for the {role}", _form(role))
    return place, attribute


def resolve(spec: str, role: str) -> Any:
    """What `package.module:name` or `path/to/file.py:name` stands for."""
    place, attribute = split_spec(spec, role)
    with importable(spec), users_code(f"the {role} {spec}: importing {place}", _form(role)):
        module = _import_file(Path(place)) if _is_file(place) else importlib.import_module(place)
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        own = [
            key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
        ]
        raise UsageError(
            f"the {role} {spec}: {place} has no {attribute!r}", suggest(attribute, own)
        ) from None


def folder_of(spec: str) -> Path:
    """Where the neighbours of a spec's module are imported from."""
    place = spec.rpartition(":")[0]
    return Path(place).resolve().parent if _is_file(place) else Path.cwd()


@contextmanager
def importable(factory: object) -> Iterator[None]:
    folders = [str(folder_of(factory))] if isinstance(factory, str) else []
    sys.path[:0] = folders
    try:
        yield
    finally:
        for folder in set(folders) & set(sys.path):
            sys.path.remove(folder)


@contextmanager
def users_code(doing: str, next_step: str) -> Iterator[None]:
    """Turn what the user's code raises into a `UsageError`."""
    try:
        with spelled_by(as_keywords):  # If it calls ckptcompat, it does so from Python.
            yield
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"{doing} raised {describe_exception(error)}", next_step) from error


def _form(role: str) -> str:
    if role != "factory":
        return "Write package.module:function or path/to/file.py:function."
    return (
        f"Write package.module:factory or path/to/file.py:factory; {spell('model_args')} gives it arguments."
    )


def _is_file(place: str) -> bool:
    return place.endswith(".py") or Path(place).name != place


def _import_file(path: Path) -> ModuleType:
    # A name of its own, so that it cannot replace a module that the caller has imported.
    spec = importlib.util.spec_from_file_location(f"_ckptcompat_model_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

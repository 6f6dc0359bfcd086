"""Builds the user's model."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from ckptcompat.engine.tables import suggest
from ckptcompat.errors import UsageError
from ckptcompat.text import describe_exception
from ckptcompat.verification.request import name_of, not_a_factory

Factory = str | Callable[..., nn.Module]

_SPEC_FORM = "Write package.module:factory or path/to/file.py:factory; --model-arg gives it arguments."


def build(factory: Factory, model_args: Mapping[str, Any] | None = None) -> nn.Module:
    return Builder(factory, model_args)()


class Builder:
    """Makes a new model at each call, and imports the model's code once."""

    def __init__(self, factory: Factory, model_args: Mapping[str, Any] | None = None) -> None:
        if isinstance(factory, nn.Module) or not (isinstance(factory, str) or callable(factory)):
            raise not_a_factory(factory)
        self.factory, self.model_args, self.name = factory, model_args or {}, name_of(factory)
        self._function = None if isinstance(factory, str) else factory

    def __call__(self) -> nn.Module:
        found = resolve(self.name, "--model") if self._function is None else self._function
        if isinstance(found, nn.Module):
            return self._built_on_import(found)
        self._function = found
        with importable(self.factory), users_code(f"--model {self.name}: building the model"):
            model = found(**self.model_args)
        if not isinstance(model, nn.Module):
            cause = f"--model {self.name} gave a {type(model).__name__}, not a torch.nn.Module"
            raise UsageError(cause, _SPEC_FORM)
        return model

    def _built_on_import(self, model: nn.Module) -> nn.Module:
        """A file is run again for each model, so that one belongs to nobody else. A package's does."""
        if self.model_args or not _is_file(self.name.rpartition(":")[0]):
            raise UsageError(f"--model {self.name} is a model that is already built", _SPEC_FORM)
        return model


def split_spec(spec: str, option: str) -> tuple[str, str]:
    place, _, attribute = spec.rpartition(":")
    if not (place and attribute):
        noun = "factory" if option == "--model" else "function"
        raise UsageError(f"{option} {spec!r} names no {noun}", _form(option))
    if _is_file(place) and not (place.endswith(".py") and Path(place).is_file()):
        raise UsageError(f"{option}: there is no Python file {place}", _form(option))
    return place, attribute


def resolve(spec: str, option: str) -> Any:
    """What `package.module:name` or `path/to/file.py:name` stands for."""
    place, attribute = split_spec(spec, option)
    with importable(spec), users_code(f"{option} {spec}: importing {place}", _form(option)):
        module = _import_file(Path(place)) if _is_file(place) else importlib.import_module(place)
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        own = [
            key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
        ]
        raise UsageError(f"{option} {spec}: {place} has no {attribute!r}", suggest(attribute, own)) from None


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
def users_code(doing: str, next_step: str = _SPEC_FORM) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"{doing} raised {describe_exception(error)}", next_step) from error


def _form(option: str) -> str:
    return _SPEC_FORM if option == "--model" else "Write package.module:function or path/to/file.py:function."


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

"""Builds the user's model."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from ckptcompat.engine.tables import suggest
from ckptcompat.errors import UsageError
from ckptcompat.text import describe_exception

Factory = str | Callable[[], nn.Module]

_SPEC_FORM = "Write package.module:factory or path/to/file.py:factory; the factory takes no arguments."


def name_of(factory: Factory) -> str:
    return factory if isinstance(factory, str) else getattr(factory, "__name__", type(factory).__name__)


def build(factory: Factory) -> nn.Module:
    if isinstance(factory, nn.Module) or not (isinstance(factory, str) or callable(factory)):
        raise UsageError(
            f"expected a factory, not a {type(factory).__name__}",
            "Pass a function that builds a new model, since verifying overwrites the model's weights.",
        )
    name = name_of(factory)
    if not isinstance(factory, str):
        return _call(factory, name)
    place, _, attribute = factory.rpartition(":")
    if not (place and attribute):
        raise UsageError(f"--model {factory!r} names no factory", _SPEC_FORM)
    is_file = place.endswith(".py") or Path(place).name != place
    with _importable(Path(place).resolve().parent if is_file else Path.cwd()):
        with _users_code(f"--model {name}: importing {place}"):
            module = _import_file(Path(place)) if is_file else importlib.import_module(place)
        try:
            found: Any = reduce(getattr, attribute.split("."), module)
        except AttributeError:
            own = [
                key
                for key, value in vars(module).items()
                if getattr(value, "__module__", "") == module.__name__
            ]
            raise UsageError(
                f"--model {name}: {place} has no {attribute!r}", suggest(attribute, own)
            ) from None
        # A model that a module builds on import belongs to nobody else on the command line.
        return found if isinstance(found, nn.Module) and is_file else _call(found, name)


def _call(factory: Callable[[], Any], name: str) -> nn.Module:
    with _users_code(f"--model {name}: building the model"):
        model = factory()
    if not isinstance(model, nn.Module):
        raise UsageError(f"--model {name} gave a {type(model).__name__}, not a torch.nn.Module", _SPEC_FORM)
    return model


def _import_file(path: Path) -> ModuleType:
    # A name of its own, so that it cannot replace a module that the caller has imported.
    spec = importlib.util.spec_from_file_location(f"_ckptcompat_model_{path.stem}", path)
    if spec is None or spec.loader is None or not path.is_file():
        raise UsageError(f"--model: there is no Python file {path}", _SPEC_FORM)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _importable(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        if str(folder) in sys.path:
            sys.path.remove(str(folder))


@contextmanager
def _users_code(doing: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"{doing} raised {describe_exception(error)}", _SPEC_FORM) from error

"""Finds the parts of a model that a library owns."""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import nn

from ckptcompat.core.errors import CheckpointError
from ckptcompat.core.keys import is_below_any
from ckptcompat.core.owners import Ignored, NoAnswerError, Owner
from ckptcompat.core.text import describe_exception
from ckptcompat.models.libraries.twins import unwrapped
from ckptcompat.tensors.ambient import torch_defaults


def _inherits(module: nn.Module, package: str, name: str | None = None) -> bool:
    classes = type(module).__mro__
    return any(cls.__module__.startswith(package) and name in (None, cls.__name__) for cls in classes)


# Each has a module of its name here, with `convert`, and with `ignored` and `ties` if the library has those.
_IS_MODEL_OF: dict[str, Callable[[nn.Module], bool]] = {
    "peft": lambda module: _inherits(module, "peft.", "PeftModel") or "peft_config" in vars(module),
    "transformers": lambda module: _inherits(module, "transformers.", "PreTrainedModel"),
    "diffusers": lambda module: _inherits(module, "diffusers.", "ModelMixin"),
    "timm": lambda module: _inherits(module, "timm.models.") and hasattr(type(module), "forward_features"),
}


def owners_of(modules: Mapping[str, nn.Module]) -> Iterator[Owner]:
    """The outermost models of each library, parents first. A library answers for its own inner models."""
    found: dict[str, set[str]] = {library: set() for library in _IS_MODEL_OF if library in sys.modules}
    for path, module in modules.items():
        for library, paths in found.items():
            if _IS_MODEL_OF[library](module) and not is_below_any(path, paths):
                paths.add(path)
                ask = partial(_ask, library, module)
                convert, ignored = partial(ask, "convert", None), partial(ask, "ignored", Ignored())
                yield Owner(library, path, convert, ignored, partial(ask, "ties", {}))


def _ask(library: str, model: nn.Module, question: str, default: Any, *arguments: Any) -> Any:
    try:
        with warnings.catch_warnings(), torch_defaults(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            answer = getattr(import_module(f"{__package__}.{library}"), question, None)
            return answer(unwrapped(model), *arguments) if answer else default
    except (CheckpointError, NoAnswerError):
        raise
    except Exception as error:  # None of this is a public interface, so another version may fail in any way.
        version = getattr(sys.modules[library], "__version__", "")
        raise NoAnswerError(
            f"{library} {version} could not be asked ({describe_exception(error)})"
        ) from error

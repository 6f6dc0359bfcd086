"""The limits within which a library is given a config."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from ckptcompat.core import limits
from ckptcompat.core.errors import CheckpointError
from ckptcompat.core.options import spell
from ckptcompat.core.text import describe_exception, shortened
from ckptcompat.models.sources.configs.reading import Config, is_class_name

_DTYPES = {
    "float32": torch.float32,
    "float": torch.float32,
    "float16": torch.float16,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "float64": torch.float64,
    "double": torch.float64,
}
# Arguments of timm's `create_model` that make it read other weights.
TIMM_SOURCES = frozenset(
    {"pretrained", "pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path", "cache_dir", "model_name"}
)


def library(config: Config, name: str | None = None) -> Any:
    name = name or config.library
    try:
        return import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            cause = f"describes a model of {name}, which is not installed"
            raise config.refusal(cause, f"Run `pip install {name}`.") from None
        cause = f"describes a model of {name}, and importing that raised {describe_exception(error)}"
        raise config.refusal(cause, f"Repair it, as with `pip install --upgrade {name}`.") from error


def installed_class(module: Any, name: object, base: type) -> Any:
    """The library's own model of this name, or None."""
    found = getattr(module, str(name), None) if is_class_name(name) else None
    is_model = isinstance(found, type) and issubclass(found, base) and found is not base
    return found if is_model and found.__module__.startswith(f"{module.__name__}.") else None


def dtype_named(config: Config, value: object) -> torch.dtype:
    if (dtype := _DTYPES.get(str(value).removeprefix("torch."))) is None:
        cause = f"cannot be built with the dtype {shortened(repr(value))}"
        raise config.refusal(cause, f"Choose one, as in {spell(model_args={'dtype': 'float32'})}.")
    return dtype


def refuse_quantized(config: Config, values: Mapping[str, Any]) -> None:
    if values.get("quantization_config"):
        cause = "has a quantization_config, and quantized layers are made by code that it names"
        raise config.refusal(cause, "Use the checkpoint from before quantizing, or the library's own loader.")


def check_timm_name(config: Config, name: object) -> None:
    """timm takes any other name for a repository or a folder, and reads that."""
    if not (isinstance(name, str) and name.replace(".", "_").replace("-", "_").isidentifier()):
        raise config.refusal(f"names {shortened(repr(name))}, which is no architecture but a place to fetch")


@contextmanager
def asking(config: Config) -> Iterator[None]:
    """A block in which the hub is out of reach, and what the library raises is laid to the config."""
    try:
        with ExitStack() as stack:
            if find_spec("huggingface_hub"):
                stack.enter_context(patch("huggingface_hub.constants.HF_HUB_OFFLINE", True))
                # transformers asks whether a backbone's name is a repository before it tries timm.
                stack.enter_context(patch("huggingface_hub.HfApi.repo_exists", lambda *_, **__: False))
            yield
    except CheckpointError:
        raise
    except Exception as error:
        raised = shortened(" ".join(describe_exception(error).split()), 500)
        next_step = (
            f"Correct the file, override a value with {spell('model_args')}, "
            f"or install the version of {config.library} that wrote it."
        )
        raise config.refusal(f"made {config.library} raise {raised}", next_step) from error


@contextmanager
def bounded(config: Config, tensors: int, elements: int) -> Iterator[None]:
    """Stop building a model far larger than its weights. A parameter takes memory only once it is filled."""
    layers_left = limits.BUILT_RATIO * tensors + limits.BUILT_LAYERS
    elements_left = limits.BUILT_RATIO * elements + limits.BUILT_ELEMENTS
    thread = threading.get_ident()

    def count(_: nn.Module, __: str, part: Any) -> None:
        nonlocal layers_left, elements_left
        if threading.get_ident() != thread:
            return
        layers_left -= isinstance(part, nn.Module)
        with suppress(ValueError, RuntimeError):  # A lazy one has no size.
            elements_left -= part.numel() if isinstance(part, nn.Parameter) else 0
        if min(layers_left, elements_left) < 0:
            next_step = "Check that the config and the weights belong together, and that no shard is missing."
            raise config.refusal("describes a far larger model than the weights could fill", next_step)

    hooks = nn.modules.module
    with (
        hooks.register_module_parameter_registration_hook(count),
        hooks.register_module_module_registration_hook(count),
    ):
        yield


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)

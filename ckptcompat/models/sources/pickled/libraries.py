"""The classes of installed model libraries, among which a pickle may pick."""

import importlib
import re
import sys
from contextlib import suppress
from enum import Enum

import torch
from torch import nn

from ckptcompat.core.errors import UsageError
from ckptcompat.core.options import spell
from ckptcompat.core.text import describe_exception
from ckptcompat.models.rebuilding.stand_ins import Inert

# Only these are imported for a file. They define layers, whereas a library's other modules may be programs.
_MODULES = re.compile(
    r"""torchvision\.(models|ops)(\.(?!__)\w+)+
    | timm\.(models|layers)(\.(?!__)\w+)+
    | transformers\.(activations|pytorch_utils|generation\.configuration_utils)
    | transformers\.models\.\w+\.(modeling|configuration)_\w+""",
    re.ASCII | re.VERBOSE,
)
_CONFIGS = {"PreTrainedConfig", "PretrainedConfig", "GenerationConfig"}
# transformers takes any other name for a kernel, which it downloads and runs.
_KERNEL = re.compile(r"_?(attn|experts)_implementation(_internal)?")
_OWN_KERNELS = None, "eager", "sdpa", "grouped_mm", "batched_mm"


class LibraryClasses:
    def __init__(self) -> None:
        # The versions of the libraries that gave a class, and why the others could not.
        self.versions: dict[str, str] = {}
        self.troubles: dict[str, str] = {}

    def __call__(self, name: str) -> type | None:
        module, _, bare = name.rpartition(".")
        if not _MODULES.fullmatch(module) or (library := module.partition(".")[0]) in self.troubles:
            return None
        try:
            found = vars(importlib.import_module(module)).get(bare)
        except Exception as error:
            if sys.modules.get(library) is None:  # Otherwise this release has no such module.
                self.troubles[library] = describe_exception(error)
            return None
        if not (isinstance(found, type) and _MODULES.fullmatch(found.__module__)):
            return None
        if not (issubclass(found, nn.Module | Enum) or _is_config(found)):
            return None
        self.versions[library] = getattr(sys.modules[library], "__version__", "")
        return found


def check_kernels(made: list[object]) -> None:
    """Refuse a config by which the file would choose code."""
    for config in (value for value in made if _is_config(type(value))):
        for field, kernel in vars(config).items():
            if _KERNEL.fullmatch(str(field)) and not (
                isinstance(kernel, str | None) and kernel in _OWN_KERNELS
            ):
                raise UsageError(
                    f"the pickled model asks for the kernel {kernel!r}, and a file chooses no code",
                    f"Name a function that builds the model, as in {spell(model='models/net.py:build')}.",
                )


def renew_kernel_slots(model: nn.Module) -> None:
    """With `kernels` installed, transformers keeps that package's objects in its layers. Make them anew."""
    for layer in model.modules():
        fields, kind = vars(layer), type(layer)
        if not kind.__module__.startswith("transformers."):
            continue
        if isinstance(fields.get("_kernels_mode"), Inert):
            fields["_kernels_mode"] = None
        if "_kernel_funcs" in fields and _is_config(type(config := fields.get("config"))):
            # Only an attention layer is built like this. For any other, the stand-ins stay and are refused.
            with suppress(Exception), torch.device("meta"):
                fields["_kernel_funcs"] = vars(kind(config, fields["layer_idx"])).get("_kernel_funcs", {})


def _is_config(kind: type) -> bool:
    return any(x.__name__ in _CONFIGS and x.__module__.startswith("transformers.") for x in kind.__mro__)

"""Builds a model of diffusers as its `from_pretrained` would."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from ckptcompat.core.errors import UsageError
from ckptcompat.core.options import spell
from ckptcompat.core.text import shortened, suggest
from ckptcompat.engine import steps
from ckptcompat.models.sources.blueprint import Blueprint
from ckptcompat.models.sources.configs import guards
from ckptcompat.models.sources.configs.reading import Config, own_factory
from ckptcompat.models.sources.configs.weights import Weights, recipe


def blueprint(config: Config, weights: Weights, model_args: Mapping[str, Any]) -> Blueprint:
    library, arguments = guards.library(config), dict(model_args)
    dtype = guards.dtype_named(config, arguments.pop("dtype", "float32"))
    values = config.values | arguments
    # The library would pass over what is listed here, for today's default.
    if isinstance(defaults := values.get("_use_default_values"), list):
        values["_use_default_values"] = [name for name in defaults if name not in arguments]
    guards.refuse_quantized(config, values)
    with guards.asking(config):
        kind = guards.installed_class(library, name := values["_class_name"], library.ModelMixin)
    if kind is None:
        cause = f"names {shortened(repr(name))}, which is no model of diffusers {library.__version__}"
        raise config.refusal(cause, f"If it is new, run `pip install --upgrade diffusers`. {own_factory()}")
    known = [*inspect.signature(kind.__init__).parameters, *config.values]
    if unknown := next((name for name in arguments if name not in known), None):
        cause = f"{spell('model_args')} gives {unknown}, which {kind.__name__} does not take"
        raise UsageError(cause, suggest(unknown, known), option="model_args")

    def build() -> nn.Module:
        with weights.building(config), guards.default_dtype(dtype):
            model: nn.Module = kind.from_config(copy.deepcopy(values))
        kept = getattr(model, "_keep_in_fp32_modules", None) or ()
        for key, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point():
                is_kept = dtype.itemsize < 4 and any(part in kept for part in key.split("."))
                tensor.data = tensor.data.float() if is_kept else tensor.data.to(dtype)
        return model

    message = f"built the installed {kind.__name__}, and not the author's own, which auto_map names"
    changes = (steps.CONFIG.change(message),) if values.get("auto_map") else ()
    settings = {"name": kind.__name__, "config": values, "dtype": str(dtype)}
    return Blueprint(
        f"diffusers.{kind.__name__}", build, config.basis, changes, recipe("diffusers", **settings)
    )

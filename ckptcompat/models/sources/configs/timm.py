"""Builds a model of timm as its `create_model` would from a repository."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import nn

from ckptcompat.core.errors import UsageError
from ckptcompat.core.options import spell
from ckptcompat.core.text import shortened
from ckptcompat.models.sources.blueprint import Blueprint
from ckptcompat.models.sources.configs import guards
from ckptcompat.models.sources.configs.reading import Config, own_factory
from ckptcompat.models.sources.configs.weights import Weights, recipe

# The fields of a pretrained_cfg that say where its weights come from.
_PLACES = {"url", "file", "state_dict", "hf_hub_id", "hf_hub_filename", "source"}


def blueprint(config: Config, weights: Weights, model_args: Mapping[str, Any]) -> Blueprint:
    library, values, arguments = guards.library(config), config.values, dict(model_args)
    if refused := sorted(arguments.keys() & guards.TIMM_SOURCES):
        cause = f"{spell('model_args')} gives {refused[0]}, but the checkpoint is the source of the weights"
        raise UsageError(cause, "Leave it out.", option="model_args")
    dtype = guards.dtype_named(config, arguments.pop("dtype", "float32"))
    guards.check_timm_name(config, name := arguments.pop("architecture", values["architecture"]))
    if not library.is_model(name):
        cause = f"names {shortened(repr(name))}, which is no model of timm {library.__version__}"
        raise config.refusal(cause, f"If it is new, run `pip install --upgrade timm`. {own_factory()}")
    with guards.asking(config):
        arguments = _without_sources(dict(values.get("model_args") or {})) | arguments
        fields = {field.name for field in dataclasses.fields(library.models.PretrainedCfg)} - _PLACES
        card = {key: value for key, value in _card(values, arguments).items() if key in fields}

    def build() -> nn.Module:
        with weights.building(config):
            given = copy.deepcopy(arguments | {"pretrained_cfg": card})
            model: nn.Module = library.create_model(name, pretrained=False, **given)
        return model.to(dtype)

    settings = {"name": name, "card": card, "arguments": arguments, "dtype": str(dtype)}
    return Blueprint(f"timm.{name}", build, config.basis, (), recipe("timm", **settings))


def _without_sources(arguments: dict[str, Any]) -> dict[str, Any]:
    """At any depth, since some models pass a dict of arguments on to a backbone."""
    kept = ((key, value) for key, value in arguments.items() if key not in guards.TIMM_SOURCES)
    return {key: _without_sources(value) if isinstance(value, dict) else value for key, value in kept}


def _card(values: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """The model's pretrained_cfg. Before timm 0.8 the whole file was that."""
    card = dict(values.get("pretrained_cfg", values))
    card |= {
        key: values[key] for key in ("num_classes", "label_names", "label_descriptions") if key in values
    }
    if "labels" in card:
        card["label_names"] = card.pop("labels")
    if arguments.get("dynamic_img_size") or arguments.get("strict_img_size") is False:
        card["fixed_input_size"] = False
    channels, *size = card.get("input_size") or (3, 224, 224)
    if (given := arguments.get("img_size")) and card.get("fixed_input_size"):
        size = [given, given] if isinstance(given, int) else given
    return card | {"input_size": (arguments.get("in_chans") or channels, *size)}

"""Builds the model of a config with the libraries of the old environment.

Each function takes its settings as JSON text. They have been cleared of all that names code or a download.
"""

import importlib
import json

import torch


def transformers(text):
    settings = json.loads(text)
    kind = getattr(importlib.import_module("transformers"), settings["name"])
    config = kind.config_class.from_dict(settings["config"], **settings["overrides"])
    model = kind(config).to(_dtype(settings))

    def load_state_dict(state):
        """Only `from_pretrained` knows the old names, prefixes and ties of this version."""
        names = [
            name for name in ("dtype", "torch_dtype") if name in vars(config)
        ]  # The oldest have neither.
        options = {name: _dtype(settings) for name in names[:1]}
        loaded, report = kind.from_pretrained(
            None, config=config, state_dict=state.copy(), output_loading_info=True, **options
        )
        if report["missing_keys"]:
            raise RuntimeError("the file lacks " + ", ".join(sorted(report["missing_keys"])[:5]))
        vars(model).update(vars(loaded))

    model.load_state_dict = load_state_dict
    return model


def diffusers(text):
    settings = json.loads(text)
    kind = getattr(importlib.import_module("diffusers"), settings["name"])
    return torch.nn.Module.to(kind.from_config(settings["config"]), _dtype(settings))


def timm(text):
    settings, library = json.loads(text), importlib.import_module("timm")
    card, arguments = settings["card"], settings["arguments"]
    fields = getattr(getattr(library.models, "PretrainedCfg", None), "__dataclass_fields__", None)
    if fields:
        arguments["pretrained_cfg"] = {key: card[key] for key in card if key in fields}
    else:  # Before 0.8.
        arguments.setdefault("num_classes", card.get("num_classes"))
        arguments.setdefault("in_chans", card["input_size"][0])
    return library.create_model(settings["name"], pretrained=False, **arguments).to(_dtype(settings))


def _dtype(settings):
    return getattr(torch, settings["dtype"].rpartition(".")[2])

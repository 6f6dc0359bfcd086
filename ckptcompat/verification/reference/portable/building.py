"""Builds the model and loads the weights as they were saved, without migrating them."""

import importlib
import sys
from collections import OrderedDict

import torch

from .failures import RecorderError, described
from .values import rebuilt, to_tensor

_WRAPPERS = "module", "_orig_mod"


def build(job):
    place, _, attribute = job["model"].rpartition(":")
    if job["folder"] not in sys.path:
        sys.path.insert(0, job["folder"])
    found = _import_file(place) if place.endswith(".py") else importlib.import_module(place)
    for name in attribute.split("."):
        found = getattr(found, name)
    model = found if isinstance(found, torch.nn.Module) else found(**rebuilt(job["model_args"], None))
    if not isinstance(model, torch.nn.Module):
        cause = "the factory %s gave a %s, not a torch.nn.Module" % (job["model"], type(model).__name__)
        raise RecorderError("usage", cause, "Name a function that returns the model.")
    return model


def _import_file(path):
    name = "_ckptcompat_model"
    if str is bytes:
        return importlib.import_module("imp").load_source(name, path)
    util = importlib.import_module("importlib.util")
    spec = util.spec_from_file_location(name, path)
    module = sys.modules[name] = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load(model, state_dicts, arrays):
    """Load the only state dict that the old release's own `load_state_dict` takes, and return its path."""
    fitting, reasons = [], []
    for entry in state_dicts:
        state = _state(entry, arrays, model.state_dict())
        try:
            model.load_state_dict(state)
            fitting.append((entry, state))
        except Exception as error:
            reasons.append((entry["path"] and entry["path"] + ": ") + described(error))
    if len(fitting) > 1:
        next_step = "Name one: " + " or ".join(entry["choice"] for entry, _ in fitting)
        raise RecorderError("usage", "several state dicts fit the model", next_step)
    if not fitting:
        cause = "it does not fit the model under torch %s (%s)" % (torch.__version__, "; ".join(reasons[:3]))
        raise RecorderError("incompatible", cause, "Record with the original file, model code and release.")
    model.load_state_dict(fitting[0][1])
    return fitting[0][0]["path"]


def _bare(key):
    return tuple(part for part in key.split(".") if part and part not in _WRAPPERS)


def _state(entry, arrays, own):
    """Make the state dict, with the model's keys where they differ only in the prefixes of wrappers."""
    saved, names = [key for key, _ in entry["tensors"]], {}
    by_bare = {_bare(key): key for key in own}
    if len(by_bare) == len(own) and len(set(map(_bare, saved))) == len(saved):
        names = {key: by_bare.get(_bare(key), key) for key in saved}
    state = OrderedDict((names.get(key, key), to_tensor(arrays[name])) for key, name in entry["tensors"])
    if entry["metadata"] is not None:
        # A wrapper and its module have one bare name. The module comes later, and wins.
        versions = {_bare(key): value for key, value in entry["metadata"]}
        layers = getattr(own, "_metadata", ())
        state._metadata = {key: versions[_bare(key)] for key in layers if _bare(key) in versions}
    return state

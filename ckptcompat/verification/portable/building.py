"""Builds the model and loads the weights as they were saved, without migrating them."""

import importlib
import sys
from collections import OrderedDict

import torch

from . import attributes, methods
from .failures import RecorderError, described
from .values import rebuilt, to_tensor

WRAPPERS = "module", "_orig_mod"


def build(job):
    place, _, attribute = job["model"].rpartition(":")
    first, last, module = job["layout"]
    if sys.path[: len(first)] != first:
        sys.path[:] = first + sys.path + last
    found = importlib.import_module(module) if module else _import_file(place)
    for name in attribute.split("."):
        found = getattr(found, name)
    model = found if isinstance(found, torch.nn.Module) else _called(found, rebuilt(job["model_args"], None))
    if not isinstance(model, torch.nn.Module):
        cause = "the factory %s gave a %s, not a torch.nn.Module" % (job["model"], type(model).__name__)
        raise RecorderError("usage", cause, "Name a function that returns the model.")
    methods.run_by(model, job["method"])
    return model


def _called(factory, arguments):
    """If required arguments are missing, the caller is told their names, and may find them in the file."""
    try:
        return factory(**arguments)
    except TypeError as error:
        function = factory.__init__ if isinstance(factory, type) else factory
        if not hasattr(function, "__code__"):
            raise
        names = function.__code__.co_varnames[function is not factory : function.__code__.co_argcount]
        required = names[: len(names) - len(function.__defaults__ or ())]
        if set(required) <= set(arguments):
            raise
        facts = {"required": required, "optional": names[len(required) :]}
        raise RecorderError("usage", "the factory raised " + described(error), "Give it arguments.", **facts)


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
    """Load the only state dict that the old release's own `load_state_dict` takes.

    Return the fields of the report that say what was loaded. Without a checkpoint, `state_dicts` is None.
    """
    if state_dicts is None:
        return {"selected": "", "lost_attributes": [], "migrated": []}
    built = {key: value.clone() for key, value in model.state_dict().items() if _may_lack(state_dicts, key)}
    fitting, reasons = [], []
    for entry in state_dicts:
        state, plain = _change_sides(model, entry, _state(entry, arrays, model.state_dict()), arrays)
        _add_ties(model, state)
        state.update((key, built[key]) for key in built if key not in state)
        try:
            model.load_state_dict(state)
            fitting.append((entry, state, plain))
        except Exception as error:
            reasons.append((entry["path"] and entry["path"] + ": ") + described(error))
    if len(fitting) > 1:
        next_step = "Name one: " + " or ".join(entry["choice"] for entry, _, _ in fitting)
        raise RecorderError("usage", "several state dicts fit the model", next_step)
    if not fitting:
        cause = "it does not fit the model under torch %s (%s)" % (torch.__version__, "; ".join(reasons[:3]))
        advice, keys = "Record with the original file, model code and release.", list(model.state_dict())
        raise RecorderError("incompatible", cause, advice, keys=keys, torch=str(torch.__version__))
    entry, state, plain = fitting[0]
    model.load_state_dict(state)
    layers, lost = _layers(model), list(entry["lost"])
    for item, array in plain:
        homes = layers.get(_bare(item["layer"]), ())
        if not any(attributes.restore(home, item["steps"], array, item["is_array"]) for home in homes):
            lost.append(item["name"])
    return {"selected": entry["path"], "lost_attributes": lost, "migrated": entry["migrated"]}


def _may_lack(state_dicts, key):
    return any(key in entry["may_lack"] for entry in state_dicts)


def _add_ties(model, state):
    """A tensor that the model holds under several keys needs only one of them, as in safetensors."""
    keys = {}
    for key, tensor in _own_tensors(model, ""):
        keys.setdefault(id(tensor), []).append(key)
    own = model.state_dict()
    for tied in keys.values():
        saved = [key for key in tied if key in state]
        state.update((key, state[saved[0]]) for key in tied if saved and key in own and key not in state)


def _own_tensors(layer, prefix):
    items = list(layer._parameters.items()) + list(layer._buffers.items())
    found = [(prefix + name, tensor) for name, tensor in items if tensor is not None]
    for name, child in layer._modules.items():
        found += _own_tensors(child, prefix + name + ".") if child is not None else []
    return found


def _layers(model, path=""):
    """By bare name, a module before its wrappers."""
    found = {}
    for name, child in model._modules.items():
        for key, layers in _layers(child, path + "." + name).items() if child is not None else ():
            found.setdefault(key, []).extend(layers)
    found.setdefault(_bare(path), []).append(model)
    return found


def _change_sides(model, entry, state, arrays):
    """The state dict and the plain tensors, with each where this model keeps it."""
    if entry["attributes"] is None:
        return state, []
    own, layers, plain = model.state_dict(), _layers(model), []
    missing = {_bare(key): key for key in own if key not in state}
    for item in entry["attributes"]:
        if _bare(item["name"]) in missing:
            state[missing[_bare(item["name"])]] = to_tensor(arrays[item["array"]])
        else:
            plain.append((item, arrays[item["array"]]))
    for key, name in entry["tensors"]:
        layer, _, leaf = key.rpartition(".")
        held = [attributes.value_at(home, leaf) for home in layers.get(_bare(layer), ())]
        if key in state and key not in own and any(map(attributes.is_tensor, held)):
            del state[key]
            plain.append(({"name": key, "layer": layer, "steps": [leaf], "is_array": False}, arrays[name]))
    return state, plain


def _bare(key):
    return tuple(part for part in key.split(".") if part and part not in WRAPPERS)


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

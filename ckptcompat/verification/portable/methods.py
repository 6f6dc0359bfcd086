"""Runs a model by another method than `forward`."""

import functools
import operator
import re
import threading

import torch

from .failures import RecorderError

# What policies and other models without a forward call their one way in.
_USUAL = re.compile(r"(act|(get|select|choose)_action|get_action_and_value|predict|infer|inference)$")
_subclasses = {}


def run_by(model, name):
    """Make a call of the model call that method. Returns its name, or None if that stays `forward`."""
    if name is None and not has_forward(model):
        usual = [method for method in own_methods(model) if _USUAL.match(method)]
        name = usual[0] if len(usual) == 1 else None
    if name in (None, "forward"):
        return None
    try:
        target = operator.attrgetter(name)(model)
    except AttributeError:
        target = None
    if not callable(target):
        choices = ", ".join(own_methods(model)) or "none of its own"
        raise RecorderError("usage", "the model has no method %r" % name, "It has: %s." % choices)
    key = type(model), name
    if key not in _subclasses:
        _subclasses[key] = _subclass(type(model), name, target)
    model.__class__ = _subclasses[key]
    return name


def has_forward(model):
    """False too for one that only raises NotImplementedError, as that of torch's own Module does."""
    code = getattr(getattr(model, "forward", None), "__code__", None)  # A scripted one may have none.
    return not (code and set(code.co_names) - {"type", "__name__"} == {"NotImplementedError"})


def own_methods(model):
    kinds = [kind for kind in type(model).__mro__ if not kind.__module__.startswith("torch.")]
    names = {name for kind in kinds for name, value in vars(kind).items() if hasattr(value, "__code__")}
    return sorted(name for name in names if name[0] != "_" and not hasattr(torch.nn.Module, name))


def _subclass(base, name, target):
    """A class, since a function set on the model would stay bound to it in every replica."""
    calls = threading.local()

    def forward(self, *args, **kwargs):
        running = vars(calls).setdefault("running", set())
        if id(self) in running:  # The method calls the model.
            return base.forward(self, *args, **kwargs)
        running.add(id(self))
        try:
            return operator.attrgetter(name)(self)(*args, **kwargs)
        finally:
            running.discard(id(self))

    function = getattr(target.forward if isinstance(target, torch.nn.Module) else target, "__func__", None)
    if function:  # So that it shows the method's signature.
        functools.update_wrapper(forward, function)
    return type(base)(base.__name__, (base,), {"forward": forward, "__module__": base.__module__})

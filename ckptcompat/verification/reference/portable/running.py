"""Runs the model, and writes the reference."""

import json
import os
import platform
import random
from collections import OrderedDict

import numpy as np
import torch
from torch.autograd import Variable

from . import building, tracing, values
from .failures import RecorderError, attempt

FORMAT = 2
# After a softmax the gradient of the sum is rounding noise, which no other release would repeat.
_NOISE = 1e-4


def record(job, folder):
    """Write `reference.npz` in `folder`, and return a summary of it."""
    arrays = dict(np.load(os.path.join(folder, "job.npz")))

    def fresh():
        _reseed(0)
        advice = "The model's code must run under the old interpreter."
        model = attempt("usage", "the factory " + job["model"], advice, building.build, job)
        return model, building.load(model, job["state_dicts"], arrays)

    def run(with_input_grads, seed):
        advice = "Check the shape and dtype of the input."
        return attempt("run", "the model", advice, _run, fresh()[0], job, arrays, with_input_grads, seed)

    model, (selected, lost) = fresh()
    dtype = values.floating_dtype(model)
    for name in job["given"]:  # As `verify` will cast them.
        arrays[name] = arrays[name].astype(dtype) if arrays[name].dtype.kind == "f" else arrays[name]
    arrays.update((name, values.drawn(shape, model)) for name, shape in job["shapes"])
    try:
        recorded, about = run(True, 0)
    except RecorderError:  # A model that calls `.numpy()` on its input allows it no gradient.
        recorded, about = run(False, 0)
    _check_outputs(recorded, run(False, 1)[0])

    versions = {"torch": str(torch.__version__), "python": platform.python_version()}
    about.update(versions, args=job["args"], kwargs=job["kwargs"])
    if lost:
        about["lost"] = lost
    text = json.dumps(about, sort_keys=True).encode("ascii").decode("ascii")
    np.savez_compressed(os.path.join(folder, "reference.npz"), format_version=FORMAT, about=text, **recorded)
    return dict(
        versions,
        selected=selected,
        lost_attributes=lost,
        arrays=[name for name in recorded if not name.startswith("sample.")],
        layers=sum(event["side"] == "output" for event in about["events"]),
        parameter_gradients=len(about["parameter_grads"]),
    )


def _reseed(seed):
    for function in (torch.manual_seed, np.random.seed, random.seed):
        function(seed)


def _run(model, job, arrays, with_input_grads, seed):
    """The arrays of the reference, and what its `about` says of them."""
    recorded, leaves = OrderedDict(), OrderedDict()

    def as_argument(name):
        array = recorded[name] = arrays[name]
        requires_grad = with_input_grads and array.dtype.kind == "f"
        variable = Variable(values.to_tensor(array), requires_grad=requires_grad)
        if variable.requires_grad:
            leaves[name] = variable
        return variable.clone()

    model.eval()
    trace = tracing.Trace(model)
    args, kwargs = values.rebuilt(job["args"], as_argument), values.rebuilt(job["kwargs"], as_argument)
    _reseed(seed)
    outputs = tracing.tensors_in(model(*args, **kwargs), "output")
    about = {"events": list(trace.events), "parameter_grads": {}}
    recorded.update((name, tracing.to_array(output)) for name, output in outputs)
    live = [output for _, output in outputs if getattr(output, "requires_grad", False)]
    if live and not seed:
        parameters = tracing.trainable(model)
        of_sum = _gradients(live, np.ones, leaves, parameters)
        of_cosines = _gradients(live, tracing.cosine_weights, leaves, parameters)
        for name, gradient in of_sum.items():
            noise = _NOISE * np.abs(of_cosines[name]).sum()
            if np.isfinite(gradient).all() and np.abs(gradient).sum() >= noise:
                recorded[name.replace("input", "input_grad", 1)] = gradient
        reached = [(name, parameter.grad) for name, parameter in parameters if parameter.grad is not None]
        about["parameter_grads"] = trace.sample(reached, "input")
    recorded.update(trace.arrays)
    return recorded, about


def _gradients(outputs, weights_for, leaves, parameters):
    """Run backward and return the gradients of the inputs. The parameters keep theirs."""
    for _, leaf in list(leaves.items()) + parameters:
        leaf.grad = None
    weights = []
    for array in map(tracing.to_array, outputs):
        weight = np.where(np.isinf(array), 0, weights_for(array.shape)).astype(array.dtype)
        weights.append(Variable(values.to_tensor(weight)))
    torch.autograd.backward(outputs, weights, retain_graph=True)
    reached = [(name, leaf.grad) for name, leaf in leaves.items() if leaf.grad is not None]
    return OrderedDict((name, tracing.to_array(gradient)) for name, gradient in reached)


def _check_outputs(recorded, again):
    names = [name for name in recorded if name.startswith("output")]
    if not names:
        raise RecorderError("run", "the model returns no tensor", "Wrap it so that it returns some.")
    if any((recorded[name] != recorded[name]).any() for name in names):
        advice = "Check the weights, or give it a real input, or a shape with a range such as 5x3:0..1."
        raise RecorderError("run", "there is NaN in the model's output", advice)
    for name in names:
        has_same_shape = np.shape(again.get(name)) == recorded[name].shape
        if not (has_same_shape and np.allclose(again[name], recorded[name], 1e-3, 1e-5)):
            cause = "the model is random even in eval mode, so nothing could match its recording"
            raise RecorderError(
                "run", cause, "Build it so that it does not sample, or make the noise an input."
            )

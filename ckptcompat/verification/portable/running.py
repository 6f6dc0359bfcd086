"""Runs the model, and writes the reference."""

import json
import os
import platform
import random
from collections import OrderedDict

import numpy as np
import torch
from torch.autograd import Variable

from . import building, indices, sampling, tracing, values
from .failures import RecorderError, attempt

# A larger random input is stored as the way to draw it.
_MOST_STORED = 16384
# After a softmax the gradient of the sum is rounding noise, which no other release would repeat.
_NOISE = 1e-4


class Original(object):
    """The model as its own code builds and loads it."""

    def __init__(self, job, arrays):
        self.job, self.arrays = job, arrays

    def build(self):
        return building.build(self.job)

    def built(self):
        reseed(0)
        advice = "The model's code must run under the interpreter that records."
        return attempt("usage", "the factory " + self.job["model"], advice, self.build)

    def fresh(self):
        """A loaded model, and the fields of the report that say how it was loaded."""
        model = self.built()
        return model, building.load(model, self.job["state_dicts"], self.arrays)

    def outputs(self, returned):
        return tracing.tensors_in(returned, "output")


def record(job, folder, make_original=Original):
    """Write `reference.npz` in `folder`, and return a summary of it."""
    arrays = dict(np.load(os.path.join(folder, "job.npz")))
    original = make_original(job, arrays)

    def run(gradients, seed):
        advice = "Check the shape and dtype of the input."
        return attempt("run", "the model", advice, _run, original, gradients, seed)

    model, loaded = original.fresh()
    recipes = _draw_inputs(model, job, arrays)
    del model
    # A model that calls `.numpy()` on its input allows it no gradient, and one with a cache may allow none.
    for gradients in ("all", "parameters", "none"):
        try:
            recorded, about = run(gradients, 0)
            break
        except RecorderError:
            if gradients == "none":
                raise
    _check_outputs(recorded, run("none", 1)[0])

    versions = {"torch": str(torch.__version__), "python": platform.python_version()}
    summary = dict(
        versions,
        arrays=[name for name in recorded if not name.startswith("sample.")],
        layers=sum(event["side"] == "output" for event in about["events"]),
        parameter_gradients=len(about["parameter_grads"]),
    )
    about.update(versions, args=job["args"], kwargs=job["kwargs"], drawn={}, rounded=job["rounded"])
    about.update(lost=loaded["lost_attributes"], migrated=loaded["migrated"])
    if "guess" in job:
        about["guess"] = job["guess"]
    for name, recipe in recipes.items():
        if _MOST_STORED < arrays[name].size <= sampling.MOST_DRAWN:
            about["drawn"][name] = dict(recipe, start=recorded.pop(name).reshape(-1)[:8].real.tolist())
    text = json.dumps(about, sort_keys=True).encode("ascii").decode("ascii")
    path = os.path.join(folder, "reference.npz")
    np.savez_compressed(path, format_version=sampling.FORMAT, about=text, **recorded)
    return dict(summary, **loaded)


def _draw_inputs(model, job, arrays):
    """Complete the inputs in `arrays`, and return how each random one was drawn."""
    dtype, recipes = values.floating_dtype(model), {}
    for name in job["given"]:  # As `verify` will cast them.
        arrays[name] = arrays[name].astype(dtype) if arrays[name].dtype.kind == "f" else arrays[name]
    unbounded = []
    for seed, (name, shape) in enumerate(job["shapes"]):
        recipe = recipes[name] = dict(shape, dtype=shape["dtype"] or dtype.name, seed=seed)
        kind = np.dtype(recipe["dtype"]).kind
        if kind in "iub" and not recipe["bounds"]:
            recipe["bounds"] = 0, 1
            unbounded += [name] if kind != "b" else []
        arrays[name] = sampling.drawn(recipe)

    def run(constants):
        def as_argument(name):
            array = np.full_like(arrays[name], constants[name]) if name in constants else arrays[name]
            return Variable(values.as_input(array, model))

        model(*values.rebuilt(job["args"], as_argument), **values.rebuilt(job["kwargs"], as_argument))

    model.eval()
    for name, highest in indices.highest_indices(model, unbounded, run).items() if unbounded else ():
        recipes[name]["bounds"] = 0, min(highest, int(np.iinfo(arrays[name].dtype).max))
        arrays[name] = sampling.drawn(recipes[name])
    return recipes


def reseed(seed):
    for function in (torch.manual_seed, np.random.seed, random.seed):
        function(seed)


def _run(original, gradients, seed):
    """The arrays of the reference, and what its `about` says of them."""
    model, job, arrays = original.fresh()[0], original.job, original.arrays
    recorded, leaves = OrderedDict(), OrderedDict()

    def as_argument(name):
        array = recorded[name] = arrays[name]
        requires_grad = gradients == "all" and array.dtype.kind == "f"
        variable = Variable(values.as_input(array, model), requires_grad=requires_grad)
        if variable.requires_grad:
            leaves[name] = variable
        return variable.clone()

    model.eval()
    trace = tracing.Trace(model, is_sampling=not seed)
    args, kwargs = values.rebuilt(job["args"], as_argument), values.rebuilt(job["kwargs"], as_argument)
    reseed(seed)
    outputs = original.outputs(model(*args, **kwargs))
    about = {"events": list(trace.events), "parameter_grads": {}}
    about["bfloat16"] = [name for name, output in outputs if tracing.is_bfloat16(output)]
    recorded.update((name, tracing.to_array(output)) for name, output in outputs)
    live = [output for _, output in outputs if getattr(output, "requires_grad", False)]
    if live and gradients != "none":
        parameters = tracing.trainable(model)
        of_sum = _gradients(live, np.ones, leaves, parameters)
        of_cosines = _gradients(live, tracing.cosine_weights, leaves, parameters)
        for name, gradient in of_sum.items():
            noise = _NOISE * np.abs(of_cosines[name]).sum()
            if np.isfinite(gradient).all() and np.abs(gradient).sum() >= noise:
                step = sampling.sample_step(gradient.size, "input_grad")
                kept = gradient if step == 1 else gradient.reshape(-1)[::step]
                recorded[name.replace("input", "input_grad", 1)] = kept
        reached = [(name, parameter.grad) for name, parameter in parameters if parameter.grad is not None]
        about["parameter_grads"] = trace.sample(reached, "parameter_grad")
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

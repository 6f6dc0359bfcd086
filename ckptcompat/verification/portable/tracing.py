"""Takes down what each layer is given and returns.

The same code runs under the old interpreter and under today's, so it keeps to Python 2.7 and torch 0.3.
"""

import numpy as np
import torch

from .sampling import FORMAT, sample_step, sums


def is_tensor(value):
    return torch.is_tensor(value) or isinstance(value, torch.autograd.Variable)


def is_bfloat16(tensor):
    return str(getattr(tensor, "dtype", "")) == "torch.bfloat16"


def tensors_in(value, path):
    if is_tensor(value):
        return [(path, value)]
    if isinstance(value, (list, tuple)):
        items = enumerate(value)
    elif hasattr(value, "items") and hasattr(value, "keys"):
        items = value.items()
    else:
        items = [(name, getattr(value, name, None)) for name in getattr(value, "__dataclass_fields__", ())]
    return [found for key, item in items for found in tensors_in(item, "%s.%s" % (path, key))]


def to_array(tensor):
    data = tensor.data if isinstance(tensor, torch.autograd.Variable) else tensor
    if getattr(data, "is_quantized", False):
        data = data.dequantize()
    if data.is_sparse:
        data = data.to_dense()
    if is_bfloat16(data):
        data = data.float()
    if hasattr(data, "resolve_conj"):
        data = data.resolve_conj()
    # Before 0.4 an empty tensor could not be converted.
    return np.array(data.cpu().numpy()) if data.numel() or hasattr(data, "dtype") else np.zeros(0, "float32")


def cosine_weights(shape):
    """Weights for a loss that every release computes alike, and that has a gradient even after a softmax."""
    return np.cos(np.arange(int(np.prod(shape)), dtype="float64")).reshape(tuple(shape))


def bare_names(model):
    """Each layer, by a name from which DataParallel's `module` is left out."""
    found, seen, pending = [], set(), [((), model)]
    while pending:
        path, layer = pending.pop()
        if isinstance(layer, torch.nn.DataParallel):
            pending.append((path, layer.module))
        elif id(layer) not in seen:
            seen.add(id(layer))
            found.append((".".join(path), layer))
            pending += reversed([(path + (name,), child) for name, child in layer.named_children()])
    return found


def trainable(model):
    return [
        (("%s.%s" % (path, name)).lstrip("."), parameter)
        for path, layer in bare_names(model)
        for name, parameter in layer._parameters.items()
        if parameter is not None and parameter.requires_grad
    ]


class Trace(object):
    """Hooks every layer, and lists its calls in `events`: JSON values that refer to `arrays` by name."""

    def __init__(self, model, is_sampling=True, layout=FORMAT):
        self.events, self.arrays, self.is_sampling, self.layout = [], {}, is_sampling, layout
        self._names = {}
        # The layers that have been called and have not yet returned.
        self.open_layers = []
        for name, layer in bare_names(model):
            if not hasattr(layer, "_c"):  # TorchScript takes no hooks.
                self._watch(name, layer)

    def sample(self, tensors, side):
        """Keep evenly spaced values of each named tensor in `arrays`, and return their descriptions."""
        samples = {}
        for path, tensor in tensors:
            if not getattr(tensor, "is_nested", False):
                array = to_array(tensor)
                step = sample_step(array.size, side, self.layout)
                samples[path] = {"array": self._keep(array.reshape(-1)[::step]), "shape": list(array.shape)}
                if is_bfloat16(tensor):
                    samples[path]["bfloat16"] = True
                if self.layout > 2 and step > 1 and side in ("input", "output"):
                    samples[path]["sums"] = self._keep(sums(array))
        return samples

    def _keep(self, array):
        """What one layer returns is mostly what the next is given, and is kept once."""
        key = array.dtype.str, array.tobytes()
        name = self._names.setdefault(key, "sample.%d" % len(self.arrays))
        self.arrays[name] = array.copy()
        return name

    def _watch(self, name, layer):
        def note(side, value):
            samples = self.sample(tensors_in(value, side) if self.is_sampling else [], side)
            self.events.append(
                {"layer": name, "type": type(layer).__name__, "side": side, "samples": samples}
            )

        def before(_, inputs):
            self.open_layers.append(name)
            note("input", inputs)

        def after(_, inputs, output):
            self.open_layers.pop()
            note("output", output)

        layer.register_forward_pre_hook(before)
        layer.register_forward_hook(after)

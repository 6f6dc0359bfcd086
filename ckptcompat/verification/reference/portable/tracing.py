"""Takes down what each layer is given and returns.

The same code runs under the old interpreter and under today's, so it keeps to Python 2.7 and torch 0.3.
"""

import numpy as np
import torch

# Of a larger tensor only about this many values are kept.
SAMPLE_SIZES = {"input": 4096, "output": 65536}


def sample_step(size, side):
    """It is odd, so that the sample does not keep to one column."""
    return 1 if size <= SAMPLE_SIZES[side] else (size // SAMPLE_SIZES[side] + 1) | 1


def is_tensor(value):
    return torch.is_tensor(value) or isinstance(value, torch.autograd.Variable)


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
    if str(getattr(data, "dtype", "")) == "torch.bfloat16":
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

    def __init__(self, model, is_sampling=True):
        self.events, self.arrays, self.is_sampling = [], {}, is_sampling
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
                array, name = to_array(tensor), "sample.%d" % len(self.arrays)
                self.arrays[name] = array.reshape(-1)[:: sample_step(array.size, side)].copy()
                samples[path] = {"array": name, "shape": list(array.shape)}
        return samples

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

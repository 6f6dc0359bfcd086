"""Makes arguments out of their outline, which is JSON that refers to arrays by name."""

from collections import OrderedDict

import numpy as np
import torch

from .tracing import to_array

# Then no tensor had zero dimensions, and an empty one had no shape.
IS_BEFORE_0_4 = not hasattr(torch, "no_grad")


def to_tensor(array):
    if array.dtype.kind == "b" and not hasattr(torch, "BoolTensor"):
        array = array.astype("uint8")
    if IS_BEFORE_0_4 and not array.size:
        return torch.from_numpy(np.zeros(1, array.dtype)).new()
    return torch.from_numpy(np.array(array, ndmin=int(IS_BEFORE_0_4), order="C"))


def rebuilt(outline, convert):
    if "array" in outline:
        return convert(outline["array"])
    if "dict" in outline:
        return OrderedDict((key, rebuilt(item, convert)) for key, item in outline["dict"])
    for kind in (list, tuple):
        if kind.__name__ in outline:
            return kind(rebuilt(item, convert) for item in outline[kind.__name__])
    return outline["value"]


def floating_dtype(model):
    dtypes = (to_array(parameter).dtype for parameter in model.parameters())
    return next((dtype for dtype in dtypes if dtype.kind == "f"), np.dtype("float32"))


def drawn(shape, model):
    dtype = np.dtype(shape["dtype"] or floating_dtype(model))
    bounds, lengths = shape["bounds"], shape["lengths"]
    if dtype.kind in "fc":
        values = np.random.uniform(bounds[0], bounds[1], lengths) if bounds else np.random.randn(*lengths)
        return values.astype(dtype)
    sizes = [layer.num_embeddings for layer in model.modules() if hasattr(layer, "num_embeddings")]
    low, high = bounds or (0, min(sizes) - 1 if sizes and dtype.kind != "b" else 1)
    return np.random.randint(int(low), int(high) + 1, lengths).astype(dtype)

"""Makes arguments out of their outline, which is JSON that refers to arrays by name."""

from collections import OrderedDict

import numpy as np
import torch

from .failures import RecorderError
from .tracing import is_bfloat16, to_array

# Then no tensor had zero dimensions, and an empty one had no shape.
IS_BEFORE_0_4 = not hasattr(torch, "no_grad")


def to_tensor(array):
    if not isinstance(array, np.ndarray):  # Only ckptcompat's own interpreter is given anything else.
        return array
    if array.dtype.kind == "b" and not hasattr(torch, "BoolTensor"):
        array = array.astype("uint8")
    if IS_BEFORE_0_4 and not array.size:
        return torch.from_numpy(np.zeros(1, array.dtype)).new()
    return torch.from_numpy(np.array(array, ndmin=int(IS_BEFORE_0_4), order="C"))


class Settings(dict):
    """A checkpoint's saved settings, by key or by attribute."""

    def __init__(self, *args):
        super(Settings, self).__init__(*args)
        self.__dict__ = self


class Withheld(object):
    """A saved value that is not handed over. Using it raises."""

    def __init__(self, cause):
        self._cause = cause

    def _refuse(self, *_):
        raise RecorderError("usage", self._cause, "Give it as an argument of the factory.")

    __bool__ = __nonzero__ = __eq__ = __ne__ = __str__ = __iter__ = __len__ = __hash__ = _refuse


def rebuilt(outline, convert):
    if "withheld" in outline:
        return Withheld(outline["withheld"])
    if "settings" in outline:
        return Settings((key, rebuilt(item, convert)) for key, item in outline["settings"])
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


def as_input(array, model):
    """NumPy has no bfloat16, so the floats for such a model are stored wider than it takes them."""
    floats = (p for p in model.parameters() if "float" in str(getattr(p, "dtype", "")))
    is_narrow = array.dtype.kind == "f" and is_bfloat16(next(floats, None))
    return to_tensor(array).to(torch.bfloat16) if is_narrow else to_tensor(array)

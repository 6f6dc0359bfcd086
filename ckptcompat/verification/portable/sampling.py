"""What a reference keeps of a tensor that it cannot keep whole."""

import numpy as np

# About this many values are kept of a larger tensor, by the format of the reference.
_SIZES = {
    2: {"input": 4096, "output": 65536, "parameter_grad": 4096},
    3: {"input": 1024, "output": 1024, "parameter_grad": 1024, "input_grad": 65536},
}
FORMAT = 3
# A reference may have its reader draw no larger input.
MOST_DRAWN = 2**27
# A prime, so that no sum keeps to one column.
_SUMS = 61
# Larger values are masks, which may be infinite.
_LARGEST = 1e4


def sample_step(size, side, layout=FORMAT):
    """It shares no factor with the size, so that the sample does not keep to some columns or channels."""
    most = _SIZES[layout].get(side, size)
    if size <= most:
        return 1
    step = (size // most + 1) | 1
    while layout > 2 and _common_factor(size, step) > 1:
        step += 2
    return step


def _common_factor(one, other):
    return _common_factor(other, one % other) if other else one


def sums(array):
    """A few weighted sums in which every value takes part. They show a fault that a sample steps over."""
    values = np.zeros(-(-array.size // _SUMS) * _SUMS)
    values[: array.size] = array.reshape(-1).real
    values = np.clip(np.nan_to_num(values), -_LARGEST, _LARGEST)
    rows = values.reshape(-1, _SUMS)
    weights = np.random.RandomState(0).randn(len(rows)) / np.sqrt(len(rows))
    return np.dot(weights, rows).astype(array.real.dtype if array.dtype.kind in "fc" else "float64")


def drawn(recipe):
    """Random values that every release of NumPy draws alike."""
    random, dtype = np.random.RandomState(recipe["seed"]), np.dtype(recipe["dtype"])
    bounds, lengths = recipe["bounds"], recipe["lengths"]
    if dtype.kind not in "fc":
        return random.randint(int(bounds[0]), int(bounds[1]) + 1, lengths).astype(dtype)
    return (random.uniform(bounds[0], bounds[1], lengths) if bounds else random.randn(*lengths)).astype(dtype)

"""Gives the model the tensors that its pickle held outside the state dict, as `load_state_dict` does."""

import numbers
from collections import deque

import numpy as np
import torch
from torch.autograd import Variable

from .tracing import to_array
from .values import IS_BEFORE_0_4, to_tensor


def restore(layer, steps, array, was_array):
    """Return whether the layer has a place for it."""
    holders = [layer]
    for step in steps:
        holders.append(value_at(holders[-1], step))
    value = _like(holders.pop(), array, was_array)
    if value is None:
        return False
    for step in reversed(steps):
        holder = holders.pop()
        if isinstance(holder, tuple):
            index = step if isinstance(step, int) else holder._fields.index(step)
            value = tuple.__new__(type(holder), holder[:index] + (value,) + holder[index + 1 :])
            continue
        if isinstance(holder, (list, deque)) or (isinstance(holder, dict) and step in holder):
            holder[step] = value
        else:
            setattr(holder, step, value)
        break
    return True


def value_at(holder, step):
    """None if there is no such value. The file names the step, so it runs no property."""
    if isinstance(holder, (list, tuple, deque)) and isinstance(step, int):
        return holder[step] if 0 <= step < len(holder) else None
    if isinstance(holder, (type, type(np))) or str(step).startswith("__"):
        return None
    own = getattr(holder, "__dict__", {})
    tables = [holder if isinstance(holder, dict) else {}, own]
    tables += [own.get(registry, {}) for registry in ("_buffers", "_parameters", "_modules")]
    for table in tables:
        if step in table:
            return table[step]
    is_slot = step in getattr(type(holder), "__slots__", ())
    return getattr(holder if is_slot else type(holder), str(step), None)


def is_tensor(value):
    return torch.is_tensor(value) or isinstance(value, Variable)


def _like(held, array, was_array):
    if isinstance(held, numbers.Real):
        return array.copy() if was_array else to_tensor(array)
    if not (is_tensor(held) or isinstance(held, np.ndarray)) or getattr(held, "is_sparse", False):
        return None
    old = to_array(held) if is_tensor(held) else held
    if old.shape != array.shape and {old.shape, array.shape} != {(), (1,)}:
        return None
    array = array.reshape(old.shape)
    if not is_tensor(held):
        return array.copy()
    tensor = to_tensor(array.astype(old.dtype) if old.dtype.kind == "f" else array)
    if isinstance(held, torch.nn.Parameter):
        return torch.nn.Parameter(tensor, held.requires_grad)
    return Variable(tensor) if IS_BEFORE_0_4 and isinstance(held, Variable) else tensor

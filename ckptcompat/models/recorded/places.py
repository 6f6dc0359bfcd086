"""Reads and replaces a value inside a live layer: in an attribute, a list, a dict or a helper object."""

import inspect
from collections import deque
from types import MemberDescriptorType, ModuleType
from typing import Any

from torch import nn

from ckptcompat.core.recorded import Steps

ABSENT = object()


def value_at(holder: Any, steps: Steps) -> Any:
    """The value, or `ABSENT`. The file names the steps, so they run no property and enter no namespace."""
    for step in steps:
        if isinstance(holder, type | ModuleType) or str(step).startswith("__"):
            return ABSENT
        if (table := _table(holder, step)) is not None:
            holder = table[step]
        elif isinstance(step, str) and holder is not ABSENT:
            found = inspect.getattr_static(holder, step, ABSENT)
            holder = getattr(holder, step, ABSENT) if isinstance(found, MemberDescriptorType) else found
        else:
            return ABSENT
    return holder


def put(holder: Any, steps: Steps, value: Any) -> Any:
    """Replace a value that `value_at` finds. Returns the holder, which is a new one if it is a tuple."""
    step, old = steps[0], value_at(holder, steps[:1])
    new = put(old, steps[1:], value) if steps[1:] else value
    if new is old:
        return holder
    if isinstance(holder, tuple) and isinstance(step, int):
        return tuple.__new__(type(holder), (*holder[:step], new, *holder[step + 1 :]))
    if (table := _table(holder, step)) is None:
        object.__setattr__(holder, str(step), new)
        return holder
    table[step] = new
    if table is holder and step in getattr(holder, "__dict__", ()):  # An attribute dict keeps it twice.
        vars(holder)[step] = new
    return holder


def _table(holder: Any, step: str | int) -> Any:
    """The sequence or dict in which `holder` keeps what is at `step`."""
    if isinstance(holder, list | tuple | deque) and isinstance(step, int):
        return holder if 0 <= step < len(holder) else None
    tables: list[Any] = [holder] if isinstance(holder, dict) else []
    tables.append(getattr(holder, "__dict__", ()))
    if isinstance(holder, nn.Module):
        tables += holder._buffers, holder._parameters, holder._modules
    return next((table for table in tables if step in table), None)

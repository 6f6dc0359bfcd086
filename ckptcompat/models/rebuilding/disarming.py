"""Finds the places by which a file could have torch, NumPy or `copy` call what it chooses."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from ckptcompat.formats.pickles.records import Call, PersistentId
from ckptcompat.models.layers.pickled import REGISTRIES
from ckptcompat.models.rebuilding.stand_ins import StandIn

# NumPy and torch read memory at the address that such an attribute gives.
_ADDRESSES = "__array_interface__", "__cuda_array_interface__"
_HARMLESS = Tensor, StandIn, type(None)


class Trigger(NamedTuple):
    field: str
    # Where the value lies: in the fields themselves, or in a dict that is that field.
    holder: dict[Any, Any]
    key: str


def triggers(cls: type, fields: dict[Any, Any]) -> Iterator[Trigger]:
    """The fields that would be used in the place of a method, or of a special attribute."""
    for name, value in dict.items(fields):
        if not isinstance(name, str) or type(value) is StandIn:
            continue
        if name in _ADDRESSES or (callable(value) and _is_method(cls, name)):
            yield Trigger(name, fields, name)
        elif name in REGISTRIES and isinstance(value, dict):  # They are attributes too.
            for key, member in dict.items(value):
                if isinstance(key, str) and _is_special(key) and not isinstance(member, _HARMLESS):
                    yield Trigger(name, value, key)


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _is_method(cls: type, name: str) -> bool:
    return _is_special(name) or inspect.isroutine(inspect.getattr_static(cls, name, None))


def records_within(root: Any, is_holder: Callable[[Call], bool]) -> set[int]:
    """The ids of the records that lie, at any depth, inside a call for which `is_holder` is true."""
    outside, inside, pending = set[int](), set[int](), [(root, False)]
    while pending:
        record, is_inside = pending.pop()
        seen = inside if is_inside else outside
        if isinstance(record, str | bytes | int | float | None) or id(record) in seen:
            continue
        seen.add(id(record))
        parts: Any = ()
        if isinstance(record, Call):
            is_inside = is_inside or is_holder(record)
            parts = record.args, record.kwargs, record.state, record.items, record.entries
        elif isinstance(record, list | tuple):
            parts = record
        elif isinstance(record, PersistentId):
            parts = (record.target,)
        pending += ((part, is_inside) for part in parts)
    return inside

"""Makes and fills instances of trusted classes as pickle does, as far as an honest pickle could ask."""

import enum
import inspect
from collections import OrderedDict
from types import MemberDescriptorType
from typing import Any

from ckptcompat.formats.pickles.records import Call

# The types whose subclasses protocols 0 and 1 make from a value of the type itself.
_BASES = tuple, str, bytes, int, float, list, set, frozenset


def has_own_pickling(cls: Any) -> bool:
    return cls.__reduce__ is not object.__reduce__ or cls.__reduce_ex__ is not object.__reduce_ex__


def may_make(cls: Any, record: Call) -> bool:
    """Whether pickling an instance can give this record. If not, the file is trying to call the class."""
    if cls.__reduce__ is OrderedDict.__reduce__:  # Python 2 gives it its entries.
        return [*map(type, record.args)] in ([], [list])
    if has_own_pickling(cls):
        return True
    takes_arguments = issubclass(cls, _BASES) or any(hasattr(cls, f"__getnewargs{x}__") for x in ("", "_ex"))
    return record.is_instance and (takes_arguments or not (record.args or record.kwargs))


def make(cls: Any, record: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not record.is_instance or issubclass(cls, enum.Enum):
        return cls(*args)
    base: Any = next((base for base in _BASES if issubclass(cls, base)), None)
    if base and record.is_from_base:
        value = base.__new__(cls, *args)
        if base in (list, set):
            base.__init__(value, *args)
        return value
    return cls.__new__(cls, *args, **kwargs)


def add(value: Any, items: list[Any], entries: list[tuple[Any, Any]]) -> None:
    # Through the class, since a field of the instance is the file's choice.
    for item in items:
        type(value).append(value, item)
    for key, item in entries:
        value[key] = item


def set_state(value: Any, state: Any) -> None:
    if own := getattr(type(value), "__setstate__", None):
        own(value, state)
        return
    fields, slots = state if isinstance(state, tuple) else (state, None)
    if fields:
        vars(value).update(fields)
    for name, field in (slots or {}).items():
        # Not `setattr`, by which the file could pick any property's setter.
        if not isinstance(slot := inspect.getattr_static(type(value), name, None), MemberDescriptorType):
            raise TypeError(f"it has no slot {name!r}")
        slot.__set__(value, field)

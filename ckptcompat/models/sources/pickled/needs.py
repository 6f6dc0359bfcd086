"""Finds the stand-ins without which a rebuilt model cannot run."""

import inspect
from collections.abc import Iterator
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

from torch import nn

from ckptcompat.models.rebuilding.stand_ins import DictStandIn, Inert, ListStandIn

_DEEPEST = 4


class Need(NamedTuple):
    # Of a class or function, as the file has it.
    name: str
    is_instance: bool


def needed(model: nn.Module) -> list[Need]:
    """What its layers, their hooks, and the fields that their `forward` reads, stand in for."""
    found: list[Any] = []
    for layer in model.modules():
        if isinstance(layer, Inert):
            found.append(layer)
            continue
        for name, value in vars(layer).items():
            is_hook = name.startswith(("_forward_", "_backward_", "_state_dict_", "_load_state_dict_"))
            if is_hook or name in _read_by_forward(type(layer)):  # type: ignore[arg-type]
                found += _stand_ins(value, _DEEPEST)
    return [*dict.fromkeys(Need(each.__absent__.name, bool(vars(each))) for each in found)]


def _stand_ins(value: Any, depth: int) -> Iterator[Any]:
    # Those of dicts and lists hold all that the real ones did, and answer alike.
    if isinstance(value, DictStandIn | ListStandIn):
        return
    if isinstance(value, Inert):
        yield value
    elif depth and isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _stand_ins(item, depth - 1)


@cache
def _read_by_forward(kind: type) -> set[str]:
    """The attribute names in the code of `forward`, and of the methods that it names."""
    names, pending = {"forward"}, ["forward"]
    while pending:
        name = pending.pop()
        for base in kind.__mro__[: kind.__mro__.index(nn.Module)]:
            member = vars(base).get(name)
            function = member.fget if isinstance(member, property) else member
            while function is not None:  # A decorator may read fields too.
                if inspect.isfunction(function):
                    pending += (new := set(_names_in(function.__code__)) - names - {"__init__"})
                    names |= new
                function = getattr(function, "__wrapped__", None)
    return names


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)

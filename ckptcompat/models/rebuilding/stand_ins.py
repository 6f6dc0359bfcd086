"""What comes back for a class or function that is not trusted: all of its data, and none of its behaviour."""

import inspect
import re
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from ckptcompat.core.errors import IncompatibleError
from ckptcompat.core.text import printable


class Absent(NamedTuple):
    """The class or function that a stand-in replaces."""

    name: str
    next_step: str


class _Unanswerable(IncompatibleError, TypeError):
    """Libraries probe a value with `len` or `iter`, and expect a TypeError if it has neither."""


class Inert:
    # In a slot, so that `vars` gives the saved fields alone.
    __slots__ = ()
    __absent__: Absent

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        name, next_step = self.__absent__
        raise IncompatibleError(f"{name} cannot be called, since the file's code is never run", next_step)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """Copied or saved again, it keeps the name of what it stands for."""
        items = list.__iter__(self) if isinstance(self, list) else None
        entries = iter(dict.items(self)) if isinstance(self, dict) else None
        fields = (
            torch.optim.Optimizer.__getstate__(self)
            if isinstance(self, torch.optim.Optimizer)
            else vars(self)
        )
        return blank, (type(self), *self.__absent__), dict(fields) or None, items, entries

    def _refuse(self, use: str) -> NoReturn:
        name, next_step = self.__absent__
        raise _Unanswerable(f"the stand-in for {name} cannot be {use}", next_step)

    def _lacks(self, field: str) -> AttributeError:
        if field.startswith("__"):
            return AttributeError(field)
        name, next_step = self.__absent__
        return AttributeError(printable(f"the stand-in for {name} has no field {field!r}. {next_step}"))

    def _title(self) -> str:
        return f"StandIn[{printable(self.__absent__.name)}]"


class StandIn(Inert):
    """An object, a class or a function. It refuses what only the real one could answer."""

    __slots__ = ("__absent__", "__dict__")
    __hash__ = object.__hash__

    def __getattr__(self, name: str) -> Any:
        raise self._lacks(name)

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return self._as_tuple("indexed")[key]
        if key not in vars(self):
            self._refuse(f"asked for {key!r}")
        return vars(self)[key]

    def __contains__(self, key: object) -> bool:
        return (isinstance(key, str) and key in vars(self)) or key in self._as_tuple("searched")

    def __iter__(self) -> Iterator[Any]:
        return iter(self._as_tuple("iterated"))

    def __len__(self) -> int:
        return len(self._as_tuple("measured"))

    def __bool__(self) -> bool:
        match vars(self).get("__args__"):
            case (int() | float() | str() as value,) if not value:  # False for an IntEnum, true for an Enum.
                self._refuse("tested for truth")
        return True

    def __eq__(self, other: object) -> bool:
        if other is not self and self._may_stand_for(other):
            self._refuse("compared")
        return other is self

    def __repr__(self) -> str:
        return f"{self._title()}({printable(', '.join(map(str, vars(self))))})"

    def _as_tuple(self, use: str) -> tuple[Any, ...]:
        self._refuse(use)

    def _may_stand_for(self, other: object) -> bool:
        if isinstance(other, Inert):
            return other.__absent__.name == self.__absent__.name
        arguments = vars(self).get("__args__", ())
        if isinstance(other, int | float | str) and [*map(type, arguments)] == [type(other)]:
            return bool(arguments[0] == other)
        if isinstance(other, tuple) and arguments:
            return len(other) == len(arguments)
        is_code = isinstance(other, type) or inspect.isroutine(other)
        name = getattr(other if is_code else type(other), "__name__", "")
        return name in re.split(r"[. ]", self.__absent__.name)[-2:]  # An Enum's member may follow its class.


class TupleStandIn(StandIn):
    """A named tuple: an instance that has several arguments and nothing else."""

    __slots__ = ()

    def _as_tuple(self, use: str) -> tuple[Any, ...]:
        return tuple(vars(self)["__args__"])


class Interpolation(StandIn):
    """A value that OmegaConf works out when it is read. Its text would pass for a true or a path."""

    __slots__ = ()

    def __bool__(self) -> NoReturn:
        self._refuse("tested for truth")

    def __str__(self) -> NoReturn:
        self._refuse("used as text")

    def _may_stand_for(self, other: object) -> bool:
        return True


class DictStandIn(Inert, dict[Any, Any]):
    """A dict of some subclass. Its entries can be read and set as attributes too."""

    __slots__ = ("__absent__", "__dict__")

    def __getattr__(self, name: str) -> Any:
        if name in self and not name.startswith("__"):
            return self[name]
        raise self._lacks(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") and name not in self:
            object.__setattr__(self, name, value)
        else:
            vars(self).pop(name, None)
            self[name] = value


class ListStandIn(Inert, list[Any]):
    __slots__ = ("__absent__", "__dict__")


class ModuleStandIn(Inert, nn.Module):
    """A module with its weights and its children, which cannot compute."""

    __slots__ = ("__absent__",)
    forward = Inert.__call__

    def __getattr__(self, name: str) -> Any:
        try:
            return nn.Module.__getattr__(self, name)
        except AttributeError:
            raise self._lacks(name) from None

    def __getitem__(self, key: int | str) -> Any:
        return getattr(self, key) if isinstance(key, str) else [*self._modules.values()][key]

    def _get_name(self) -> str:
        return self._title()


class OptimizerStandIn(Inert, torch.optim.Optimizer):
    """An optimizer that gives its `state_dict()`, and cannot step."""

    __slots__ = ("__absent__",)
    step = Inert.__call__


def blank(kind: Any, name: str, next_step: str) -> Any:
    """A stand-in of this kind, still without its fields."""
    value = kind.__new__(kind)
    object.__setattr__(value, "__absent__", Absent(name, next_step))
    return value


def of_config(tree: Any, absent: Absent, leaf: Callable[[Any], Any], made: dict[int, Any]) -> Any:
    """The plain values of a config, with attribute access at every level."""
    if type(tree) not in (dict, OrderedDict, list):
        return leaf(tree)
    if id(tree) not in made:
        if isinstance(tree, list):
            made[id(tree)] = [of_config(item, absent, leaf, made) for item in tree]
        else:
            made[id(tree)] = config = blank(DictStandIn, *absent)
            dict.update(config, {key: of_config(item, absent, leaf, made) for key, item in tree.items()})
    return made[id(tree)]

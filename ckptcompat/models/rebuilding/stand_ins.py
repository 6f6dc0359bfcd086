"""What comes back for a class or function that is not trusted: all of its data, and none of its behaviour."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from ckptcompat.core.errors import IncompatibleError
from ckptcompat.core.text import printable


class Absent(NamedTuple):
    """The class or function that a stand-in replaces."""

    name: str
    next_step: str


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

    def _lacks(self, field: str) -> AttributeError:
        if field.startswith("__"):
            return AttributeError(field)
        name, next_step = self.__absent__
        return AttributeError(printable(f"the stand-in for {name} has no field {field!r}. {next_step}"))

    def _title(self) -> str:
        return f"StandIn[{printable(self.__absent__.name)}]"


class StandIn(Inert):
    """An object, a class or a function. The arguments of a call, or of a named tuple, are its items."""

    __slots__ = ("__absent__", "__dict__")

    def __getattr__(self, name: str) -> Any:
        raise self._lacks(name)

    def __getitem__(self, key: Any) -> Any:
        return (vars(self) if isinstance(key, str) else vars(self).get("__args__", ()))[key]

    def __contains__(self, key: object) -> bool:
        return key in [*self]

    def __iter__(self) -> Iterator[Any]:
        return iter(vars(self).get("__args__") or vars(self))

    def __repr__(self) -> str:
        return f"{self._title()}({printable(', '.join(map(str, vars(self))))})"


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


def of_config(tree: Any, absent: Absent, made: dict[int, Any]) -> Any:
    """The plain values of a config, with attribute access at every level."""
    if type(tree) not in (dict, OrderedDict, list):
        return tree
    if id(tree) not in made:
        if isinstance(tree, list):
            made[id(tree)] = [of_config(item, absent, made) for item in tree]
        else:
            made[id(tree)] = config = blank(DictStandIn, *absent)
            dict.update(config, {key: of_config(item, absent, made) for key, item in tree.items()})
    return made[id(tree)]

"""Gives a live object the values that stock torch would hand it, in place of the plain ones of the tree.

An author's class is never looked up by the name in a file. The live object shows what belongs in each place.
"""

import copy
import dataclasses
import enum
from collections import Counter, OrderedDict
from collections.abc import Mapping
from functools import partial
from types import MemberDescriptorType
from typing import Any

import numpy as np
import torch
from torch import nn

from ckptcompat.core.errors import IncompatibleError
from ckptcompat.core.keys import is_extra_state
from ckptcompat.core.originals import Original, Originals
from ckptcompat.core.reports import Change, Finding, Grade
from ckptcompat.core.text import dotted
from ckptcompat.core.tree import Tensor, TreePath
from ckptcompat.engine import steps
from ckptcompat.formats.pickles.builders import optimizers
from ckptcompat.formats.pickles.builders.enums import may_be_enum
from ckptcompat.formats.pickles.builders.python import attributes_of
from ckptcompat.formats.pickles.records import Call, name_of, pairs_of
from ckptcompat.models import standard_values
from ckptcompat.models.describe import state_of
from ckptcompat.models.rebuilding.instances import has_own_pickling
from ckptcompat.tensors.bridge import Materializer

# In place of a live value, where the live object has none.
_ABSENT: Any = object()
_PLAIN = type(None), bool, int, float, complex, str, bytes, bytearray, list, tuple, set, dict
_DATA = torch.Tensor, np.generic, np.ndarray, torch.dtype, torch.device, torch.layout, torch.qscheme
# What a row of the table, or an instance, raises on data that is not as its class writes it.
_UNFIT = ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError


class _Unrestorable(Exception):
    def __init__(self, what: str, path: TreePath) -> None:
        self.what, self.path = what, path


class Reviver:
    """Reads the states of live objects. `loaded` are the objects that get their own state from this load."""

    def __init__(self, originals: Originals, reader: Materializer, loaded: list[object]) -> None:
        self._originals, self._reader, self._loaded = originals, reader, set(map(id, loaded))
        self._done: dict[int, tuple[Any, Any]] = {}
        self._open: set[int] = set()
        self._notes: dict[tuple[Grade, str], dict[str, None]] = {}

    def changes(self) -> list[Change]:
        return [Change(steps.OBJECT.id, *kind, keys=tuple(keys)) for kind, keys in self._notes.items()]

    def state(self, node: Mapping[Any, Any], live: Mapping[Any, Any], path: TreePath) -> dict[Any, Any]:
        """The state of an optimizer or a scheduler. `live` is what it would save itself."""
        try:
            return {
                key: self._value(item, live.get(key, _ABSENT), (*path, key)) for key, item in node.items()
            }
        except _Unrestorable as error:
            place = dotted(error.path)
            cause = f"{place} is {error.what}, which cannot be rebuilt without running the file's code"
            next_step = (
                "Give the live object such a value there (a step may do so), or load the weights alone."
            )
            raise IncompatibleError(cause, next_step, [Finding("object-mismatch", (place,), cause)]) from None

    def entries(self, entries: Mapping[str, Any], model: nn.Module, path: TreePath) -> dict[str, Any]:
        """Those entries of a state dict that are not weights."""
        others = {key: v for key, v in entries.items() if is_extra_state(key) or not isinstance(v, Tensor)}
        return self.state(others, state_of(model), path) if others else {}

    def _value(self, node: Any, live: Any, path: TreePath) -> Any:
        """What a live object gets for one value. If that cannot be rebuilt, it keeps its own."""
        try:
            return self._revive(node, live, path)
        except _Unrestorable as error:
            if live is _ABSENT:
                raise
            self._note(Grade.LOSSY, f"kept the live value, since {error.what} cannot be rebuilt", path)
            return live

    def _note(self, grade: Grade, message: str, path: TreePath) -> None:
        self._notes.setdefault((grade, message), {})[dotted(path)] = None

    def _revive(self, node: Any, live: Any, path: TreePath) -> Any:
        if id(node) in self._done:
            return self._done[id(node)][1]
        if id(live) in self._loaded:
            return live
        if original := self._originals.get(id(node)):
            if id(node) in self._open:
                raise _Unrestorable("an object that holds itself", path)
            self._open.add(id(node))
            try:
                value = self._as_saved(original, live, path)
            finally:
                self._open.remove(id(node))
        else:
            value = self._as_live(self._plain(node, live, path), live, path)
        if isinstance(node, dict | list | Tensor):  # What was shared stays shared.
            self._done[id(node)] = node, value
        return value

    def _plain(self, node: Any, live: Any, path: TreePath) -> Any:
        """The node in its own type, with its parts revived."""
        if isinstance(node, dict):
            own = live if isinstance(live, Mapping) else getattr(live, "__dict__", {})
            kind = (
                OrderedDict
                if isinstance(node, OrderedDict)
                else Counter
                if isinstance(node, Counter)
                else dict
            )
            value: dict[Any, Any] = kind()
            for key, item in node.items():
                key = self._revive(key, _ABSENT, path)
                value[key] = self._value(item, own[key] if key in own else _ABSENT, (*path, key))  # noqa: SIM401
            if hasattr(node, "_metadata"):
                vars(value)["_metadata"] = self._reader.tree(node._metadata)
            return value
        if isinstance(node, list | tuple):
            others = [*live] if isinstance(live, list | tuple) else []
            return type(node)(self._item(item, others, index, path) for index, item in enumerate(node))
        if isinstance(node, set):
            return {self._revive(member, _ABSENT, path) for member in node}
        value = self._reader.tree(node)
        # An optimizer adopts the tensors that it is given, and would go on to write to the caller's.
        return value.clone() if self._reader.is_borrowed(value) else value

    def _item(self, node: Any, others: list[Any], index: int, path: TreePath) -> Any:
        if index < len(others):
            return self._value(node, others[index], (*path, index))
        # A history has grown, and its first item shows the class of the later ones, but not their value.
        is_object = id(node) in self._originals and others and not callable(others[0])
        return self._revive(node, others[0] if is_object else _ABSENT, (*path, index))

    def _as_saved(self, original: Original, live: Any, path: TreePath) -> Any:
        node, record, convert = original
        if convert is None:
            return record if isinstance(record, bytes) else record.copy()
        if isinstance(record, int):
            return record
        name = record.name if isinstance(record, Call) else name_of(record)
        if isinstance(node, Tensor) and name not in standard_values.BUILDERS:
            self._note(Grade.LOSSY, "gave a plain tensor for one of a subclass, or with attributes", path)
            return self._plain(node, live, path)

        def part(record: Any, live: Any = _ABSENT, *keys: Any) -> Any:
            return self._value(convert(record), live, (*path, *keys))

        try:
            if isinstance(record, Call) and (build := standard_values.BUILDERS.get(name)):
                return build(
                    standard_values.Saved(record, partial(self._plain, node, live, path), part, live)
                )
            if isinstance(live, enum.Enum) and isinstance(record, Call):
                return _member(type(live), record, part)
            if isinstance(record, Call) and isinstance(node, dict) and optimizers.builder_for(record):
                return self._stateful(node, live, name, path)
            if (
                isinstance(record, Call)
                and record.is_instance
                and _is_class_of(name, live)
                and not isinstance(live, nn.Module)
            ):
                return _instance(record, live, part)
        except _UNFIT:
            raise _Unrestorable(f"a {name}", path) from None
        if callable(live) and not isinstance(live, nn.Module):
            self._check_function(record, live, path)
            return live
        raise _Unrestorable(f"a {name}" if isinstance(record, Call) else name, path)

    def _stateful(self, state: dict[Any, Any], live: Any, name: str, path: TreePath) -> Any:
        """A scheduler or an optimizer inside another's state, which reading turned into its own state."""
        if type(live) is dict:
            return self._plain(state, live, path)
        if not _is_class_of(name, live) or isinstance(live, torch.optim.Optimizer):
            raise TypeError
        # Stock torch would tie it to a copy of the optimizer, on which its steps are lost.
        twin = copy.deepcopy(live, {id(live.optimizer): live.optimizer})
        own = {key: item for key, item in state.items() if key != "__optimizer__"}
        twin.load_state_dict(self._plain(own, live.state_dict(), path))
        return twin

    def _check_function(self, record: Any, live: Any, path: TreePath) -> None:
        match record:
            case Call(callee, (_, str(method))) if name_of(callee) == "builtins.getattr":
                name = method
            case _:
                name = name_of(record).rpartition(".")[2]
        if name != getattr(live, "__name__", None):
            self._note(Grade.ASSUMED, "kept the live function, which may not be the one that was saved", path)

    def _as_live(self, plain: Any, live: Any, path: TreePath) -> Any:
        """Where the live object has no plain value, a plain one is a stand-in that a migration left."""
        if isinstance(live, enum.Enum) and isinstance(plain, str | int | float | tuple):
            return self._as_member(plain, type(live), path)
        if type(plain) in (int, float, tuple) and _passes_for_an_enum(live):
            raise _Unrestorable(f"a {type(live).__name__} that was saved as plain data", path)
        if not isinstance(plain, dict | list | set | str | torch.Tensor) or type(plain) is type(live):
            return plain
        if (value := standard_values.like(live, plain)) is not None:
            self._note(Grade.ASSUMED, "gave a plain value the type that the live one has", path)
            return value
        if live is _ABSENT or type(live) in (*_PLAIN, OrderedDict, Counter) or isinstance(live, _DATA):
            return plain
        if not isinstance(plain, dict | list | str) or isinstance(live, type(plain)):
            return plain
        raise _Unrestorable(f"a {type(live).__name__} that was saved as plain data", path)

    def _as_member(self, plain: Any, kind: type[enum.Enum], path: TreePath) -> Any:
        if isinstance(plain, enum.Enum):  # The caller's own, from a mapping.
            return plain
        try:
            member = kind(plain)
        except _UNFIT:
            raise _Unrestorable(f"a value that {kind.__name__} lacks", path) from None
        self._note(Grade.ASSUMED, "gave a plain value the type that the live one has", path)
        return member


def _is_class_of(name: str, live: object) -> bool:
    """By the bare name, since code moves."""
    return live is not _ABSENT and name.rpartition(".")[2] == type(live).__name__


def _passes_for_an_enum(live: object) -> bool:
    """Whether reading may have left a bare number of such an object."""
    kind = type(live)
    is_number = isinstance(live, (int, float, tuple, *_DATA))
    return not is_number and has_own_pickling(kind) and may_be_enum(f"{kind.__module__}.{kind.__name__}")


def _member(kind: type[enum.Enum], record: Call, part: Any) -> enum.Enum:
    match record:
        case Call(callee, (owner, str(name))) if name_of(callee) == "builtins.getattr":
            if name_of(owner).rpartition(".")[2] == kind.__name__:
                return kind[name]
        case Call(callee, (value,)) if name_of(callee).rpartition(".")[2] == kind.__name__:
            return kind(part(value))
    raise TypeError


def _instance(record: Call, live: Any, part: Any) -> Any:
    """Another object of the live one's class, if all that pickle would do is to set its fields."""
    kind: Any = type(live)
    if isinstance(live, tuple) and hasattr(kind, "_fields"):
        return kind._make(part(*pair) for pair in zip(record.args, live, strict=True))
    if getattr(getattr(kind, "__setstate__", None), "__module__", "") == "dataclasses":  # Frozen, with slots.
        names = [field.name for field in dataclasses.fields(kind)]
        fields = zip(names, record.state, strict=True)
        (value := kind.__new__(kind)).__setstate__([part(x, getattr(live, name), name) for name, x in fields])
        return value
    if record.args or record.kwargs or has_own_pickling(kind) or hasattr(kind, "__setstate__"):
        raise TypeError
    value = kind.__new__(kind)
    for key, field in attributes_of(record.state):
        slot = getattr(kind, key, None)
        if isinstance(slot, MemberDescriptorType):
            slot.__set__(value, part(field, getattr(live, key, _ABSENT), key))
        elif key != "__state__":
            vars(value)[key] = part(field, vars(live).get(key, _ABSENT), key)
        else:
            raise TypeError
    for key, item in pairs_of(record):
        dict.__setitem__(value, key := part(key), part(item, dict.get(live, key, _ABSENT), key))
    if record.items:
        list.extend(value, part(record.items, [*live]))
    return value

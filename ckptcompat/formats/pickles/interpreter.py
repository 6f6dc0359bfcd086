"""Turns the inert records of a pickle into the lazy tree."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from typing import Any

from ckptcompat.errors import UnreadableError, damaged
from ckptcompat.formats import conversions, limits
from ckptcompat.formats.conversions import ConversionLog
from ckptcompat.formats.pickles import modules, numpy_values, python_values, torch_values
from ckptcompat.formats.pickles.records import Call, Global, PersistentId, Python2Text, name_of
from ckptcompat.formats.pickles.storages import StorageId
from ckptcompat.reports import Evidence
from ckptcompat.text import dotted
from ckptcompat.tree import Storage, Tensor, TorchValue, TreePath

_BUILDERS = python_values.BUILDERS | numpy_values.BUILDERS | torch_values.BUILDERS
_ATOMS = frozenset({type(None), bool, float, str, bytes})
# The longest integer that torch's safe loader reads.
_INTEGER_BITS = 2039
_IN_PROGRESS = object()


class Interpreter:
    def __init__(self, storage_for: Callable[[StorageId], Storage], log: ConversionLog) -> None:
        self.storage_for = storage_for
        self.note = log.note
        self.evidence: dict[Evidence, None] = {}
        # Records that have no place in the tree. Tensors that only they hold are named as lost.
        self.set_aside: list[tuple[TreePath, Any]] = []
        # The record is kept beside its value so that its id cannot be used again.
        self._done: dict[int, tuple[Any, Any]] = {}
        self._depth = 0
        self._generated = 0

    def run(self, root: Any) -> Any:
        try:
            tree = self.convert(root, ())
        except RecursionError:
            raise limits.exceeded("levels of nesting", limits.NESTING) from None
        self._name_lost_tensors()
        return tree

    def convert(self, record: Any, path: TreePath) -> Any:
        kind = type(record)
        if kind in _ATOMS or (kind is int and record.bit_length() < _INTEGER_BITS):
            return record
        if done := self._done.get(id(record)):
            if done[1] is _IN_PROGRESS:
                self.note(conversions.LEFT_OUT, "replaced a reference to an enclosing value with None", path)
                return None
            return done[1]
        if self._depth > limits.NESTING:
            raise limits.exceeded("levels of nesting", limits.NESTING)
        self._done[id(record)] = record, _IN_PROGRESS
        self._depth += 1
        try:
            value = self._build(record, path)
        except (IndexError, KeyError, OverflowError, TypeError, ValueError, struct.error) as error:
            what = record.name if isinstance(record, Call) else "value"
            raise damaged(f"the {what} at {dotted(path) or 'its root'} is malformed") from error
        self._depth -= 1
        self._done[id(record)] = record, value
        return value

    def convert_items(self, items: Iterable[Any], path: TreePath) -> list[Any]:
        return [self.convert(item, (*path, index)) for index, item in enumerate(items)]

    def convert_pairs(self, pairs: Iterable[tuple[Any, Any]], path: TreePath) -> dict[Any, Any]:
        converted: dict[Any, Any] = {}
        for index, (record, value) in enumerate(pairs):
            key = self.convert_key(record, path, index)
            if key in converted:
                raise UnreadableError(
                    f"two entries of {dotted(path) or 'its root'} would share the key {label(key)!r}",
                    "Keeping one would lose the other. Save the checkpoint again with distinct keys.",
                )
            converted[key] = self.convert(value, (*path, label(key, index)))
        return converted

    def convert_key(self, record: Any, path: TreePath, index: int) -> Any:
        if type(record) is str:
            return record
        key = self.convert(record, (*path, f"<key {index}>"))
        if _is_hashable(key):
            return key
        name = f"<{record.name if isinstance(record, Call) else 'key'} {index}>"
        self.note(conversions.LEFT_OUT, "replaced an object used as a key with a name", (*path, name))
        return name

    def generate(self, values: int) -> None:
        """Account for values that take no room in the file."""
        self._generated += values
        if self._generated > limits.GENERATED_VALUES:
            raise limits.exceeded("values expanded from shared references", limits.GENERATED_VALUES)

    def _build(self, record: Any, path: TreePath) -> Any:
        match record:
            case Call():
                if build := _BUILDERS.get(record.name):
                    return build(self, record, path)
                torch_values.refuse_unknown_tensor(record, path)
                if modules.is_module(record):
                    return modules.build_state_dict(self, record, path)
                return python_values.build_object(self, record, path)
            case list():
                return self.convert_items(record, path)
            case tuple():
                return tuple(self.convert_items(record, path))
            case Python2Text():
                return self._decode(record, path)
            case Global(name) if name in torch_values.CONSTANTS:
                return TorchValue(name)
            case Global() | PersistentId(("module", *_)):
                self.note(conversions.CODE, "replaced a class or function with its name", path)
                return name_of(record)
            case PersistentId():
                return torch_values.build_bare_storage(self, record, path)
            case int():
                self.note(conversions.PLAIN, "wrote a huge integer as hexadecimal text", path)
                return hex(record)
        return record

    def _decode(self, text: Python2Text, path: TreePath) -> str:
        data = text.encode("latin-1")
        try:
            return data.decode("utf-8")
        except UnicodeDecodeError:
            self.note(conversions.TEXT, "read a Python 2 string as Latin-1, since it is not UTF-8", path)
            return data.decode("latin-1")

    def _name_lost_tensors(self) -> None:
        seen = set(self._done)
        pending = self.set_aside[::-1]
        while pending:
            path, record = pending.pop()
            if not isinstance(record, Call | list | tuple) or id(record) in seen:
                continue
            seen.add(id(record))
            if not isinstance(record, Call):
                children: list[tuple[Any, Any]] = list(enumerate(record))
            elif record.name in torch_values.TENSOR_NAMES or record.name in numpy_values.ARRAY_NAMES:
                self.note(conversions.LEFT_OUT, "left out a tensor that is in no state dict", path)
                continue
            else:
                children = list(zip(record.entries[::2], record.entries[1::2], strict=True))
                children += enumerate([*record.items, *record.args])
                pending.append((path, record.state))
            pending += [((*path[: limits.NESTING], label(key)), child) for key, child in reversed(children)]


def label(key: Any, index: int = 0) -> Any:
    """How a key appears in a path."""
    if isinstance(key, str) or (isinstance(key, int) and key.bit_length() < _INTEGER_BITS):
        return key
    return f"<key {index}>"


def _is_hashable(key: Any) -> bool:
    parts = [key]
    for part in parts:
        if len(parts) > limits.KEY_PARTS:
            raise limits.exceeded("parts in one key", limits.KEY_PARTS)
        if isinstance(part, tuple):
            parts += part
        elif not (type(part) in _ATOMS or isinstance(part, int | complex | Tensor | TorchValue)):
            return False
    return True

"""Turns the inert records of a pickle into the lazy tree."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from ckptcompat.errors import UnreadableError, damaged
from ckptcompat.formats import conversions, fingerprints, limits
from ckptcompat.formats.checkpoint import Checkpoint
from ckptcompat.formats.conversions import Conversion, ConversionLog
from ckptcompat.formats.pickles import (
    modules,
    numpy_values,
    python_values,
    special_tensors,
    torch_values,
    training,
)
from ckptcompat.formats.pickles.parser import Pickle
from ckptcompat.formats.pickles.records import Call, Global, PersistentId, Python2Text, bytes_of, name_of
from ckptcompat.formats.pickles.storages import StorageId
from ckptcompat.reports import EmbeddedSource, Evidence, Layer
from ckptcompat.text import dotted
from ckptcompat.tree import Storage, Tensor, TorchValue, TreePath, tensors_in

_BUILDERS = python_values.BUILDERS | numpy_values.BUILDERS | torch_values.BUILDERS | special_tensors.BUILDERS
_ATOMS = frozenset({type(None), bool, float, str, bytes})
# The longest integer that torch's safe loader reads.
_INTEGER_BITS = 2039
_IN_PROGRESS = object()


def no_storages(stored: StorageId) -> Storage:
    raise UnreadableError(
        "this pickle refers to tensor data that is not in it",
        "If it is the data.pkl of an unpacked checkpoint, name the original file.",
    )


class Interpreter:
    def __init__(
        self, saved: Pickle, storage_for: Callable[[StorageId], Storage], log: ConversionLog
    ) -> None:
        self.saved, self.storage_for, self.log = saved, storage_for, log
        self.evidence: dict[Evidence, None] = {}
        self.layers: list[Layer] = []
        self.embedded: dict[Call, tuple[StorageId, Storage]] = {}
        # Records that have no place in the tree. Tensors that only they hold are named as lost.
        self.set_aside: list[tuple[TreePath, Any]] = []
        # Records to put into a dict, under a key, if the tree would otherwise lose a tensor of theirs.
        self.spares: list[tuple[TreePath, dict[Any, Any], Any]] = []
        # The record is kept beside its value so that its id cannot be used again.
        self._done: dict[int, tuple[Any, Any]] = {}
        self._depth = 0
        self._budget = saved.nbytes + limits.GENERATED_VALUES

    def checkpoint(self, container: str, evidence: Iterable[Evidence] = ()) -> Checkpoint:
        root = self.convert(self.saved.root, ())
        self._account_for_tensors(root)
        sources = [
            EmbeddedSource(name_of(reference), reference.value[3])
            for reference in self.saved.persistent_ids
            if isinstance(reference.value, tuple) and [*map(type, reference.value)] == [str, Global, str, str]
        ]
        dated = [*evidence, *fingerprints.of_pickle(self.saved)]
        return Checkpoint(
            root,
            container,
            dated,
            self.log.changes(),
            names=self.saved.names,
            layers=self.layers,
            sources=sources,
        )

    def note(self, conversion: Conversion, message: str, path: TreePath) -> None:
        self.log.note(conversion, message, path)

    def bytes_of(self, record: Any) -> bytes:
        data = bytes_of(record)
        self.spend(len(data) // 2)
        return data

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
            raise limits.too_deep()
        self._done[id(record)] = record, _IN_PROGRESS
        self._depth += 1
        try:
            value = self._build(record, path)
        except (
            AttributeError,
            IndexError,
            KeyError,
            OverflowError,
            TypeError,
            ValueError,
            struct.error,
        ) as error:
            what = record.name if isinstance(record, Call) else "value"
            raise damaged(f"the {what} at {dotted(path) or 'its root'} is malformed") from error
        self._depth -= 1
        self._done[id(record)] = record, value
        return value

    def convert_items(self, items: Iterable[Any], path: TreePath) -> list[Any]:
        converted = [self.convert(item, (*path, index)) for index, item in enumerate(items)]
        self.spend(len(converted) // 2)
        return converted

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
        self.spend(len(converted))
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

    def spend(self, values: int) -> None:
        """Account for values made, since shared references can call for far more than the file holds."""
        self._budget -= values
        if self._budget < 0:
            raise limits.exceeded("values expanded from shared references", limits.GENERATED_VALUES)

    def _build(self, record: Any, path: TreePath) -> Any:
        match record:
            case Call():
                if build := _BUILDERS.get(record.name):
                    return build(self, record, path)
                torch_values.refuse_partial_tensor(record)
                build = (
                    modules.build_state_dict if modules.is_module(record) else training.builder_for(record)
                )
                return (build or python_values.build_object)(self, record, path)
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
            case PersistentId(_, Call() as tensor):
                return self.convert(tensor, path)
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

    def _account_for_tensors(self, root: Any) -> None:
        if not (self.spares or self.set_aside):
            return
        kept = {part.identity for tensor in tensors_in(root) for part in tensor.parts}
        seen = set(self._done)
        for path, holder, record in self.spares:
            if any(
                self._is_lost(tensor, kept) for _, tensor in self._tensor_records([(path, record)], set(seen))
            ):
                holder[path[-1]] = self.convert(record, path)
                kept |= {part.identity for tensor in tensors_in(holder[path[-1]]) for part in tensor.parts}
        for path, tensor in self._tensor_records(self.set_aside, seen):
            if self._is_lost(tensor, kept):
                self.note(conversions.LEFT_OUT, "left out a tensor that is in no state dict", path)

    def _is_lost(self, record: Any, kept: set[Hashable]) -> bool:
        log, self.log = self.log, ConversionLog()  # What becomes of it is no change to the result.
        tensors = list(tensors_in(self.convert(record, ())))
        self.log = log
        return not tensors or any(part.identity not in kept for tensor in tensors for part in tensor.parts)

    def _tensor_records(
        self, pending: list[tuple[TreePath, Any]], seen: set[int]
    ) -> Iterator[tuple[TreePath, Any]]:
        """The list may grow meanwhile, since a tensor's own attributes can hold tensors."""
        for path, record in pending:
            if not isinstance(record, Call | PersistentId | list | tuple) or id(record) in seen:
                continue
            seen.add(id(record))
            children: list[tuple[Any, Any]] = []
            if torch_values.is_tensor(record) or getattr(record, "name", "") in numpy_values.ARRAY_NAMES:
                yield path, record
            elif isinstance(record, Call):
                children += zip(record.entries[::2], record.entries[1::2], strict=True)
                children += enumerate([*record.items, *record.args])
                pending.append((path, record.state))
            elif not isinstance(record, PersistentId):
                children += enumerate(record)
            self.spend(len(children) // 2)
            pending += [
                ((*path[: limits.NESTING], label(key)), child)
                for key, child in children
                if type(child) not in _ATOMS
            ]


def label(key: Any, index: int = 0) -> Any:
    """How a key appears in a path."""
    if isinstance(key, str):
        return key[:300]
    if isinstance(key, int) and key.bit_length() < _INTEGER_BITS:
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

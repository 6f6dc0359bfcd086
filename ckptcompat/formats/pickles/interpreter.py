"""Turns the inert records of a pickle into the lazy tree."""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from ckptcompat.core import conversions, limits
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.conversions import Conversion, ConversionLog
from ckptcompat.core.errors import UnreadableError, damaged
from ckptcompat.core.reports import EmbeddedSource, Evidence, Layer
from ckptcompat.core.text import dotted
from ckptcompat.core.tree import Storage, Tensor, TorchValue, TreePath
from ckptcompat.formats import fingerprints
from ckptcompat.formats.pickles import lost_tensors
from ckptcompat.formats.pickles.builders import (
    modules,
    numpy,
    optimizers,
    python,
    special_tensors,
    tensors,
    torch_objects,
)
from ckptcompat.formats.pickles.fast_path import PlainTensor
from ckptcompat.formats.pickles.parser import ParsedPickle
from ckptcompat.formats.pickles.records import (
    INTEGER_BITS,
    Call,
    Global,
    PersistentId,
    Python2Text,
    bytes_of,
    label,
    name_of,
)
from ckptcompat.formats.pickles.storages import StorageId

_BUILDERS = {
    name: build
    for kind in (python, numpy, tensors, torch_objects, special_tensors)
    for name, build in kind.BUILDERS.items()
}
_ATOMS = frozenset({type(None), bool, float, str, bytes})
_IN_PROGRESS = object()


def no_storages(stored: StorageId) -> Storage:
    raise UnreadableError(
        "this pickle refers to tensor data that is not in it",
        "If it is the data.pkl of an unpacked checkpoint, name the original file.",
    )


class Interpreter:
    def __init__(
        self, saved: ParsedPickle, storage_for: Callable[[StorageId], Storage], log: ConversionLog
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
        if self.spares or self.set_aside:
            lost_tensors.account_for(self, root, set(self._done))
        sources = [
            EmbeddedSource(name_of(reference), reference.value[3])
            for reference in self.saved.persistent_ids
            if isinstance(reference.value, tuple)
            and len(reference.value) == 4
            and [*map(type, reference.value)] == [str, Global, str, str]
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
        if kind is PlainTensor and id(record) not in self._done:
            self._done[id(record)] = record, (tensor := tensors.quick_tensor(self, record, path))
            return tensor
        if kind in _ATOMS or (kind is int and record.bit_length() < INTEGER_BITS):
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
        hashes: Counter[int] = Counter()
        for index, (record, value) in enumerate(pairs):
            is_simple = type(record) is str and len(record) < 64
            key = record if is_simple else self.convert_key(record, path, index, hashes)
            if key in converted:
                raise UnreadableError(
                    f"two entries of {dotted(path) or 'its root'} would share the key {label(key)!r}",
                    "Keeping one would lose the other. Save the checkpoint again with distinct keys.",
                )
            converted[key] = self.convert(value, (*path, key if is_simple else label(key, index)))
        self.spend(len(converted))
        return converted

    def convert_key(self, record: Any, path: TreePath, index: int, hashes: Counter[int]) -> Any:
        """`hashes` gathers those of one dict or set, which keys chosen to collide would make quadratic."""
        key = record if type(record) is str else self.convert(record, (*path, f"<key {index}>"))
        if not (type(key) is str or _is_hashable(key)):
            key = f"<{record.name if isinstance(record, Call) else 'key'} {index}>"
            self.note(conversions.LEFT_OUT, "replaced an object used as a key with a name", (*path, key))
        if type(key) is str:
            self.spend(len(key) // 64)  # Rules search each use of a shared key anew.
        hashes[hash(key)] += 1
        if hashes[hash(key)] > limits.COLLIDING_KEYS:
            raise limits.exceeded("keys with one hash", limits.COLLIDING_KEYS)
        return key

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
                tensors.refuse_partial_tensor(record.name)
                if modules.is_module(self, record):
                    return modules.build_state_dict(self, record, path)
                return (optimizers.builder_for(record) or python.build_object)(self, record, path)
            case list():
                return self.convert_items(record, path)
            case tuple():
                return tuple(self.convert_items(record, path))
            case Python2Text():
                return self._decode(record, path)
            case Global(name) if name in torch_objects.CONSTANTS:
                return TorchValue(name)
            case Global() | PersistentId(("module", *_)):
                self.note(conversions.CODE, "replaced a class or function with its name", path)
                return name_of(record)
            case PersistentId(_, Call() as tensor):
                return self.convert(tensor, path)
            case PersistentId():
                return tensors.build_bare_storage(self, record, path)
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

"""What the builders share while the records of one pickle become a tree."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable
from typing import Any

from ckptcompat.core import conversions, limits, originals, tally
from ckptcompat.core.conversions import Conversion, ConversionLog
from ckptcompat.core.errors import UnreadableError, damaged
from ckptcompat.core.reports import Evidence, Layer
from ckptcompat.core.text import dotted
from ckptcompat.core.tree import Storage, StoredTensor, Tensor, TorchValue, TreePath
from ckptcompat.formats.pickles.fast_path import PlainTensor
from ckptcompat.formats.pickles.parser import ParsedPickle
from ckptcompat.formats.pickles.records import INTEGER_BITS, NESTED_STARTS, Call, bytes_of, label
from ckptcompat.formats.pickles.storages import StorageId

_ATOMS = frozenset({type(None), bool, float, str, bytes})
_IN_PROGRESS = object()
# The levels that a tensor's own records may take beyond the limit of nesting.
_SPARE_LEVELS = 8
# What a builder raises on a record that is not as it expects.
MALFORMED = AttributeError, IndexError, KeyError, OverflowError, TypeError, ValueError, struct.error


class ReadContext(ABC):
    """Converts each record once, within the limits, and gathers what that changed and showed."""

    def __init__(
        self,
        saved: ParsedPickle,
        storage_for: Callable[[StorageId], Storage],
        log: ConversionLog | None = None,
    ) -> None:
        self.saved, self.storage_for, self.log = saved, storage_for, log or ConversionLog()
        self.evidence: dict[Evidence, None] = {}
        self.layers: list[Layer] = []
        self.embedded: dict[Call, tuple[StorageId, Storage]] = {}
        # Records that have no place in the tree. Tensors that only they hold are named as lost.
        self.set_aside: list[tuple[TreePath, Any]] = []
        # Records to put into a dict, under a key, if the tree would otherwise lose a tensor of theirs.
        self.keep_if_unreferenced: list[tuple[TreePath, dict[Any, Any], Any]] = []
        # Records that are named as left out, with this message, unless the tree has them somewhere.
        self.named_if_unused: list[tuple[TreePath, Any, str]] = []
        self.has_nested = False
        # The record is kept beside its value so that its id cannot be used again.
        self._done: dict[int, tuple[Any, Any]] = {}
        self._depth = 0
        # Values that lack their deepest levels because of where they were met, and a count of their uses.
        self._shortened: dict[int, tuple[Any, Any]] = {}
        self._cuts = 0
        self._used = (counts := tally.current()).used
        self._budget = saved.nbytes + limits.GENERATED_VALUES - counts.taken("values")
        self._optional_budget = saved.nbytes + limits.GENERATED_VALUES - counts.taken("optional values")
        self._used["values"] -= saved.nbytes
        self._used["optional values"] -= saved.nbytes
        self._originals = originals.wanted()
        # The depths of the records in progress whose values will have other types than in the file.
        self._retyped: set[int] = set()

    def note(self, conversion: Conversion, message: str, path: TreePath) -> None:
        if self._originals is not None and conversion.id in conversions.RETYPING:
            self._retyped.add(self._depth)
        self.log.note(conversion, message, path)

    def note_move(self, storage: Storage, location: str, path: TreePath) -> None:
        storage.location = location
        self.note(conversions.DEVICE, f"moved from {location[:40]} to the CPU", path)

    def bytes_of(self, record: Any) -> bytes:
        data = bytes_of(record)
        self.spend(len(data) // 2)
        return data

    def notice(self, data: bytes | bytearray) -> None:
        """Look at bytes that go into the tree, so that only some trees are searched for nested pickles."""
        self.has_nested |= data.startswith(NESTED_STARTS)

    def convert(self, record: Any, path: TreePath) -> Any:
        """The value that a record stands for. `path` is its place in the tree, for the report."""
        kind = type(record)
        if kind is PlainTensor and id(record) not in self._done:
            self._done[id(record)] = record, (tensor := self._plain_tensor(record, path))
            return tensor
        if kind in _ATOMS or (kind is int and record.bit_length() < INTEGER_BITS):
            if kind is bytes:
                self.notice(record)
            return record
        if done := self._done.get(id(record)):
            if done[1] is _IN_PROGRESS:
                self.note(conversions.LEFT_OUT, "replaced a reference to an enclosing value with None", path)
                return None
            return done[1]
        if self._depth > limits.NESTING // 2:
            return self._convert_deep(record, path)
        return self._convert_new(record, path)

    def _convert_deep(self, record: Any, path: TreePath) -> Any:
        """Convert down to the limit of nesting. What that shortens is converted anew if met higher up."""
        if shortened := self._shortened.get(id(record)):
            self._cuts += 1
            return shortened[1]
        excess = self._depth - limits.NESTING
        if excess > _SPARE_LEVELS or (excess > 0 and not self._is_flat(record)):
            self.note(
                conversions.LEFT_OUT, f"replaced what lies below {limits.NESTING} levels with None", path
            )
            self.set_aside.append((path, record))
            self._shortened[id(record)] = record, None
            self._cuts += 1
            return None
        cuts, value = self._cuts, self._convert_new(record, path)
        if self._cuts != cuts:
            self._shortened[id(record)] = self._done.pop(id(record))
        return value

    def _convert_new(self, record: Any, path: TreePath) -> Any:
        self._done[id(record)] = record, _IN_PROGRESS
        self._depth += 1
        try:
            value = self._build(record, path)
        except MALFORMED as error:
            what = record.name if isinstance(record, Call) else "value"
            raise damaged(f"the {what} at {dotted(path) or 'its root'} is malformed") from error
        if self._originals is not None and self._depth in self._retyped:
            self._retyped.remove(self._depth)
            value = self._originals.remember(value, record, self._convert_part)
        self._depth -= 1
        self._done[id(record)] = record, value
        return value

    def _convert_part(self, record: Any) -> Any:
        return self.convert(record, ())

    def convert_items(self, items: Iterable[Any], path: TreePath) -> list[Any]:
        converted = [self.convert(item, (*path, index)) for index, item in enumerate(items)]
        self.spend(len(converted) // 2)
        return converted

    def convert_pairs(self, pairs: Iterable[tuple[Any, Any]], path: TreePath) -> dict[Any, Any]:
        converted: dict[Any, Any] = {}
        hashes: dict[int, int] = {}
        # The keys that are not as the file spells them, which give way to those that are.
        respelled: set[Any] = set()
        for index, (record, value) in enumerate(pairs):
            is_simple = type(record) is str and len(record) < 64
            key = record if is_simple else self.convert_key(record, path, index, hashes)
            if key in converted:
                if type(record) is not str:
                    key = self.distinct_key(key, index, converted, path)
                elif key in respelled:
                    respelled.remove(key)
                    respelled.add(other := self.distinct_key(key, index, converted, path))
                    converted[other] = converted.pop(key)
                else:
                    raise UnreadableError(
                        f"two entries of {dotted(path) or 'its root'} would share the key {label(key)!r}",
                        "Keeping one would lose the other. Save the checkpoint again with distinct keys.",
                    )
            if key is not record:
                respelled.add(key)
            converted[key] = self.convert(value, (*path, key if is_simple else label(key, index)))
        self.spend(len(converted))
        return converted

    def distinct_key(self, key: Any, index: int, taken: Container[Any], path: TreePath) -> str:
        """A name for a key that was distinct in the file, and equals another now that it is plain."""
        name = f"{label(key, index)}#{index}"
        while name in taken:
            self.spend(len(name := f"{name}#"))
        self.note(conversions.LEFT_OUT, "renamed a key that would equal another", (*path, name))
        return name

    def convert_key(self, record: Any, path: TreePath, index: int, hashes: dict[int, int]) -> Any:
        """Convert a key. `hashes` counts those of its dict or set, which colliding keys would make slow."""
        key = record if type(record) is str else self.convert(record, (*path, f"<key {index}>"))
        if not (type(key) is str or self._is_hashable(key)):
            key = f"<{record.name if isinstance(record, Call) else 'key'} {index}>"
            self.note(conversions.LEFT_OUT, "replaced an object used as a key with a name", (*path, key))
        if type(key) is str:
            self.spend(len(key) // 64)  # Rules search each use of a shared key anew.
        hashes[hash(key)] = alike = hashes.get(hash(key), 0) + 1
        if alike > limits.COLLIDING_KEYS:
            raise limits.exceeded("keys with one hash", limits.COLLIDING_KEYS)
        return key

    def spend(self, values: int) -> None:
        """Account for values made, since shared references can call for far more than the file holds."""
        self._budget -= values
        self._used["values"] += values
        if self._budget < 0:
            raise limits.too_many_values()

    def affords(self, values: int) -> bool:
        """Whether there is room to spell out a value that could also be kept in a shorter form."""
        if values > self._optional_budget:
            return False
        self._optional_budget -= values
        self._used["optional values"] += values
        return True

    def _is_hashable(self, key: Any) -> bool:
        parts = [key]
        for part in parts:
            if isinstance(part, tuple):
                if len(parts) + len(part) > limits.KEY_PARTS:
                    self.spend(len(parts))
                    return False
                parts += part
            elif not (type(part) in _ATOMS or isinstance(part, int | str | complex | Tensor | TorchValue)):
                return False
        return True

    @abstractmethod
    def _is_flat(self, record: Any) -> bool:
        """Whether its value holds no containers."""

    @abstractmethod
    def _build(self, record: Any, path: TreePath) -> Any:
        """Convert a record that has not been seen before."""

    def _plain_tensor(self, call: PlainTensor, path: TreePath) -> StoredTensor:
        """What the builder of tensors would give, without the checks that the fast path has made."""
        reference, offset, shape, stride, _, _ = call.args
        _, _, key, location, length = reference.value[:5]
        storage = self.storage_for(StorageId(key, call.dtype, length, location))
        storage.owner = storage.owner or (
            path[0] if len(path) == 1 and type(path[0]) is str else dotted(path)
        )
        if location != "cpu":
            self.note_move(storage, location, path)
        return StoredTensor(call.dtype, shape, storage, offset, stride)


Builder = Callable[[ReadContext, Call, TreePath], Any]

"""What the builders share while the records of one pickle become a tree."""

import struct
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from ckptcompat.core import conversions, limits
from ckptcompat.core.conversions import Conversion, ConversionLog
from ckptcompat.core.errors import UnreadableError, damaged
from ckptcompat.core.reports import Evidence, Layer
from ckptcompat.core.text import dotted
from ckptcompat.core.tree import Storage, StoredTensor, Tensor, TorchValue, TreePath
from ckptcompat.formats.pickles.fast_path import PlainTensor
from ckptcompat.formats.pickles.parser import ParsedPickle
from ckptcompat.formats.pickles.records import INTEGER_BITS, Call, bytes_of, label
from ckptcompat.formats.pickles.storages import StorageId

_ATOMS = frozenset({type(None), bool, float, str, bytes})
_IN_PROGRESS = object()
# What a builder raises on a record that is not as it expects.
_MALFORMED = AttributeError, IndexError, KeyError, OverflowError, TypeError, ValueError, struct.error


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
        # The record is kept beside its value so that its id cannot be used again.
        self._done: dict[int, tuple[Any, Any]] = {}
        self._depth = 0
        self._budget = saved.nbytes + limits.GENERATED_VALUES

    def note(self, conversion: Conversion, message: str, path: TreePath) -> None:
        self.log.note(conversion, message, path)

    def note_move(self, location: str, path: TreePath) -> None:
        self.note(conversions.DEVICE, f"moved from {location[:40]} to the CPU", path)

    def bytes_of(self, record: Any) -> bytes:
        data = bytes_of(record)
        self.spend(len(data) // 2)
        return data

    def convert(self, record: Any, path: TreePath) -> Any:
        """The value that a record stands for. `path` is its place in the tree, for the report."""
        kind = type(record)
        if kind is PlainTensor and id(record) not in self._done:
            self._done[id(record)] = record, (tensor := self._plain_tensor(record, path))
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
        except _MALFORMED as error:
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
        """Convert a key. `hashes` counts those of its dict or set, which colliding keys would make slow."""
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
            raise limits.too_many_values()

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
            self.note_move(location, path)
        return StoredTensor(call.dtype, shape, storage, offset, stride)


Builder = Callable[[ReadContext, Call, TreePath], Any]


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

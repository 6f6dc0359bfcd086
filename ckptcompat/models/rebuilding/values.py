"""Turns the records of containers and tensors into live values.

Each is made once, so what was shared or cyclic stays so.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple
from uuid import UUID

import torch

from ckptcompat.core import conversions, limits
from ckptcompat.core.errors import CheckpointError, UsageError, damaged
from ckptcompat.core.reports import Change
from ckptcompat.core.text import dotted
from ckptcompat.core.tree import Tensor, TorchValue, TreePath
from ckptcompat.formats.pickles.builders import python, tensors, torch_objects
from ckptcompat.formats.pickles.context import MALFORMED, ReadContext
from ckptcompat.formats.pickles.records import Call, Global, PersistentId, label, name_of, pairs_of
from ckptcompat.tensors.bridge import Materializer

_ATOMS = frozenset({type(None), bool, int, float, bytes, bytearray})
# No file can make many of these share a hash.
_PLAIN_KEYS = frozenset({str, bytes, bool, type(None), torch.Tensor, torch.nn.Parameter})
_DICTS = {"builtins.dict": dict, "collections.OrderedDict": OrderedDict, "collections.Counter": Counter}


class TextCodec(NamedTuple):
    """How the `str` of Python 2 is read."""

    encoding: str
    errors: str


class NeedsObjects(Exception):
    """The file holds more than containers and tensors."""


class ValueRebuilder:
    """Enough for plain weights, which so need not wait for the code that rebuilds objects to be imported."""

    def __init__(self, reader: ReadContext, materializer: Materializer, codec: TextCodec) -> None:
        self._reader, self._tensors, self._codec = reader, materializer, codec
        # The record is kept beside its value so that its id cannot be used again.
        self._done: dict[int, tuple[Any, Any]] = {}
        # The levels within each record, and the most among the parts so far of the one in progress.
        self._depths: dict[int, int] = {}
        self._deepest = 0
        self._notes: dict[Change, dict[str, None]] = {}
        self._bytes = set(map(id, reader.saved.python2_ascii if codec.encoding == "bytes" else ()))

    def root(self) -> Any:
        return self.part(self._reader.saved.root, ())

    def part(self, record: Any, place: TreePath) -> Any:
        return self._value(record, place)

    def changes(self) -> list[Change]:
        return [replace(change, keys=tuple(filter(None, keys))) for change, keys in self._notes.items()]

    def _object(self, call: Call, path: TreePath) -> Any:
        raise NeedsObjects

    def _named(self, name: str, path: TreePath) -> Any:
        raise NeedsObjects

    def _set_attributes(self, value: Any, state: Any, path: TreePath) -> None:
        raise NeedsObjects

    def _as_subclass(self, value: torch.Tensor, name: str, path: TreePath) -> torch.Tensor:
        raise NeedsObjects

    def _value(self, record: Any, path: TreePath) -> Any:
        kind = type(record)
        if kind in _ATOMS or (kind is str and id(record) not in self._bytes):
            return record
        if done := self._done.get(id(record)):
            self._deepest = max(self._deepest, self._depths.get(id(record), 0))
            return done[1]
        beside, self._deepest = self._deepest, 0
        try:
            value = self._build(record, path)
        except CheckpointError:
            raise
        except MALFORMED as error:
            raise damaged(f"the value at {dotted(path) or 'its root'} is malformed") from error
        # Shared references nest without recursion, and Python crashes on hashing or freeing what is too deep.
        self._depths[id(record)] = depth = self._deepest + 1
        if depth > 10 * limits.NESTING:
            raise limits.too_deep()
        self._deepest = max(beside, depth)
        # A cycle through its parts may have made it meanwhile.
        return self._done.setdefault(id(record), (record, value))[1]

    def _keep(self, record: Any, value: Any) -> Any:
        """Remember a value before its parts are made, since they may refer to it."""
        self._done[id(record)] = record, value
        return value

    def _report(self, changes: Iterable[Change], path: TreePath) -> None:
        for change in changes:
            places = self._notes.setdefault(replace(change, keys=(), path=""), {})
            places |= dict.fromkeys([dotted((*path, key)) for key in change.keys] or [dotted(path)])

    def _build(self, record: Any, path: TreePath) -> Any:
        match record:
            case Call() if tensors.is_tensor(record):
                return self._tensor(record, path)
            case Call() if record.name not in tensors.BUILDERS:
                container = self._container(record, path)
                return self._object(record, path) if container is None else container
            case list():
                (items := self._keep(record, [])).extend(self._items(record, path))
                return items
            case tuple():
                return tuple(self._items(record, path))
            case str():
                return self._text(record, path)
            case PersistentId(_, Call() as target):
                return self._value(target, path)
            case Global(name) if name in torch_objects.CONSTANTS:
                return self._tensors.tree(TorchValue(name))
            case Global() | PersistentId(("module", *_)):
                return self._named(name_of(record), path)
        return self._storage(record, path)

    def _items(self, records: Iterable[Any], path: TreePath) -> list[Any]:
        items = [self._value(record, (*path, index)) for index, record in enumerate(records)]
        self._reader.spend(len(items) // 4)
        return items

    def _pairs(self, pairs: list[tuple[Any, Any]], path: TreePath) -> list[tuple[Any, Any]]:
        keyed = zip(self._keys([key for key, _ in pairs], path), pairs, strict=True)
        return [(key, self._value(item, (*path, label(key)))) for key, (_, item) in keyed]

    def _keys(self, records: list[Any], path: TreePath) -> list[Any]:
        """Values that are about to be hashed, which a crafted file could make take for ever."""
        keys, hashes = self._items(records, path), dict[int, int]()
        for key in keys:
            if type(key) in _PLAIN_KEYS:
                continue
            parts = [key]
            for part in parts:
                parts += _hashed_with(part)
                if len(parts) > limits.KEY_PARTS:
                    raise limits.exceeded("parts in a key", limits.KEY_PARTS)
            hashes[code] = alike = hashes.get(code := hash(key), 0) + 1
            if alike > limits.COLLIDING_KEYS:
                raise limits.exceeded("keys with one hash", limits.COLLIDING_KEYS)
        return keys

    def _text(self, text: str, path: TreePath) -> str | bytes:
        data, (encoding, errors) = text.encode("latin-1"), self._codec
        try:
            return data if encoding == "bytes" else data.decode(encoding, errors)
        except UnicodeDecodeError:
            message = f"read a Python 2 string as Latin-1, since it is not {encoding}"
            self._report([conversions.TEXT.change(message)], path)
            return data.decode("latin-1")
        except LookupError as error:
            raise UsageError(str(error), "Give one that Python knows, such as 'latin1'.") from None

    def _container(self, call: Call, path: TreePath) -> Any:
        """One of Python's own containers, or None. They are filled here, where their keys are bounded."""
        match call.name:
            case name if name in _DICTS:
                return self._filled(self._keep(call, _DICTS[name]()), call, call.args, path)
            case "collections.defaultdict":
                value = self._keep(call, defaultdict())
                value.default_factory = self._value(call.args[0], path) if call.args else None
                return self._filled(value, call, call.args[1:], path)
            case "builtins.frozenset":
                return frozenset(self._keys(python.members_of(call), path))
            case "builtins.set":
                (value := self._keep(call, set())).update(self._keys(python.members_of(call), path))
                return value
            case "collections.deque":
                value = self._keep(call, deque(maxlen=call.args[1] if call.args[1:] else None))
                value.extend(self._items(python.members_of(call), path))
                return value
        return None

    def _filled(self, value: Any, call: Call, arguments: tuple[Any, ...], path: TreePath) -> Any:
        for key, item in self._pairs(python.entries_of(call, arguments), path):
            value[key] = item
        match pairs_of(call.state):
            case [("_metadata", metadata)]:
                value._metadata = self._value(metadata, (*path, "_metadata"))
            case _ if call.state is not None:
                self._set_attributes(value, call.state, path)
        return value

    def _tensor(self, call: Call, path: TreePath) -> Any:
        lazy = self._reader.convert(call, path)
        if isinstance(lazy, tuple) and all(isinstance(part, Tensor) for part in lazy):
            is_jagged = tensors.JAGGED in (call.name, name_of(call.args[0]))
            members = [part.detach() for part in self._tensors.tree(lazy)]
            with suppress(RuntimeError):  # Not every jagged one can be made from its members.
                return torch.nested.nested_tensor(members, layout=torch.jagged if is_jagged else None)
        if not isinstance(lazy, Tensor):
            return self._object(call, path)
        value, state = self._tensors.tensor(lazy), None
        if "._rebuild_from_type" in call.name:
            _, cls, _, state = call.args
            if name_of(cls) != "torch.Tensor":
                value = self._as_subclass(value, name_of(cls), path)
        elif call.name.endswith("_with_state"):
            state = call.args[3]
        if state is not None:
            self._set_attributes(self._keep(call, value), state, path)
        return value

    def _storage(self, record: Any, path: TreePath) -> Any:
        lazy = self._reader.convert(record, path)
        tensor, start = self._tensors.tensor(lazy), lazy.offset * lazy.dtype.itemsize
        data = tensor.untyped_storage()
        data = data if lazy.nbytes == data.nbytes() else data[start : start + lazy.nbytes]
        return torch.TypedStorage(wrap_storage=data, dtype=tensor.dtype, _internal=True)


def _hashed_with(value: object) -> tuple[Any, ...]:
    match value:
        case slice():
            return value.start, value.stop, value.step
        case UUID(int=number):
            return (number,)
    return value if isinstance(value, tuple) else ()

"""Pickles a lazy tree, using only what torch's safe loader accepts.

`pickle.Pickler` imports every name that it writes, which would import torch. Its output also depends on
which equal strings happen to be one object, and the same content must give the same bytes.
"""

import pickle
import struct
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

from packaging.version import Version

from ckptcompat.core.dtypes import DType
from ckptcompat.core.tree import (
    QuantizedTensor,
    SparseTensor,
    Storage,
    StoredTensor,
    Tensor,
    TorchValue,
    contiguous_stride,
)

_version = cache(Version)


class Dialect(NamedTuple):
    """What the release that will read a pickle understands. None is today's."""

    release: Version | None = None

    def has(self, release: str) -> bool:
        return self.release is None or self.release >= _version(release)

    @property
    def is_legacy(self) -> bool:
        return not self.has("1.6")


class Pickled(NamedTuple):
    data: bytes
    # Each with the name of its dtype. The storage with the key "0" comes first.
    storages: list[tuple[Storage, str]]


@dataclass(frozen=True, eq=False, slots=True)
class Instance:
    """An object of one of torch's classes. Only for an index that torch unpickles without restriction."""

    name: str
    state: Any


_TODAY = Dialect()
# An opcode and its argument.
_short, _long = struct.Struct("<cB").pack, struct.Struct("<cI").pack


def dump(root: Any, dialect: Dialect = _TODAY) -> Pickled:
    writer = _Writer(dialect)
    writer.write(root)
    data = pickle.PROTO + b"\x02" + bytes(writer.out) + pickle.STOP
    return Pickled(data, list(writer.storage_keys))


def length_of(storage: Storage, dtype: DType) -> int:
    """A storage's length in the elements that torch counts."""
    return storage.nbytes // dtype.itemsize if dtype.storage_name else storage.nbytes


def _rank(member: Any) -> tuple[str, Any]:
    """Orders the members of a set, without copying text that they may share."""
    if isinstance(member, tuple):
        return "tuple", tuple(map(_rank, member))
    return type(member).__name__, member if isinstance(member, str | bytes | int) else dump(member).data


class _Writer:
    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.out = bytearray()
        self.storage_keys: dict[tuple[Storage, str], int] = {}
        # Strings, bytes and names are remembered by value, and everything else by identity.
        self._memo: dict[Hashable, int] = {}
        self._kept_alive: list[Any] = []
        # For each kind of dense tensor, its opcodes before and after the key of its storage.
        self._templates: dict[Hashable, tuple[bytes, bytes]] = {}
        self._key_span = 0, 0

    def write(self, value: Any) -> None:
        if isinstance(value, str):
            self._text(value)
        elif not isinstance(value, Tensor):
            self._plain_value(value)
        elif value in self._memo:
            self._recall(value)
        else:
            self._tensor(value)
            self._remember(value)

    def _plain_value(self, value: Any) -> None:
        match value:
            case None:
                self.out += pickle.NONE
            case bool():
                self.out += pickle.NEWTRUE if value else pickle.NEWFALSE
            case int():
                self._integer(value)
            case float():
                self.out += pickle.BINFLOAT + struct.pack(">d", value)
            case complex():
                self._call("builtins.complex", value.real, value.imag)
            case bytes():
                self._bytes(value)
            case TorchValue(name, None):
                self._name(name)
            case TorchValue(name, args) if args is not None:
                self._call(name, *args)
            case tuple() if len(value) <= 8 and all(type(item) in (int, float, str) for item in value):
                self._tuple(value)
            case _ if id(value) in self._memo:
                self._recall(id(value))
            case _:
                self._shareable(value)
                self._remember(id(value))
                self._kept_alive.append(value)

    def _shareable(self, value: Any) -> None:
        match value:
            case tuple():
                self._tuple(value)
            case list():
                self.out += pickle.EMPTY_LIST
                self._batch(value, pickle.APPENDS)
            case Counter():
                self._call("collections.Counter", dict(value))
            case OrderedDict():
                self._call("collections.OrderedDict")
                self._entries(value)
                if "_metadata" in vars(value):
                    self.write({"_metadata": vars(value)["_metadata"]})
                    self.out += pickle.BUILD
            case dict():
                self.out += pickle.EMPTY_DICT
                self._entries(value)
            case set():
                self._call("builtins.set", sorted(value, key=_rank))
            case bytearray():
                self._call("builtins.bytearray", bytes(value))
            case Instance(name, state):
                self._name(name)
                self.out += pickle.EMPTY_TUPLE + pickle.NEWOBJ
                self.write(state)
                self.out += pickle.BUILD
            case _:
                raise TypeError(f"{type(value).__name__} does not belong in a lazy tree")

    def _tensor(self, tensor: Tensor) -> None:
        if tensor.is_parameter:
            self._parameter(tensor)
        elif isinstance(tensor, StoredTensor):
            self._dense(tensor)
        elif isinstance(tensor, SparseTensor):
            layout = TorchValue("torch.serialization._get_layout", (f"torch.{tensor.form}",))
            data: tuple[Any, ...] = *tensor.parts, TorchValue("torch.Size", (tensor.shape,))
            if tensor.is_coalesced is not None and self.dialect.has("2.1"):
                data = *data, tensor.is_coalesced
            kind = "sparse_csr" if tensor.form == "sparse_csr" and not self.dialect.has("2.0") else "sparse"
            self._call(f"torch._utils._rebuild_{kind}_tensor", layout, data)
        elif isinstance(tensor, QuantizedTensor):
            self._name("torch._utils._rebuild_qtensor")
            self._layout(replace(tensor.integers, shape=tensor.shape, stride=tensor.stride))
            axis = () if tensor.axis is None else (tensor.axis,)
            self._tuple((TorchValue(f"torch.{tensor.scheme}"), tensor.scale, tensor.zero_point, *axis))
            self._gradient_arguments(False)
            self.out += pickle.TUPLE + pickle.REDUCE
        else:
            dtype, stride = TorchValue(f"torch.{tensor.dtype.name}"), contiguous_stride(tensor.shape)
            arguments = dtype, tensor.shape, stride, tensor.requires_grad
            self._call("torch._utils._rebuild_meta_tensor_no_storage", *arguments)

    def _parameter(self, tensor: Tensor) -> None:
        is_modern = self.dialect.has("1.0")
        self._name("torch._utils._rebuild_parameter" if is_modern else "torch.nn.parameter.Parameter")
        self.out += pickle.MARK
        self._tensor(replace(tensor, is_parameter=False, requires_grad=False))
        if is_modern:
            self._gradient_arguments(tensor.requires_grad)
        else:
            self.write(tensor.requires_grad)
        self.out += pickle.TUPLE + pickle.REDUCE

    def _dense(self, tensor: StoredTensor) -> None:
        """Write a dense tensor, from a template if it differs from an earlier one only in its storage."""
        storage, dtype = tensor.storage, tensor.dtype
        kind = dtype.name, storage.nbytes, tensor.offset, tensor.shape, tensor.stride, tensor.requires_grad
        if not tensor.pending and (template := self._templates.get(kind)):
            self.out += template[0] + self._storage_key(storage, dtype) + template[1]
            return
        start, remembered = len(self.out), len(self._memo)
        self._spell_out(tensor)
        if len(self._memo) == remembered and not tensor.pending:
            key_start, key_end = self._key_span
            self._templates[kind] = bytes(self.out[start:key_start]), bytes(self.out[key_end:])

    def _storage_key(self, storage: Storage, dtype: DType) -> bytes:
        key = b"%d" % self.storage_keys.setdefault((storage, dtype.name), len(self.storage_keys))
        return _long(pickle.BINUNICODE, len(key)) + key

    def _spell_out(self, tensor: StoredTensor) -> None:
        if not self.dialect.has("0.4"):
            self._name("torch._utils._rebuild_tensor")
            # There were no 0-dim tensors, and rank 0 meant empty.
            shape, stride = (tensor.shape or (1,), tensor.stride or (1,)) if tensor.numel else ((), ())
            self._layout(replace(tensor, shape=shape, stride=stride))
        else:
            is_typed = tensor.dtype.storage_name is not None
            self._name(f"torch._utils._rebuild_tensor_v{2 if is_typed else 3}")
            self._layout(tensor)
            self._gradient_arguments(tensor.requires_grad)
            if not is_typed:
                self._name(f"torch.{tensor.dtype.name}")
            if tensor.pending:
                self.write(dict.fromkeys(tensor.pending, True))
        self.out += pickle.TUPLE + pickle.REDUCE

    def _layout(self, tensor: StoredTensor) -> None:
        """Open the tuple of arguments with those that every kind of tensor starts with."""
        storage, dtype = tensor.storage, tensor.dtype
        cls = f"torch.{dtype.storage_name}Storage" if dtype.storage_name else "torch.storage.UntypedStorage"
        self.out += pickle.MARK + pickle.MARK
        self._text("storage")
        self._name(cls)
        key = self._storage_key(storage, dtype)
        self._key_span = len(self.out), len(self.out) + len(key)
        self.out += key
        self._text("cpu")
        self._integer(length_of(storage, dtype))
        if self.dialect.is_legacy:
            self.out += pickle.NONE  # It is no slice of another.
        self.out += pickle.TUPLE + pickle.BINPERSID
        self._integer(tensor.offset)
        self._tuple(tensor.shape)
        self._tuple(tensor.stride)

    def _gradient_arguments(self, requires_grad: bool) -> None:
        self.write(requires_grad)
        if self.dialect.has("1.0"):  # No backward hooks, as each release spells that.
            self._call("collections.OrderedDict")
        else:
            self.write(None)

    def _integer(self, value: int) -> None:
        if 0 <= value < 1 << 8:
            self.out += pickle.BININT1 + value.to_bytes(1)
        elif -(1 << 31) <= value < 1 << 31:
            self.out += pickle.BININT + value.to_bytes(4, "little", signed=True)
        else:
            data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
            self.out += pickle.LONG1 + len(data).to_bytes(1) + data

    def _text(self, value: str) -> None:
        if value in self._memo:
            self._recall(value)
        else:
            data = value.encode("utf-8", "surrogatepass")
            self.out += _long(pickle.BINUNICODE, len(data)) + data
            self._remember(value)

    def _bytes(self, value: bytes) -> None:
        if (bytes, value) in self._memo:
            self._recall((bytes, value))
        else:
            self._call("_codecs.encode", value.decode("latin-1"), "latin1")
            self._remember((bytes, value))

    def _name(self, dotted: str) -> None:
        if (dotted,) in self._memo:
            self._recall((dotted,))
        else:
            module, _, name = dotted.rpartition(".")
            module = "__builtin__" if module == "builtins" else module  # Both Pythons know this spelling.
            self.out += pickle.GLOBAL + f"{module}\n{name}\n".encode()
            self._remember((dotted,))

    def _call(self, name: str, *args: Any) -> None:
        self._name(name)
        self._tuple(args)
        self.out += pickle.REDUCE

    def _tuple(self, items: tuple[Any, ...]) -> None:
        if items:
            self._batch(items, pickle.TUPLE)
        else:
            self.out += pickle.EMPTY_TUPLE

    def _entries(self, mapping: dict[Any, Any]) -> None:
        self._batch(chain.from_iterable(mapping.items()), pickle.SETITEMS)

    def _batch(self, items: Iterable[Any], opcode: bytes) -> None:
        self.out += pickle.MARK
        for item in items:
            self.write(item)
        self.out += opcode

    def _recall(self, key: Hashable) -> None:
        index = self._memo[key]
        self.out += _short(pickle.BINGET, index) if index < 256 else _long(pickle.LONG_BINGET, index)

    def _remember(self, key: Hashable) -> None:
        index = self._memo[key] = len(self._memo)
        self.out += _short(pickle.BINPUT, index) if index < 256 else _long(pickle.LONG_BINPUT, index)

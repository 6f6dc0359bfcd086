"""Pickles a lazy tree, using only what torch's safe loader accepts.

`pickle.Pickler` imports every name that it writes, which would import torch. Its output also depends on
which equal strings happen to be one object, and the same content must give the same bytes.
"""

import pickle
import struct
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from ckptcompat.dtypes import DType
from ckptcompat.tree import Storage, StoredTensor, TorchValue


@dataclass(frozen=True)
class Pickled:
    data: bytes
    # The storage with the key "0" comes first.
    storages: list[Storage]


def dump(root: Any) -> Pickled:
    writer = _Writer()
    writer.write(root)
    data = pickle.PROTO + b"\x02" + bytes(writer.out) + pickle.STOP
    return Pickled(data, [storage for storage, _ in writer.storage_keys])


class _Writer:
    def __init__(self) -> None:
        self.out = bytearray()
        self.storage_keys: dict[tuple[Storage, DType], str] = {}
        # Strings and names are remembered by value, and everything else by identity.
        self._memo: dict[Hashable, int] = {}
        self._kept_alive: list[Any] = []

    def write(self, value: Any) -> None:
        match value:
            case None:
                self.out += pickle.NONE
            case bool():
                self.out += pickle.NEWTRUE if value else pickle.NEWFALSE
            case int():
                self._integer(value)
            case float():
                self.out += pickle.BINFLOAT + struct.pack(">d", value)
            case str():
                self._text(value)
            case complex():
                self._call("builtins.complex", value.real, value.imag)
            case bytes():
                self._call("_codecs.encode", value.decode("latin-1"), "latin1")
            case TorchValue(name, None):
                self._name(name)
            case TorchValue(name, args) if args is not None:
                self._call(name, *args)
            case tuple() if len(value) <= 8 and all(type(item) in (int, float, str) for item in value):
                self._tuple(value)
            case _ if not self._recall(id(value)):
                self._shareable(value)
                self._remember(id(value))
                self._kept_alive.append(value)

    def _shareable(self, value: Any) -> None:
        match value:
            case StoredTensor():
                self._tensor(value)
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
                self._call("builtins.set", sorted(value, key=lambda member: dump(member).data))
            case bytearray():
                self._call("builtins.bytearray", bytes(value))
            case _:
                raise TypeError(f"{type(value).__name__} does not belong in a lazy tree")

    def _tensor(self, tensor: StoredTensor) -> None:
        if tensor.is_parameter:
            self._name("torch._utils._rebuild_parameter")
            self.out += pickle.MARK
        is_typed = tensor.dtype.storage_name is not None
        self._name(f"torch._utils._rebuild_tensor_v{2 if is_typed else 3}")
        self.out += pickle.MARK
        self._storage(tensor.storage, tensor.dtype)
        self._integer(tensor.offset)
        self._tuple(tensor.shape)
        self._tuple(tensor.stride)
        self._gradient_arguments(tensor.requires_grad and not tensor.is_parameter)
        if not is_typed:
            self._name(f"torch.{tensor.dtype.name}")
        if tensor.pending:
            self.write(dict.fromkeys(tensor.pending, True))
        self.out += pickle.TUPLE + pickle.REDUCE
        if tensor.is_parameter:
            self._gradient_arguments(tensor.requires_grad)
            self.out += pickle.TUPLE + pickle.REDUCE

    def _gradient_arguments(self, requires_grad: bool) -> None:
        self.write(requires_grad)
        self._call("collections.OrderedDict")  # No backward hooks.

    def _storage(self, storage: Storage, dtype: DType) -> None:
        key = self.storage_keys.setdefault((storage, dtype), str(len(self.storage_keys)))
        if dtype.storage_name:
            cls, length = f"torch.{dtype.storage_name}Storage", storage.nbytes // dtype.itemsize
        else:
            cls, length = "torch.storage.UntypedStorage", storage.nbytes
        self._tuple(("storage", TorchValue(cls), key, "cpu", length))
        self.out += pickle.BINPERSID

    def _integer(self, value: int) -> None:
        if 0 <= value < 1 << 8:
            self.out += pickle.BININT1 + value.to_bytes(1)
        elif -(1 << 31) <= value < 1 << 31:
            self.out += pickle.BININT + value.to_bytes(4, "little", signed=True)
        else:
            data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
            self.out += pickle.LONG1 + len(data).to_bytes(1) + data

    def _text(self, value: str) -> None:
        if not self._recall(value):
            data = value.encode("utf-8", "surrogatepass")
            self.out += pickle.BINUNICODE + len(data).to_bytes(4, "little") + data
            self._remember(value)

    def _name(self, dotted: str) -> None:
        if not self._recall((dotted,)):
            module, _, name = dotted.rpartition(".")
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
        self._batch((part for entry in mapping.items() for part in entry), pickle.SETITEMS)

    def _batch(self, items: Iterable[Any], opcode: bytes) -> None:
        self.out += pickle.MARK
        for item in items:
            self.write(item)
        self.out += opcode

    def _recall(self, key: Hashable) -> bool:
        index = self._memo.get(key)
        if index is not None:
            self._index(index, pickle.BINGET, pickle.LONG_BINGET)
        return index is not None

    def _remember(self, key: Hashable) -> None:
        self._index(self._memo.setdefault(key, len(self._memo)), pickle.BINPUT, pickle.LONG_BINPUT)

    def _index(self, index: int, short: bytes, long: bytes) -> None:
        self.out += short + index.to_bytes(1) if index < 1 << 8 else long + index.to_bytes(4, "little")

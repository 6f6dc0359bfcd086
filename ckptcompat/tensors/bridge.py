"""Live tensors into the lazy tree, and back."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ckptcompat.core import conversions, limits, originals
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.dtypes import DTYPES, DType
from ckptcompat.core.errors import CheckpointError, UnreadableError, damaged
from ckptcompat.core.keys import is_extra_state
from ckptcompat.core.text import describe_exception
from ckptcompat.core.tree import (
    QuantizedTensor,
    Shape,
    SparseTensor,
    Storage,
    StoredTensor,
    Tensor,
    TorchValue,
    TreeCopier,
    TreePath,
)
from ckptcompat.tensors.dtensors import is_dtensor
from ckptcompat.tensors.memory import is_ordinary, storage_id, writable

# Moves a storage that has been read to its device, given the tag that it was saved with.
Place = Callable[[torch.UntypedStorage, str], torch.UntypedStorage]


@dataclass(frozen=True, eq=False, slots=True)
class BorrowedTensor(Tensor):
    """One of the caller's tensors, which is never copied or written to."""

    value: torch.Tensor

    @classmethod
    def of(cls, value: torch.Tensor) -> BorrowedTensor:
        return cls(dtype_of(value), tuple(value.shape), value)

    @property
    def identity(self) -> Hashable:
        return tie_of(self.value)

    def reshaped(self, shape: Shape) -> BorrowedTensor | None:
        if is_dtensor(self.value):  # That may take the other ranks.
            return None
        return BorrowedTensor(self.dtype, shape, self.value.detach().reshape(shape))


@dataclass(frozen=True, eq=False)
class _Untouched:
    """One of the caller's objects, hidden from the rules and handed back as it is."""

    value: Any


def dtype_of(value: torch.Tensor | torch.dtype) -> DType:
    dtype = value if isinstance(value, torch.dtype) else value.dtype
    name = str(dtype).removeprefix("torch.")
    return DTYPES.get(name) or DType(name, dtype.itemsize)


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether it belongs to a lazy layer that does not know its shape yet."""
    return isinstance(tensor, torch.nn.UninitializedParameter | torch.nn.UninitializedBuffer)


def tie_of(tensor: torch.Tensor) -> Hashable:
    """A value that is equal for tensors that are the same view of the same memory."""
    if not (is_ordinary(tensor) and tensor.numel()):
        return id(tensor)
    place = (storage_id(tensor), tensor.storage_offset()) if tensor.is_meta else tensor.data_ptr()
    pending = tensor.is_conj(), tensor.is_neg()
    return tensor.device, place, tensor.dtype, tensor.shape, tensor.stride(), pending


def has_plain_shape(tensor: torch.Tensor) -> bool:
    """Whether each axis has one known length, unlike in a nested, lazy or symbolic tensor."""
    try:
        return not (is_lazy(tensor) or tensor.is_nested) and all(type(n) is int for n in tensor.shape)
    except (RuntimeError, TypeError):  # A subclass may decline to say.
        return False


def borrow(mapping: Mapping[Any, Any]) -> Checkpoint:
    """A tree with the caller's own tensors in copies of its containers, which rules may then change."""
    log = conversions.ConversionLog()

    def is_opaque(path: TreePath) -> bool:
        return bool(path) and is_extra_state(path[-1])

    def leaf(value: Any, path: TreePath) -> Any:
        if is_opaque(path):
            return _Untouched(value)
        if type(value) is np.ndarray and value.dtype.name in DTYPES:
            log.note(conversions.PLAIN, "turned a NumPy array into a tensor", path)
            tensor = BorrowedTensor.of(torch.from_numpy(np.array(value, dtype=value.dtype.name, order="C")))
            return tensor if (kept := originals.wanted()) is None else kept.remember(tensor, value)
        if isinstance(value, torch.Tensor) and has_plain_shape(value):
            return BorrowedTensor.of(value)
        return _Untouched(value) if isinstance(value, dict | list | tuple) else value

    root = mapping if isinstance(mapping, dict) and _is_container(mapping) else dict(mapping)
    tree = TreeCopier(leaf, is_opaque, _is_container).copy(root)
    return Checkpoint(tree, "mapping", conversions=log.changes())


class Materializer:
    """Reads tensors into memory. What shares a storage in the file shares one afterwards."""

    def __init__(self, place: Place = lambda storage, _: storage) -> None:
        self._place = place
        self._storages: dict[Storage, torch.UntypedStorage] = {}
        self._tensors: dict[Tensor, torch.Tensor] = {}
        self._borrowed: set[int] = set()

    def tree(self, root: Any) -> Any:
        return TreeCopier(lambda value, _: self._leaf(value)).copy(root)

    def is_borrowed(self, value: object) -> bool:
        return id(value) in self._borrowed

    def tensor(self, tensor: Tensor) -> torch.Tensor:
        if isinstance(tensor, BorrowedTensor):
            self._borrowed.add(id(tensor.value))
            return tensor.value
        if tensor not in self._tensors:
            self._tensors[tensor] = self._read(tensor)
        return self._tensors[tensor]

    def _leaf(self, value: Any) -> Any:
        match value:
            case Tensor():
                return self.tensor(value)
            case _Untouched():
                return value.value
            case TorchValue():
                return _torch_value(value)
            case set() if any(isinstance(member, Tensor | TorchValue | tuple) for member in value):
                return set(map(self.tree, value))
        return value

    def _read(self, tensor: Tensor) -> torch.Tensor:
        try:
            value = self._build(tensor)
        except CheckpointError:
            raise
        except (RuntimeError, ValueError) as error:
            owner = tensor.parts[0].storage.owner if tensor.parts else "a tensor"
            if (
                isinstance(tensor, SparseTensor) and tensor.form != "sparse_coo"
            ):  # Its indices may be unsorted.
                cause = f"the sparse tensor {owner} fails torch's checks: {describe_exception(error)}"
                raise UnreadableError(
                    cause, "Save it as `to_sparse_coo()`, or restore it from a backup."
                ) from error
            raise damaged(f"torch cannot build {owner}: {describe_exception(error)}") from error
        if tensor.is_parameter:
            return torch.nn.Parameter(value, tensor.requires_grad)
        return value.requires_grad_(tensor.requires_grad)

    def _build(self, tensor: Tensor) -> torch.Tensor:
        dtype = torch_dtype(tensor.dtype)
        if isinstance(tensor, SparseTensor):
            return self._sparse(tensor)
        if isinstance(tensor, QuantizedTensor):
            empty, integers = self._empty_quantized(tensor, dtype), tensor.integers
            return empty.set_(self._storage(integers.storage), integers.offset, tensor.shape, tensor.stride)
        if not isinstance(tensor, StoredTensor):
            return torch.empty(tensor.shape, dtype=dtype, device="meta")
        storage = self._storage(tensor.storage)
        value = torch.empty(0, dtype=dtype, device=storage.device)
        value.set_(storage, tensor.offset, tensor.shape, tensor.stride)
        value = value.conj() if "conj" in tensor.pending else value
        return value.neg() if "neg" in tensor.pending else value

    def _sparse(self, tensor: SparseTensor) -> torch.Tensor:
        *indices, values = (self.tensor(part).detach() for part in tensor.parts)
        # Unchecked indices would let later arithmetic write outside the tensor. They are copied, since a
        # tensor that shares their storage could change them after the check.
        for part in indices:
            limits.check_expansion(part.untyped_storage().nbytes(), part.nbytes, "a sparse tensor")
        first, *rest = *map(torch.clone, indices), values
        options: dict[str, Any] = {"size": tensor.shape, "check_invariants": not first.is_meta}
        options["device"] = first.device
        if tensor.form == "sparse_coo":
            return torch.sparse_coo_tensor(first, rest[0], is_coalesced=tensor.is_coalesced, **options)
        layout = getattr(torch, tensor.form)
        return torch.sparse_compressed_tensor(first, rest[0], rest[1], layout=layout, **options)

    def _empty_quantized(self, tensor: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
        scale, zero_point = self.tree((tensor.scale, tensor.zero_point))
        device = self._storage(tensor.integers.storage).device
        if tensor.axis is None:
            return torch._empty_affine_quantized(
                (0,), scale=scale, zero_point=zero_point, dtype=dtype, device=device
            )
        shape = [length if axis == tensor.axis else 0 for axis, length in enumerate(tensor.shape)]
        return torch._empty_per_channel_affine_quantized(
            shape, scales=scale, zero_points=zero_point, axis=tensor.axis, dtype=dtype, device=device
        )

    def _storage(self, storage: Storage) -> torch.UntypedStorage:
        if storage not in self._storages:
            try:
                data = torch.empty(storage.nbytes, dtype=torch.uint8, device="cpu")
            except RuntimeError as error:
                cause = f"there is not enough memory for the {storage.nbytes:,} bytes of {storage.owner}"
                raise UnreadableError(cause, "Use a larger machine; `migrate` alone needs little.") from error
            storage.read_into(writable(data))
            self._storages[storage] = self._place(data.untyped_storage(), storage.location)
        return self._storages[storage]


def torch_dtype(dtype: DType) -> torch.dtype:
    found = _torch_value(TorchValue(f"torch.{dtype.name}"))
    assert isinstance(found, torch.dtype)
    return found


def _torch_value(value: TorchValue) -> Any:
    name = value.name.rpartition(".")[2]
    if value.args is None:
        if not hasattr(torch, name):
            cause = f"it uses {value.name}, which torch {torch.__version__} lacks"
            raise UnreadableError(cause, "Upgrade torch.")
        return getattr(torch, name)
    try:
        if name == "_get_layout":
            layouts = {str(known): known for known in vars(torch).values() if type(known) is torch.layout}
            return layouts[value.args[0]]
        return torch.Size(*value.args) if name == "Size" else torch.device(*value.args)
    except (KeyError, RuntimeError, TypeError) as error:
        raise damaged(f"it holds an invalid {value.name}") from error


def _is_container(value: Any) -> bool:
    if type(value) in (dict, OrderedDict, Counter, list, tuple):
        return True
    return isinstance(value, dict) and _holds_tensors(value)


def _holds_tensors(mapping: Mapping[Any, Any]) -> bool:
    return any(
        isinstance(item, torch.Tensor) or (isinstance(item, dict) and _holds_tensors(item))
        for item in mapping.values()
    )

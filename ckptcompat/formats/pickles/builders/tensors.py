"""Every way in which torch has pickled a dense tensor."""

import struct
from dataclasses import replace
from typing import Any

from ckptcompat.core import conversions
from ckptcompat.core.dtypes import BY_STORAGE_NAME, DTYPES, STRUCT_CODES, DType
from ckptcompat.core.errors import damaged
from ckptcompat.core.text import dotted
from ckptcompat.core.tree import MemoryStorage, Storage, StoredTensor, Tensor, TreePath, contiguous_stride
from ckptcompat.files.byte_source import ByteSource, SwappedStorage
from ckptcompat.formats import fingerprints
from ckptcompat.formats.pickles import legacy_layout
from ckptcompat.formats.pickles.builders.python import build_object
from ckptcompat.formats.pickles.context import Builder, ReadContext
from ckptcompat.formats.pickles.records import (
    Call,
    Global,
    NoPlainForm,
    PersistentId,
    dict_record,
    fields_of,
    name_of,
    pairs_of,
)
from ckptcompat.formats.pickles.storages import (
    StorageId,
    check_extent,
    checked_sizes,
    is_size,
    parse_storage_id,
    storage_dtype,
)

JAGGED = "torch.nested._internal.nested_tensor._rebuild_njt"


def storage_of(reader: ReadContext, record: Any) -> tuple[StorageId, Storage]:
    """The storage that a record refers to or embeds."""
    if isinstance(record, PersistentId):
        stored = parse_storage_id(record.target or record)
        return stored, reader.storage_for(stored)
    if not isinstance(record, Call):
        raise ValueError
    if record not in reader.embedded:
        reader.embedded[record] = _embedded_storage(reader, record)
    return reader.embedded[record]


def _embedded_storage(reader: ReadContext, record: Any) -> tuple[StorageId, Storage]:
    """Read a storage that pickled its own data, as it does outside `torch.save`."""
    match record:
        case Call(Global("torch.storage._load_from_bytes"), (data,)):
            # The real function is an unrestricted `torch.load` of these bytes.
            layout = legacy_layout.locate(ByteSource.of_bytes(reader.bytes_of(data)), outer_size=0)
            reader.saved.names |= layout.saved.names
            if isinstance(layout.saved.root, PersistentId):
                stored = parse_storage_id(layout.saved.root)
                return stored, layout.storages[stored.key]
        case Call(Global(cls), (list(values),)) if cls in _STORAGE_CLASSES:
            dtype = storage_dtype(cls)
            reader.spend(len(values))
            data = struct.pack(f"<{len(values)}{STRUCT_CODES[dtype.name]}", *values)
            return StorageId("", dtype, len(values), "cpu"), MemoryStorage(data)
    raise ValueError


def view(reader: ReadContext, layout: Any, path: TreePath, dtype: DType | None = None) -> StoredTensor:
    """The tensor that (storage, offset, shape, stride) describes, checked against its storage."""
    record, offset, shape, stride = layout
    shape, stride = checked_sizes(shape), checked_sizes(stride)
    if not (is_size(offset) and len(shape) == len(stride)):
        raise ValueError
    stored, storage = storage_of(reader, record)
    if dtype and isinstance(storage, SwappedStorage):
        storage.word_size = dtype.word_size  # An untyped storage does not know it.
    dtype = dtype or stored.dtype
    start, available = stored.view or (0, stored.length)
    if stored.view and dtype != stored.dtype:
        raise ValueError
    last = offset + sum((length - 1) * step for length, step in zip(shape, stride, strict=True))
    if all(shape) and last >= available * stored.dtype.itemsize // dtype.itemsize:
        raise damaged(f"the tensor {dotted(path)} reaches outside its storage")
    check_extent(shape)
    if stored.unknown_class:
        raise NoPlainForm(f"the unknown type {stored.unknown_class}")
    if stored.nbytes % dtype.itemsize and (dtype.storage_name or isinstance(storage, SwappedStorage)):
        raise ValueError

    storage.owner = storage.owner or dotted(path)
    if stored.location != "cpu":
        reader.note_move(storage, stored.location, path)
    if stored.view:
        reader.evidence[fingerprints.STORAGE_SLICE] = None
    if not all(shape):
        return StoredTensor(dtype, shape, storage, 0, contiguous_stride(shape))
    return StoredTensor(dtype, shape, storage, start + offset, stride)


def _plain_view(reader: ReadContext, layout: Any, path: TreePath, dtype: DType | None = None) -> StoredTensor:
    tensor = view(reader, layout, path, dtype)
    if tensor.dtype.is_quantized:  # Without its scale it means nothing.
        raise ValueError
    return tensor


def _view_before_scalars(reader: ReadContext, layout: Any, path: TreePath, dtype: DType | None) -> Tensor:
    record, offset, shape, _ = layout
    if checked_sizes(shape):
        return _plain_view(reader, layout, path)
    # Before 0.4, rank 0 meant empty.
    reader.note(conversions.TENSOR, "gave an empty tensor the shape [0]", path)
    if record is None:
        return StoredTensor.from_bytes(dtype or DTYPES["float32"], (0,), b"")
    return _plain_view(reader, (record, offset, (0,), (1,)), path)


def _tensor_by_class(reader: ReadContext, call: Call, path: TreePath) -> Tensor:
    reader.evidence[fingerprints.BY_CLASS] = None
    return _view_before_scalars(reader, call.state, path, _TENSOR_CLASSES[call.name])


def _tensor_v1(reader: ReadContext, call: Call, path: TreePath) -> Tensor:
    return _view_before_scalars(reader, call.args, path, None)


def _tensor_v2(reader: ReadContext, call: Call, path: TreePath) -> Tensor:
    requires_grad, hooks, *rest = call.args[4:]
    dtype = None
    if call.name.endswith("v3"):
        try:
            dtype = dtype_named(rest.pop(0))
        except NoPlainForm:
            view(reader, call.args[:4], path)  # Whatever its type, an element takes a byte.
            raise
    tensor = _plain_view(reader, call.args[:4], path, dtype)
    reader.evidence[fingerprints.NO_HOOKS if hooks is None else fingerprints.HOOKS] = None
    if pairs_of(hooks):
        reader.note(conversions.LEFT_OUT, "left out the backward hooks of a tensor", path)
    pending = tuple(sorted(flag for flag, is_set in fields_of(rest[0]).items() if is_set)) if rest else ()
    allowed = {"conj", "neg"} if tensor.dtype.is_complex else {"neg"} if tensor.dtype.is_floating else set()
    if not allowed.issuperset(pending):
        raise ValueError if "conj" in set(pending) - allowed else NoPlainForm("an operation still to apply")
    if pending or requires_grad:
        return replace(tensor, requires_grad=can_require_grad(tensor, requires_grad), pending=pending)
    return tensor


def dtype_named(record: Any) -> DType:
    if not isinstance(record, Global):
        raise ValueError
    if dtype := DTYPES.get(record.name.removeprefix("torch.")):
        return dtype
    raise NoPlainForm(f"the unknown type {record.name[:100]}")


def build_parts(reader: ReadContext, call: Call, path: TreePath, oddity: str) -> tuple[Any, ...]:
    """Keep all the data of a tensor that the tree cannot hold, in a form that no model takes for a weight."""
    reader.note(conversions.OBJECT, f"turned a tensor with {oddity} into a tuple of its parts", path)
    return tuple(reader.convert_items((call.name, *(call.args or call.state)), path))


def part_of_tensor(reader: ReadContext, record: Any, path: TreePath) -> StoredTensor:
    """One of the dense tensors of which another kind is made."""
    if isinstance(tensor := reader.convert(record, path), StoredTensor):
        return tensor
    raise NoPlainForm("a part that is no dense tensor") if is_tensor(record) else ValueError


def can_require_grad(tensor: Tensor, wanted: Any) -> bool:
    """`wanted`, if the dtype allows it. Before 0.4 an integer could ask too, which now fails to load."""
    return bool(wanted) and (tensor.dtype.is_floating or tensor.dtype.is_complex)


def _wrapped(reader: ReadContext, record: Any, requires_grad: Any, path: TreePath, is_parameter: bool) -> Any:
    tensor = reader.convert(record, path)
    if isinstance(tensor, dict) or (isinstance(tensor, tuple) and is_tensor(record)):  # It has no plain form.
        return tensor
    if not isinstance(tensor, Tensor):
        raise ValueError
    return replace(tensor, requires_grad=can_require_grad(tensor, requires_grad), is_parameter=is_parameter)


def _variable(reader: ReadContext, call: Call, path: TreePath) -> Any:
    is_parameter = call.name.endswith(".Parameter")
    match call.args, call.state:
        case (), (data, gradient, _, requires_grad, _):  # 0.1.5 to 0.1.8
            reader.set_aside.append(((*path, "grad"), gradient))
        case (data,), (requires_grad, _, _):  # 0.1.9 to 0.3.1
            pass
        case (data, requires_grad), None:  # 0.4.1
            pass
        case (data,), None:
            requires_grad = is_parameter
        case _:
            raise ValueError
    if not is_parameter:
        reader.note(conversions.TENSOR, "turned a Variable into a tensor", path)
    return _wrapped(reader, data, requires_grad, path, is_parameter)


def _parameter(reader: ReadContext, call: Call, path: TreePath) -> Any:
    data, requires_grad, _, *state = call.args
    _set_aside_attributes(reader, state[0] if state else None, path)
    return _wrapped(reader, data, requires_grad, path, is_parameter=True)


def _subclass(reader: ReadContext, call: Call, path: TreePath) -> Any:
    rebuild, cls, args, state = call.args
    if is_share(name_of(cls)):
        return build_share(reader, Call(cls, tuple(args), state=state), path)
    if name_of(rebuild).endswith("_rebuild_wrapper_subclass"):  # Its data is all in its attributes.
        return build_object(reader, Call(cls, is_instance=True, state=state), path)
    inner = Call(rebuild, tuple(args))
    if inner.name == JAGGED:  # Its private attributes are torch's, and repeat its arguments.
        attributes = {name: value for name, value in fields_of(state).items() if not name.startswith("_")}
        state = dict_record(attributes)
    elif not is_tensor(inner):  # Only its own function knows what its arguments mean.
        return build_object(reader, Call(rebuild, inner.args, state=state), path)
    tensor = reader.convert(inner, path)
    if isinstance(tensor, Tensor) and name_of(cls) != "torch.Tensor":
        reader.note(conversions.OBJECT, f"turned {name_of(cls)} into a plain tensor", path)
    _set_aside_attributes(reader, state, path)
    return tensor


def _set_aside_attributes(reader: ReadContext, state: Any, path: TreePath) -> None:
    if pairs_of(state) or isinstance(state, tuple):
        reader.note(conversions.LEFT_OUT, "left out the Python attributes of a tensor", path)
        reader.set_aside.append((path, state))


def _from_another_device(reader: ReadContext, call: Call, path: TreePath) -> Any:
    data, dtype, device, requires_grad = call.args
    tensor = _wrapped(reader, data, requires_grad, path, is_parameter=False)
    if not isinstance(tensor, Tensor):
        return tensor
    message = f"moved from {device[:40] if isinstance(device, str) else 'its device'} to the CPU"
    if name_of(dtype) != f"torch.{tensor.dtype.name}":  # NumPy has no bfloat16.
        message += f" as {tensor.dtype.name}"
    reader.note(conversions.DEVICE, message, path)
    return tensor


def build_bare_storage(reader: ReadContext, record: PersistentId | Call, path: TreePath) -> Tensor:
    stored, storage = storage_of(reader, record)
    if stored.unknown_class or stored.dtype.is_quantized:
        reader.note(
            conversions.OBJECT, "turned a storage whose type no plain tensor has into its bytes", path
        )
        storage.owner = storage.owner or dotted(path)
        return StoredTensor(DTYPES["uint8"], (storage.nbytes,), storage, 0, (1,))
    reader.note(conversions.TENSOR, "turned a bare storage into a tensor", path)
    return _plain_view(reader, (record, 0, (stored.view[1] if stored.view else stored.length,), (1,)), path)


def is_storage(record: Any) -> bool:
    match record:
        case PersistentId(("storage", *_)) | Call(Global("torch.storage._load_from_bytes")):
            return True
    return False


def is_tensor(record: Any) -> bool:
    if isinstance(record, PersistentId):
        record = record.target
    return isinstance(record, Call) and (
        record.name in _TENSOR_BUILDERS or record.name.startswith(("torch._utils._rebuild_", JAGGED))
    )


def is_share(cls: str) -> bool:
    return cls.startswith("torch.distributed.") and cls.endswith((".ShardedTensor", ".DTensor"))


def build_share(reader: ReadContext, call: Call, path: TreePath) -> Tensor:
    from ckptcompat.formats.pickles.builders import distributed  # Too rare to slow every start.

    return distributed.build(reader, call.name, call.args, call.state, path)


_TENSOR_CLASSES = {
    f"{package}.{name}Tensor": dtype
    for name, dtype in BY_STORAGE_NAME.items()
    for package in ("torch", "torch.cuda")
}

_TENSOR_BUILDERS: dict[str, Builder] = {
    **dict.fromkeys(_TENSOR_CLASSES, _tensor_by_class),
    "torch._utils._rebuild_tensor": _tensor_v1,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v2,
    "torch.autograd.variable.Variable": _variable,
    "torch.nn.parameter.Parameter": _variable,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._utils._rebuild_device_tensor_from_numpy": _from_another_device,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _from_another_device,
    "torch._utils._rebuild_xla_tensor": _from_another_device,
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch.tensor._rebuild_from_type": _subclass,
    "fastai.torch_core._rebuild_from_type": _subclass,
}
_STORAGE_CLASSES = {name.replace("Tensor", "Storage") for name in _TENSOR_CLASSES}

BUILDERS: dict[str, Builder] = {
    **_TENSOR_BUILDERS,
    **dict.fromkeys((*_STORAGE_CLASSES, "torch.storage._load_from_bytes"), build_bare_storage),
}

"""Every way in which torch has pickled a tensor, and its small value types."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ckptcompat.dtypes import BY_STORAGE_NAME, DTYPES, DType
from ckptcompat.errors import UnreadableError, damaged
from ckptcompat.formats import conversions, fingerprints, limits
from ckptcompat.formats.pickles.records import Call, PersistentId, fields_of, name_of, pairs_of
from ckptcompat.formats.pickles.storages import is_size, parse_storage_id
from ckptcompat.text import dotted
from ckptcompat.tree import Shape, StoredTensor, Tensor, TorchValue, TreePath

if TYPE_CHECKING:
    from ckptcompat.formats.pickles.interpreter import Interpreter
    from ckptcompat.formats.pickles.python_values import Builder

_SCHEMES = (
    "per_tensor_affine",
    "per_tensor_symmetric",
    "per_channel_affine",
    "per_channel_symmetric",
    "per_channel_affine_float_qparams",
)
CONSTANTS = frozenset(f"torch.{name}" for name in (*DTYPES, *_SCHEMES))


def _sizes(record: Any) -> Shape:
    if isinstance(record, Call) and record.name == "torch.Size":
        (record,) = record.args
    if not isinstance(record, tuple | list) or len(record) > limits.RANK or not all(map(is_size, record)):
        raise ValueError
    return tuple(map(int, record))


def _view(reader: Interpreter, layout: Any, path: TreePath, dtype: DType | None = None) -> StoredTensor:
    """The tensor that (storage, offset, shape, stride) describes, checked against its storage."""
    record, offset, shape, stride = layout
    shape, stride = _sizes(shape), _sizes(stride)
    if not (isinstance(record, PersistentId) and is_size(offset) and len(shape) == len(stride)):
        raise ValueError
    stored = parse_storage_id(record)
    storage = reader.storage_for(stored)
    dtype = dtype or stored.dtype
    start, available = stored.view or (0, stored.nbytes // dtype.itemsize)
    last = offset + sum((length - 1) * step for length, step in zip(shape, stride, strict=True))
    if all(shape) and last >= available:
        raise damaged(f"the tensor {dotted(path)} reaches outside its storage")

    storage.owner = storage.owner or dotted(path)
    if stored.location != "cpu":
        reader.note(conversions.DEVICE, f"moved from {stored.location[:40]} to the CPU", path)
    if stored.view:
        reader.evidence[fingerprints.STORAGE_SLICE] = None
    tensor = StoredTensor(dtype, shape, storage, start + offset if all(shape) else 0, stride)
    if not is_size(tensor.numel * dtype.itemsize):
        raise ValueError
    return tensor


def _view_before_scalars(reader: Interpreter, layout: Any, path: TreePath, dtype: DType | None) -> Tensor:
    record, offset, shape, _ = layout
    if _sizes(shape):
        return _view(reader, layout, path)
    # Before 0.4, rank 0 meant empty.
    reader.note(conversions.TENSOR, "gave an empty tensor the shape [0]", path)
    if record is None:
        return StoredTensor.from_bytes(dtype or DTYPES["float32"], (0,), b"")
    return _view(reader, (record, offset, (0,), (1,)), path)


def _tensor_by_class(reader: Interpreter, call: Call, path: TreePath) -> Tensor:
    return _view_before_scalars(reader, call.state, path, _TENSOR_CLASSES[call.name])


def _tensor_v1(reader: Interpreter, call: Call, path: TreePath) -> Tensor:
    return _view_before_scalars(reader, call.args, path, None)


def _tensor_v2(reader: Interpreter, call: Call, path: TreePath) -> Tensor:
    requires_grad, hooks, *rest = call.args[4:]
    dtype = DTYPES[name_of(rest.pop(0)).removeprefix("torch.")] if call.name.endswith("v3") else None
    tensor = _view(reader, call.args[:4], path, dtype)
    reader.evidence[fingerprints.NO_HOOKS if hooks is None else fingerprints.HOOKS] = None
    if pairs_of(hooks):
        reader.note(conversions.LEFT_OUT, "left out the backward hooks of a tensor", path)
    pending = tuple(sorted(flag for flag, is_set in fields_of(rest[0]).items() if is_set)) if rest else ()
    if not set(pending) <= ({"conj", "neg"} if tensor.dtype.is_complex else {"neg"}):
        raise ValueError
    if pending or requires_grad:
        return replace(tensor, requires_grad=_can_require_grad(tensor, requires_grad), pending=pending)
    return tensor


def _can_require_grad(tensor: Tensor, wanted: Any) -> bool:
    # Before 0.4 an integer Variable could ask for gradients; today that fails to load.
    return bool(wanted) and (tensor.dtype.is_floating or tensor.dtype.is_complex)


def _wrapped(
    reader: Interpreter, record: Any, requires_grad: Any, path: TreePath, is_parameter: bool
) -> Tensor:
    tensor = reader.convert(record, path)
    if not isinstance(tensor, Tensor):
        raise ValueError
    if not isinstance(tensor, StoredTensor):
        return tensor
    return replace(tensor, requires_grad=_can_require_grad(tensor, requires_grad), is_parameter=is_parameter)


def _variable(reader: Interpreter, call: Call, path: TreePath) -> Tensor:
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


def _parameter(reader: Interpreter, call: Call, path: TreePath) -> Tensor:
    data, requires_grad, _, *state = call.args
    _set_aside_attributes(reader, state[0] if state else None, path)
    return _wrapped(reader, data, requires_grad, path, is_parameter=True)


def _subclass(reader: Interpreter, call: Call, path: TreePath) -> Any:
    rebuild, cls, args, state = call.args
    if name_of(cls) != "torch.Tensor":
        reader.note(conversions.OBJECT, f"turned {name_of(cls)} into a plain tensor", path)
    _set_aside_attributes(reader, state, path)
    tensor = reader.convert(Call(rebuild, tuple(args)), path)
    if not isinstance(tensor, Tensor):
        raise ValueError
    return tensor


def _set_aside_attributes(reader: Interpreter, state: Any, path: TreePath) -> None:
    if pairs_of(state) or isinstance(state, tuple):
        reader.note(conversions.LEFT_OUT, "left out the Python attributes of a tensor", path)
        reader.set_aside.append((path, state))


def build_bare_storage(reader: Interpreter, record: PersistentId, path: TreePath) -> Tensor:
    stored = parse_storage_id(record)
    reader.note(conversions.TENSOR, "turned a bare storage into a tensor", path)
    return _view(reader, (record, 0, (stored.view[1] if stored.view else stored.length,), (1,)), path)


def refuse_unknown_tensor(call: Call, path: TreePath) -> None:
    """A tensor must never pass for an ordinary object, whose fields would be kept but not its meaning."""
    name = call.name
    if name.startswith("torch.") and ("._rebuild_" in name or name.endswith(("Storage", "_load_from_bytes"))):
        raise UnreadableError(
            f"{dotted(path) or 'its root'} is a kind of tensor that ckptcompat cannot read ({name})",
            "Save it again as an ordinary dense tensor, with the PyTorch that wrote it.",
        )


def _size(reader: Interpreter, call: Call, path: TreePath) -> TorchValue:
    (lengths,) = call.args
    if not isinstance(lengths, tuple | list) or not all(is_size(abs(length)) for length in lengths):
        raise ValueError
    return TorchValue(call.name, (tuple(lengths),))


def _device_or_layout(reader: Interpreter, call: Call, path: TreePath) -> TorchValue:
    match call.args:
        case (str(name), *index) if len(index) < 2 and all(map(is_size, index)):
            return TorchValue(call.name, (str(name), *index))
    raise ValueError


def _version(reader: Interpreter, call: Call, path: TreePath) -> Any:
    reader.note(conversions.PLAIN, "turned a torch version into a string", path)
    return reader.convert(call.args[0], path)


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
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch.tensor._rebuild_from_type": _subclass,
    "fastai.torch_core._rebuild_from_type": _subclass,
}
TENSOR_NAMES = frozenset(_TENSOR_BUILDERS)

BUILDERS: dict[str, Builder] = {
    **_TENSOR_BUILDERS,
    "torch.Size": _size,
    "torch.device": _device_or_layout,
    "torch.serialization._get_layout": _device_or_layout,
    "torch.torch_version.TorchVersion": _version,
}

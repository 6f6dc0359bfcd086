"""NumPy arrays and scalars, read without NumPy: arrays become tensors, and scalars numbers."""

import math
import struct
from dataclasses import replace
from typing import Any, NamedTuple

from ckptcompat.core import conversions
from ckptcompat.core.dtypes import DTYPES, STRUCT_CODES, DType
from ckptcompat.core.tree import Shape, StoredTensor, TreePath, contiguous_stride
from ckptcompat.files.byte_source import swap_bytes
from ckptcompat.formats.pickles.builders.python import build_object
from ckptcompat.formats.pickles.context import Builder, ReadContext
from ckptcompat.formats.pickles.records import Call, Global, NoPlainForm
from ckptcompat.formats.pickles.storages import checked_shape

_CLASSES = "numpy.ndarray", "numpy.matrix", "numpy.memmap"
# By NumPy's code for a type, such as f4.
_NUMBERS = {f"{name[0]}{DTYPES[name].itemsize}": DTYPES[name] for name in STRUCT_CODES}
_AS_PYTHONS = "bool", "int64", "float64", "complex128"


class Element(NamedTuple):
    code: str
    is_big_endian: bool

    @classmethod
    def parse(cls, record: Any) -> "Element":
        match record:
            case Call(Global("numpy.dtype"), (str(code), *_), state=(_, str(order), *_)):
                return cls(code, order == ">")
        return cls("unknown", False)

    @property
    def dtype(self) -> DType | None:
        return _NUMBERS.get(self.code)

    @property
    def is_text(self) -> bool:
        return self.code.startswith(("U", "S"))

    def decode(self, data: bytes) -> Any:
        if self.code.startswith("U"):
            return data.decode("utf-32-be" if self.is_big_endian else "utf-32-le", "surrogatepass").rstrip(
                "\0"
            )
        if self.code.startswith("S"):
            return data.rstrip(b"\0")
        order = ">" if self.is_big_endian else "<"
        parts = struct.unpack(order + STRUCT_CODES[_NUMBERS[self.code].name], data)
        return complex(*parts) if len(parts) == 2 else parts[0]


def code_of(dtype: Any) -> str:
    element = Element.parse(dtype)
    return (">" if element.is_big_endian else "<") + element.code


def _scalar(reader: ReadContext, call: Call, path: TreePath) -> Any:
    element = Element.parse(call.args[0])
    if not (element.dtype or element.is_text):
        return build_object(reader, call, path)
    kind = "number" if element.dtype else "string"
    if element.dtype and element.dtype.name not in _AS_PYTHONS:
        reader.note(conversions.PLAIN, f"turned a NumPy {element.dtype.name} into a wider number", path)
    else:
        reader.note(conversions.PLAIN_ALIKE, f"turned a NumPy scalar into a {kind}", path)
    return element.decode(reader.bytes_of(call.args[1]))


def _array(reader: ReadContext, call: Call, path: TreePath) -> Any:
    axes: Any = None
    match call.args, call.state:
        case (Global(cls), *_), (*_, shape, dtype, fortran, data) if cls in _CLASSES:
            pass
        case (data, dtype, shape, "C" | "F" as order, *_), None:
            fortran = order == "F"
        case (data, dtype, shape, "K", axes), None:  # From NumPy 2.3, for transposed arrays.
            fortran = False
        case _:
            return build_object(reader, call, path)
    element, shape = Element.parse(dtype), checked_shape(shape)
    stride = contiguous_stride(shape[::-1])[::-1] if fortran else contiguous_stride(shape)
    if axes is not None:
        if sorted(axes) != list(range(len(shape))):
            raise ValueError
        shape, stride = (tuple(sizes[axis] for axis in axes) for sizes in (shape, stride))

    if element.dtype:
        reader.note(conversions.PLAIN, "turned a NumPy array into a tensor", path)
        data = reader.bytes_of(data)
        if len(data) != math.prod(shape) * element.dtype.itemsize:
            raise ValueError
        data = swap_bytes(data, element.dtype.word_size) if element.is_big_endian else data
        return replace(StoredTensor.from_bytes(element.dtype, shape, data), stride=stride)
    if element.code.startswith("O"):
        # NumPy lists objects in row order, whatever the array's own order.
        values, stride = reader.convert_items(data, path), contiguous_stride(shape)
    elif element.is_text:
        if element.code[1:] == "0":  # Its strings take no room, so nothing bounds their number.
            raise NoPlainForm
        data = reader.bytes_of(data)
        width = len(data) // max(math.prod(shape), 1) or 1
        values = [element.decode(data[start : start + width]) for start in range(0, len(data), width)]
    else:
        return build_object(reader, call, path)
    if len(values) != math.prod(shape):
        raise ValueError
    reader.note(conversions.PLAIN, "turned a NumPy array of text or objects into a list", path)
    reader.spend(len(values) * len(shape))
    return _nest(values, shape, stride, 0) if values else []


def _nest(values: list[Any], shape: Shape, stride: Shape, start: int) -> Any:
    if not shape:
        return values[start]
    return [_nest(values, shape[1:], stride[1:], start + index * stride[0]) for index in range(shape[0])]


def _dtype(reader: ReadContext, call: Call, path: TreePath) -> Any:
    if dtype := Element.parse(call).dtype:
        reader.note(conversions.PLAIN, "turned a NumPy dtype into its name", path)
        return dtype.name
    return build_object(reader, call, path)


SCALAR_NAME = "numpy._core.multiarray.scalar"
ARRAY_NAMES = frozenset({"numpy._core.multiarray._reconstruct", "numpy._core.numeric._frombuffer"})

BUILDERS: dict[str, Builder] = {
    **dict.fromkeys(ARRAY_NAMES, _array),
    SCALAR_NAME: _scalar,
    "numpy.dtype": _dtype,
}

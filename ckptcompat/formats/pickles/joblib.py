"""joblib's arrays. Its pickle describes each one, and the data follows at once, between two opcodes."""

import math
from collections.abc import Callable

from ckptcompat.core.errors import UnreadableError
from ckptcompat.formats.pickles.records import Call, Global, fields_of
from ckptcompat.formats.pickles.storages import checked_shape

_HAS_OBJECTS = 1  # Among the flags of a dtype.


def read_array(wrapper: Call, take: Callable[[int], bytes]) -> bool:
    """Make the record that of the array. Return False if a pickle follows instead, as it does for objects."""
    match fields := fields_of(wrapper.state):
        case {
            "subclass": Global("numpy.ndarray" | "numpy.matrix" | "numpy.memmap") as cls,
            "shape": shape,
            "order": "C" | "F" as order,
            "dtype": Call(
                Global("numpy.dtype"), (str(code), *_), state=(_, _, _, _, _, int(size), _, int(flags), *_)
            ) as dtype,
        } if wrapper.name.endswith(".NumpyArrayWrapper"):
            pass
        case _:  # Before 0.10 each array was a file of its own.
            raise UnreadableError(
                "this is a joblib file, with arrays in a layout that cannot be read",
                "If you trust it, open it with joblib, and save the weights with torch.save.",
            )
    if flags & _HAS_OBJECTS:
        return False
    if fields.get("numpy_array_alignment_bytes") is not None:
        take(take(1)[0])
    # Only a dtype of variable size states it.
    if (itemsize := size if size >= 0 else int(code[1:])) < 0:
        raise ValueError
    data = take(math.prod(checked_shape(shape)) * itemsize)
    wrapper.callee, wrapper.is_instance = Global("numpy._core.multiarray._reconstruct"), False
    wrapper.args, wrapper.state = (cls, (0,), b"b"), (1, shape, dtype, order == "F", data)
    return True

"""A fast path through the long runs of keys and ordinary tensors that make up most of a checkpoint's pickle.

One regular expression takes the place of some twenty opcodes, and gives the same records. Of what they
remember, only the keys and the tensor are kept; the parser starts again if anything else is asked for.
"""

import math
import re
from functools import lru_cache
from typing import IO, Any, cast

from ckptcompat.core.dtypes import DType
from ckptcompat.formats.pickles.records import Call, Global, PersistentId
from ckptcompat.formats.pickles.storages import known_dtype

_INT = rb"(?:K.|M..|J...[\0-\x7f])"
_GET = rb"(?:h.|j....)"
# `re` is quicker with an empty alternative than with `?`.
_PUT = rb"(?:r....|q.|)"
_PUT_INDEX = rb"(?:[rq]((?<=r)....|(?<=q).)|)"
_TUPLE = rb"(\)|%b(?:\x85|%b(?:\x86|%b\x87))|\(%b{1,8}t)%b" % (_INT, _INT, _INT, _INT, _PUT)
_ENTRY = b"".join(
    [
        rb"(?:X(.)\0\0\0([^\0]{0,255})[rq]((?<=r)....|(?<=q).)|)",  # The tensor's key in its dict.
        rb"(%b\(\(%b%b)" % (_GET, _GET, _GET),  # The function, "storage" and the storage's class.
        rb"X(.)\0\0\0([0-9]{1,20})%b" % _PUT_INDEX,  # The storage's key.
        rb"(?:(%b)|X\x06\0\0\0(cuda:[0-9])%b)" % (_GET, _PUT),  # Its device.
        rb"(%b)(N|)t%bQ(%b)%b%b" % (_INT, _PUT, _INT, _TUPLE, _TUPLE),  # Its length; offset, shape, stride.
        rb"\x89(%b)\)R%bt%bR%b" % (_GET, _PUT, _PUT, _PUT_INDEX),  # No gradient, and no hooks.
    ]
)
_REBUILD, _ORDERED_DICT = Global("torch._utils._rebuild_tensor_v2"), Global("collections.OrderedDict")
_NO_HOOKS = Call(_ORDERED_DICT)
_FIRST_WINDOW, _LARGEST_WINDOW = 512, 1 << 16

# The dtype; the persistent id's class and what follows its key; the call's other arguments.
_Kind = tuple[DType, Global, tuple[Any, ...], tuple[Any, ...]]


class Restart(Exception):
    """The pickle needs something that the fast path did not keep, so it must be parsed again without."""


class PlainTensor(Call):
    """A call of `_rebuild_tensor_v2` that is known to be valid: not empty, and inside its storage."""

    __slots__ = ("dtype",)
    callee, is_instance, kwargs, state = _REBUILD, False, None, None
    items = entries = cast(Any, ())

    def __init__(self, dtype: DType, args: tuple[Any, ...]) -> None:
        self.dtype, self.args = dtype, args


def starts_a_run(value: Any) -> bool:
    return type(value) is Global and value.name == _REBUILD.name


def read_run(
    file: IO[bytes], start: int, stack: list[Any], memo: dict[int, Any], most: int
) -> list[PersistentId]:
    """Read up to about `most` tensors from `start` on. If there is none, the file's position stays."""
    resume, references, window = file.tell(), list[PersistentId](), _FIRST_WINDOW
    while len(references) < most:
        file.seek(start)
        if not (length := _read_window(file.read(window), stack, memo, references)):
            break
        resume = start = start + length
        window = min(4 * window, _LARGEST_WINDOW)
    file.seek(resume)
    return references


def _read_window(data: bytes, stack: list[Any], memo: dict[int, Any], references: list[PersistentId]) -> int:
    match_entry, number, end = re.compile(_ENTRY, re.DOTALL).match, int.from_bytes, 0
    kinds: dict[tuple[Any, ...], _Kind | None] = {}
    while found := match_entry(data, end):
        groups = found.groups()
        name_length, name, name_index, head, key_length, key, key_index = groups[:7]
        spelling = head, groups[7:-1]
        if not (kind := kinds.get(spelling)):
            kind = kinds[spelling] = _kind(memo, head, *spelling[1])
        if not kind or key_length[0] != len(key):
            break
        if name_length:
            if name_length[0] != len(name):
                break
            stack.append(name := name.decode("utf-8", "surrogatepass"))
            memo[number(name_index, "little")] = name
        dtype, cls, after_key, after_storage = kind
        key = key.decode()
        references.append(reference := PersistentId(("storage", cls, key, *after_key)))
        stack.append(tensor := PlainTensor(dtype, (reference, *after_storage)))
        if key_index:
            memo[number(key_index, "little")] = key
        if index := groups[-1]:
            memo[number(index, "little")] = tensor
        end = found.end()
    return end


def _kind(
    memo: dict[int, Any], head: bytes, device: bytes | None, cuda: bytes, *spelled: bytes
) -> _Kind | None:
    """All but the keys. None unless the remembered values and the numbers are those of an ordinary tensor."""
    length, view, offset, shape, stride, hooks = spelled
    remembered = [memo.get(index) for index in _numbers(_GET, head + hooks + (device or b""))]
    match remembered if device else [*remembered, cuda.decode()]:
        case [Global() as function, "storage", Global() as cls, Global() as empty, str(location)]:
            dtype, layout = known_dtype(cls.name), _layout(length + offset, shape, stride)
            if layout and dtype and not dtype.is_quantized and (function, empty) == (_REBUILD, _ORDERED_DICT):
                no_slice = (None,) if view else ()
                return dtype, cls, (location, layout[0], *no_slice), (*layout[1:], False, _NO_HOOKS)
    return None


@lru_cache(maxsize=4096)
def _layout(*spelled: bytes) -> tuple[Any, ...]:
    """The storage's length, and the offset, shape and stride. Empty if those need a closer look."""
    (length, offset), shape, stride = (_numbers(_INT, opcodes) for opcodes in spelled)
    if len(shape) != len(stride) or not 0 < math.prod(shape) < 1 << 58:
        return ()
    last = offset + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    return (length, offset, shape, stride) if last < length else ()


@lru_cache(maxsize=4096)
def _numbers(pattern: bytes, opcodes: bytes) -> tuple[int, ...]:
    return tuple(int.from_bytes(found[1:], "little") for found in re.findall(pattern, opcodes, re.DOTALL))

"""A shortcut through the long runs of keys and ordinary tensors that make up most of a checkpoint's pickle.

One regular expression takes the place of some twenty opcodes, and gives the same records. Of what they
remember, only the keys and the tensor are kept; the parser starts again if anything else is asked for.
"""

import re
from functools import cache, lru_cache
from typing import IO, Any

from ckptcompat.formats.pickles.records import Call, Global, PersistentId

_INT = rb"(?:K.|M..|J...[\0-\x7f])"
_GET = rb"(?:h.|j....)"
_PUT = rb"(?:q.|r....)?"
_TUPLE = rb"(\)|%b\x85|%b{2}\x86|%b{3}\x87|\(%b{1,8}t)%b" % (_INT, _INT, _INT, _INT, _PUT)
_TENSOR = b"".join(
    [
        rb"(%b\(\(%b%b)" % (_GET, _GET, _GET),  # The function, "storage" and the storage's class.
        rb"X(.)\0\0\0([0-9]{1,20})(%b)" % _PUT,  # The storage's key.
        rb"(?:(%b)|X\x06\0\0\0(cuda:[0-9])%b)" % (_GET, _PUT),  # Its device.
        rb"(%b)(N?)t%bQ(%b)%b%b" % (_INT, _PUT, _INT, _TUPLE, _TUPLE),  # Its length; offset, shape, stride.
        rb"\x89(%b)\)R%bt%bR(%b)" % (_GET, _PUT, _PUT, _PUT),  # No gradient, and no hooks.
    ]
)
_REBUILD, _ORDERED_DICT = Global("torch._utils._rebuild_tensor_v2"), Global("collections.OrderedDict")
_NO_HOOKS = Call(_ORDERED_DICT)
_FIRST_WINDOW, _LARGEST_WINDOW = 256, 1 << 20


class PlainTensor(Call):
    """A call of `_rebuild_tensor_v2` whose arguments are known to have the usual types."""

    __slots__ = ()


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
    match_tensor, end = _tensor_pattern().match, 0
    constants: dict[Any, Any] = {}
    while True:
        position, name = end, None
        if data[position : position + 1] == b"X":  # The tensor's key in its dict.
            position += 5 + int.from_bytes(data[position + 1 : position + 5], "little")
            name = data[end + 5 : position]
            name_put = data[position : position + (2 if data[position : position + 1] == b"q" else 5)]
            position += len(name_put)
        if not (found := match_tensor(data, position)) or (name is not None and name_put[:1] not in b"qr"):
            return end
        head, key_length, key, key_put, device, cuda, length, view, offset, shape, stride, hooks, put = (
            found.groups()
        )
        if (known := constants.get((head, device, cuda, hooks))) is None:
            known = constants[head, device, cuda, hooks] = _constants(memo, head, device, cuda, hooks)
        if not known or key_length[0] != len(key):
            return end

        if name is not None:
            stack.append(text := name.decode("utf-8", "surrogatepass"))
            memo[int.from_bytes(name_put[1:], "little")] = text
        key = key.decode()
        stored = ("storage", known[0], key, known[1], *_numbers(length))
        references.append(reference := PersistentId((*stored, None) if view else stored))
        arguments = reference, *_numbers(offset), _numbers(shape), _numbers(stride), False, _NO_HOOKS
        stack.append(tensor := PlainTensor(_REBUILD, arguments))
        if key_put:
            memo[int.from_bytes(key_put[1:], "little")] = key
        if put:
            memo[int.from_bytes(put[1:], "little")] = tensor
        end = found.end()


def _constants(
    memo: dict[int, Any], head: bytes, device: bytes | None, cuda: bytes, hooks: bytes
) -> tuple[Any, ...]:
    """The storage's class and device. Empty if the remembered values are not those of an ordinary tensor."""
    gets = re.findall(_GET, head + hooks + (device or b""), re.DOTALL)
    match [memo.get(int.from_bytes(get[1:], "little")) for get in gets] + ([] if device else [cuda.decode()]):
        case [Global() as function, "storage", Global() as cls, Global() as empty, str(location)]:
            return (cls, location) if (function, empty) == (_REBUILD, _ORDERED_DICT) else ()
    return ()


@lru_cache(maxsize=4096)
def _numbers(opcodes: bytes) -> tuple[int, ...]:
    return tuple(int.from_bytes(number[1:], "little") for number in re.findall(_INT, opcodes, re.DOTALL))


@cache
def _tensor_pattern() -> re.Pattern[bytes]:
    return re.compile(_TENSOR, re.DOTALL)

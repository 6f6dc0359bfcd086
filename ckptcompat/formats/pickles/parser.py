"""Runs pickle opcodes of protocols 0 to 5 against inert records.

`pickle.Unpickler` with its own `find_class` is not enough. It hashes keys, sets attributes and sizes
its memo as the file dictates: a 9-byte pickle makes it allocate 4 GiB, and a deeply nested key crashes it.
"""

import codecs
import pickle
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import IO, Any, NoReturn

from ckptcompat.core import limits, tally
from ckptcompat.core.errors import UnreadableError, damaged, truncated
from ckptcompat.formats.pickles import fast_path
from ckptcompat.formats.pickles.records import DICT, FROZENSET, SET, Call, Global, PersistentId, Python2Text


@dataclass
class ParsedPickle:
    """The records of one pickle, and what parsing it showed."""

    root: Any
    protocol: int
    is_python2: bool
    names: set[str]
    persistent_ids: list[PersistentId]
    nbytes: int
    # The Python 2 `str` values within ASCII, which are held as ordinary text.
    python2_ascii: list[str] = field(default_factory=list)


def parse(file: IO[bytes], end: int, stored: int | None = None) -> ParsedPickle:
    """Parse the pickle at the file's position, and leave the position just after it.

    `stored` is the size of the file on disk, which is less than `end` if it is compressed.
    """
    stored = end if stored is None else stored
    parser = _Parser(file, end, stored, may_use_fast_path=True)
    try:
        try:
            root = parser.run()
        except fast_path.Restart:
            file.seek(parser.start)
            root = (parser := _Parser(file, end, stored, may_use_fast_path=False)).run()
    except EOFError:
        raise truncated("it ends in the middle of its index") from None
    except (IndexError, KeyError, TypeError, ValueError) as error:
        raise damaged(f"its index makes no sense at byte {file.tell():,}") from error
    nbytes = file.tell() - parser.start
    return ParsedPickle(
        root, parser.protocol, parser.is_python2, parser.names, parser.persistent_ids, nbytes, parser.ascii
    )


class _Parser:
    def __init__(self, file: IO[bytes], end: int, stored: int, may_use_fast_path: bool) -> None:
        self.file, self.start, self.end, self.stored = file, file.tell(), end, stored
        self.tally = tally.current()
        self.most_remembered = limits.PICKLE_MEMO - self.tally.taken("remembered values")
        self.may_use_fast_path, self.used_fast_path = may_use_fast_path, False
        self.stack: list[Any] = []
        self.outer_stacks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}
        self.protocol = 0
        self.is_python2 = False
        self.ascii: list[str] = []
        self.names: set[str] = set()
        self.persistent_ids: list[PersistentId] = []
        # While an array's own pickle is read inside joblib's: what describes the array, and the outer memo.
        self.suspended: tuple[Call, dict[int, Any]] | None = None

    def run(self) -> Any:
        read = self.file.read
        objects, most_objects, turn = 0, limits.PICKLE_OBJECTS - self.tally.taken("objects"), 0
        try:
            for turn in chain.from_iterable(self.operations()):  # noqa: B007
                opcode = read(1)
                if make := _VALUES.get(opcode):
                    if opcode in _OBJECTS and (objects := objects + 1) > most_objects:
                        most_objects = self.allow(objects, limits.PICKLE_OBJECTS, "objects")
                    value = make(self)  # May switch stacks, so it comes before the lookup of `self.stack`.
                    may_start_run = opcode in _GET_BYTES and fast_path.starts_a_run(value)
                    if may_start_run and (run := self.tensor_run(opcode, objects)):
                        objects += run * _OBJECTS_PER_TENSOR
                    else:
                        self.stack.append(value)
                elif opcode == pickle.STOP:
                    if not self.suspended:
                        return self.stack.pop()
                    self.resume(*self.suspended)
                elif opcode:
                    _ACTIONS[opcode](self)
                else:
                    raise EOFError
        finally:  # A pickle that is refused has had its share too.
            self.count(turn, objects)
        raise AssertionError  # `operations` raises instead of ending.

    def operations(self) -> Iterator[range]:
        """The turns that `run` may take, granted in batches so that counting them costs nothing."""
        done = 0
        while True:
            most = self.allow(done + 1, limits.PICKLE_OPERATIONS, "operations")
            yield range(done, most)
            done = most

    def allow(self, count: int, base: int, what: str) -> int:
        """What the bytes read so far make of a limit. Refuses the file if `count` is beyond even that."""
        parsed = self.file.tell() - self.start + self.tally.taken("bytes")
        most = limits.allowance(base, parsed, self.tally.stored if self.tally.is_shared else self.stored)
        if count > (left := most - self.tally.taken(what)):
            raise limits.exceeded(f"{what} in its index", most)
        return left

    def count(self, operations: int, objects: int) -> None:
        used = self.tally.used
        used["operations"] += operations
        used["objects"] += objects
        used["remembered values"] += len(self.memo)
        used["bytes"] += self.file.tell() - self.start

    def tensor_run(self, opcode: bytes, objects: int) -> int:
        if not (self.may_use_fast_path and self.protocol == 2) or self.tally.is_shared:
            return 0
        start = self.file.tell() - _GET_BYTES[opcode]
        most_objects = limits.allowance(limits.PICKLE_OBJECTS, self.end - self.start, self.stored)
        most = (most_objects - objects) // _OBJECTS_PER_TENSOR
        references = fast_path.read_run(self.file, start, self.stack, self.memo, most)
        if len(references) > most:
            raise limits.exceeded("objects in its index", most_objects)
        self.persistent_ids += references
        self.used_fast_path |= bool(references)
        return len(references)

    # Arguments.

    def take(self, length: int) -> bytes:
        if length > 0xFFFF:  # `read` allocates before it finds that the file is shorter.
            stop = self.file.tell() + length
            if stop > self.end:
                raise EOFError
            if stop - self.start > limits.PICKLE_BYTES:
                raise limits.exceeded("bytes in its index", limits.PICKLE_BYTES)
        data = self.file.read(length)
        if len(data) < length:
            raise EOFError
        return data

    def unsigned(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def counted(self, width: int) -> bytes:
        return self.take(self.unsigned(width))

    def text(self, width: int) -> str:
        return self.counted(width).decode("utf-8", "surrogatepass")

    def line(self) -> bytes:
        line = self.file.readline(limits.JSON_BYTES)
        if not line.endswith(b"\n"):
            raise EOFError
        return line[:-1]

    def pop(self, number: int) -> tuple[Any, ...]:
        if len(self.stack) < number:
            raise IndexError
        popped = tuple(self.stack[-number:])
        del self.stack[-number:]
        return popped

    def pop_marked(self) -> list[Any]:
        marked, self.stack = self.stack, self.outer_stacks.pop()
        return marked

    # Values.

    def decimal(self) -> int:
        line = self.line()
        return line == b"01" if line in (b"00", b"01") else int(line.removesuffix(b"L"))

    def python2_text(self, data: bytes) -> str:
        self.is_python2 = True
        if not data.isascii():
            return Python2Text(data, "latin-1")
        self.ascii.append(text := data.decode("ascii"))
        return text

    def quoted_text(self) -> str:
        return self.python2_text(codecs.decode(self.line()[1:-1], "unicode_escape").encode("latin-1"))

    def name(self, module: Any, name: Any) -> Global:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise TypeError
        named = Global.parse(module[:300], name[:300])
        self.names.add(named.name)
        return named

    def name_from_lines(self) -> Global:
        return self.name(self.line().decode(), self.line().decode())

    def persistent_id(self, value: Any) -> PersistentId:
        self.persistent_ids.append(PersistentId(value))
        return self.persistent_ids[-1]

    def marked_instance(self, *cls: Global) -> Call:
        values = (*cls, *self.pop_marked())
        return Call(values[0], values[1:], is_instance=True)

    # Actions.

    def mark(self) -> None:
        if len(self.outer_stacks) > 100 * limits.NESTING:
            raise limits.too_deep()
        self.outer_stacks.append(self.stack)
        self.stack = []

    def discard(self) -> None:
        if self.stack:
            self.stack.pop()
        else:
            self.pop_marked()

    def remember(self, index: int) -> None:
        if not 0 <= index < 1 << 32:  # Larger numbers can be chosen to share one hash.
            raise ValueError
        if len(self.memo) >= self.most_remembered:
            self.most_remembered = self.allow(len(self.memo) + 1, limits.PICKLE_MEMO, "remembered values")
        self.memo[index] = self.stack[-1]

    def remember_next(self) -> None:
        if self.used_fast_path:  # It counts on every value having been remembered.
            raise fast_path.Restart
        self.remember(len(self.memo))

    def recall(self, index: int) -> Any:
        if self.used_fast_path and index not in self.memo:
            raise fast_path.Restart
        return self.memo[index]

    def extend(self, items: list[Any]) -> None:
        target = self.stack[-1]
        (target if isinstance(target, list) else self.top_call().items).extend(items)

    def set_entries(self, entries: list[Any]) -> None:
        self.top_call().entries.extend(_paired(entries))

    def set_state(self) -> None:
        state = self.stack.pop()
        (call := self.top_call()).state = state
        if type(callee := call.callee) is Global and callee.name.endswith(_JOBLIB_ARRAYS):
            from ckptcompat.formats.pickles.joblib import read_array

            if not read_array(call, self.take):
                if self.suspended:
                    raise ValueError
                self.suspended, self.memo = (call, self.memo), {}

    def resume(self, wrapper: Call, memo: dict[int, Any]) -> None:
        array = self.top_call()
        self.stack.pop()
        wrapper.callee, wrapper.args, wrapper.state = array.callee, array.args, array.state
        wrapper.is_instance, self.memo, self.suspended = False, memo, None

    def set_protocol(self) -> None:
        self.protocol = self.unsigned(1)
        if self.protocol > 5:
            raise ValueError

    def refuse_buffer(self) -> NoReturn:
        if self.protocol < 5:
            raise ValueError
        raise UnreadableError(
            "this pickle refers to buffers that were kept outside it",
            "Pickle it again without `buffer_callback`.",
        )

    def top_call(self) -> Call:
        if not isinstance(top := self.stack[-1], Call):
            raise TypeError
        if isinstance(top, fast_path.PlainTensor):  # It has no room for more.
            raise fast_path.Restart
        return top


def _paired(entries: list[Any]) -> list[Any]:
    if len(entries) % 2:
        raise ValueError
    return entries


def _call(callee: Any, args: Any, kwargs: Any = None, *, is_instance: bool = False) -> Call | Global:
    if not isinstance(args, tuple):
        raise TypeError
    if isinstance(callee, Global) and callee.name.startswith("copyreg."):
        # How protocols 0 and 1 spell the instantiation of a class.
        match callee.name, args:
            case "copyreg.__newobj__", (cls, *rest):
                return Call(cls, tuple(rest), is_instance=True)
            case "copyreg._reconstructor", (cls, _, Call() as contents) if contents.callee == DICT:
                return Call(cls, is_instance=True, entries=contents.entries)
            case "copyreg._reconstructor", (cls, _, contents):
                arguments = () if contents is None else (contents,)
                return Call(cls, arguments, is_instance=True, is_from_base=bool(arguments))
    if isinstance(callee, Global) and callee.name.startswith("dill."):
        # How dill spells what pickle has opcodes for.
        match callee.name.rpartition(".")[2], args:
            case "_load_type", (str(name),):
                return Global(f"builtins.{name[:300].removesuffix('Type').lower()}")
            case "_create_array", (rebuild, tuple(arguments), state, *_):
                return Call(rebuild, arguments, state=state)
    return Call(callee, args, is_instance, kwargs)


# Opcodes that push one value.
_VALUES: dict[bytes, Callable[[_Parser], Any]] = {
    pickle.NONE: lambda p: None,
    pickle.NEWTRUE: lambda p: True,
    pickle.NEWFALSE: lambda p: False,
    pickle.INT: _Parser.decimal,
    pickle.LONG: _Parser.decimal,
    pickle.BININT1: lambda p: p.take(1)[0],
    pickle.BININT2: lambda p: p.unsigned(2),
    pickle.BININT: lambda p: int.from_bytes(p.take(4), "little", signed=True),
    pickle.LONG1: lambda p: int.from_bytes(p.counted(1), "little", signed=True),
    pickle.LONG4: lambda p: int.from_bytes(p.counted(4), "little", signed=True),
    pickle.FLOAT: lambda p: float(p.line()),
    pickle.BINFLOAT: lambda p: struct.unpack(">d", p.take(8))[0],
    pickle.STRING: _Parser.quoted_text,
    pickle.SHORT_BINSTRING: lambda p: p.python2_text(p.counted(1)),
    pickle.BINSTRING: lambda p: p.python2_text(p.counted(4)),
    pickle.UNICODE: lambda p: p.line().decode("raw-unicode-escape"),
    pickle.SHORT_BINUNICODE: lambda p: p.text(1),
    pickle.BINUNICODE: lambda p: p.text(4),
    pickle.BINUNICODE8: lambda p: p.text(8),
    pickle.SHORT_BINBYTES: lambda p: p.counted(1),
    pickle.BINBYTES: lambda p: p.counted(4),
    pickle.BINBYTES8: lambda p: p.counted(8),
    pickle.BYTEARRAY8: lambda p: bytearray(p.counted(8)),
    pickle.EMPTY_TUPLE: lambda p: (),
    pickle.TUPLE1: lambda p: p.pop(1),
    pickle.TUPLE2: lambda p: p.pop(2),
    pickle.TUPLE3: lambda p: p.pop(3),
    pickle.TUPLE: lambda p: tuple(p.pop_marked()),
    pickle.EMPTY_LIST: lambda p: [],
    pickle.LIST: _Parser.pop_marked,
    pickle.EMPTY_DICT: lambda p: Call(DICT),
    pickle.DICT: lambda p: Call(DICT, entries=_paired(p.pop_marked())),
    pickle.EMPTY_SET: lambda p: Call(SET),
    pickle.FROZENSET: lambda p: Call(FROZENSET, items=p.pop_marked()),
    pickle.GLOBAL: _Parser.name_from_lines,
    pickle.STACK_GLOBAL: lambda p: p.name(*p.pop(2)),
    pickle.EXT1: lambda p: p.name("<extension>", str(p.unsigned(1))),
    pickle.EXT2: lambda p: p.name("<extension>", str(p.unsigned(2))),
    pickle.EXT4: lambda p: p.name("<extension>", str(p.unsigned(4))),
    pickle.REDUCE: lambda p: _call(*p.pop(2)),
    pickle.NEWOBJ: lambda p: _call(*p.pop(2), is_instance=True),
    pickle.NEWOBJ_EX: lambda p: _call(*p.pop(3), is_instance=True),
    pickle.OBJ: _Parser.marked_instance,
    pickle.INST: lambda p: p.marked_instance(p.name_from_lines()),
    pickle.PERSID: lambda p: p.persistent_id(p.line().decode("ascii")),
    pickle.BINPERSID: lambda p: p.persistent_id(p.stack.pop()),
    pickle.GET: lambda p: p.recall(int(p.line())),
    pickle.BINGET: lambda p: p.recall(p.take(1)[0]),
    pickle.LONG_BINGET: lambda p: p.recall(p.unsigned(4)),
    pickle.DUP: lambda p: p.stack[-1],
}

_JOBLIB_ARRAYS = (
    *(f"joblib.numpy_pickle.{kind}ArrayWrapper" for kind in ("Numpy", "ND", "ZND")),
    *(f"joblib.numpy_pickle_compat.{kind}ArrayWrapper" for kind in ("ND", "ZND")),
)
_GET_BYTES = {pickle.BINGET: 2, pickle.LONG_BINGET: 5}
_OBJECTS_PER_TENSOR = 9

# The opcodes that make a container or an object.
_OBJECTS = frozenset(
    getattr(pickle, name)
    for name in (
        *("TUPLE", "TUPLE1", "TUPLE2", "TUPLE3", "EMPTY_LIST", "LIST", "EMPTY_DICT", "DICT", "EMPTY_SET"),
        *("FROZENSET", "REDUCE", "NEWOBJ", "NEWOBJ_EX", "OBJ", "INST", "PERSID", "BINPERSID", "STACK_GLOBAL"),
        *("GLOBAL", "EXT1", "EXT2", "EXT4", "BYTEARRAY8"),
    )
)

_ACTIONS: dict[bytes, Callable[[_Parser], object]] = {
    pickle.PROTO: _Parser.set_protocol,
    pickle.FRAME: lambda p: p.take(8),
    pickle.MARK: _Parser.mark,
    pickle.POP: _Parser.discard,
    pickle.POP_MARK: _Parser.pop_marked,
    pickle.PUT: lambda p: p.remember(int(p.line())),
    pickle.BINPUT: lambda p: p.remember(p.take(1)[0]),
    pickle.LONG_BINPUT: lambda p: p.remember(p.unsigned(4)),
    pickle.MEMOIZE: _Parser.remember_next,
    pickle.APPEND: lambda p: p.extend([p.stack.pop()]),
    pickle.APPENDS: lambda p: p.extend(p.pop_marked()),
    pickle.ADDITEMS: lambda p: p.extend(p.pop_marked()),
    pickle.SETITEM: lambda p: p.set_entries(list(p.pop(2))),
    pickle.SETITEMS: lambda p: p.set_entries(p.pop_marked()),
    pickle.BUILD: _Parser.set_state,
    pickle.NEXT_BUFFER: _Parser.refuse_buffer,
}

"""Reads what `numpy.save` and `numpy.savez` wrote, without NumPy."""

import ast
import io
import math
import re
from dataclasses import replace
from typing import NamedTuple

from ckptcompat.core import conversions, limits, tally
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.errors import UnreadableError, damaged, truncated
from ckptcompat.core.options import spell
from ckptcompat.core.storage import ComputedStorage
from ckptcompat.core.tree import Shape, Storage, StoredTensor, contiguous_stride
from ckptcompat.files.byte_source import FileStorage, SwappedStorage
from ckptcompat.formats.candidate import Candidate, Clues, Confidence
from ckptcompat.formats.pickles.builders.numpy import Element
from ckptcompat.formats.pickles.interpreter import Interpreter
from ckptcompat.formats.pickles.parser import ParsedPickle, parse
from ckptcompat.formats.pickles.records import Call, Global
from ckptcompat.formats.pickles.storages import is_size
from ckptcompat.formats.single.plain_pickle import interpreter_for

_SIGNATURE = b"\x93NUMPY"
_SUFFIX = ".npy"
# NumPy's own reader stops at 10,000.
_LONGEST_HEADER = 1 << 14
# What `savez` calls an argument without a name.
_UNNAMED = "arr_0"


class _Header(NamedTuple):
    # Such as "<f4". Empty for a structured array.
    descr: str
    is_fortran: bool
    shape: Shape
    # Where the data starts.
    end: int


def npy_confidence(clues: Clues) -> Confidence:
    # Never more: beside a checkpoint, such a file is a mean image or a reference far more often than weights.
    return Confidence.FAINT if clues.head.startswith(_SIGNATURE) else Confidence.NONE


def npz_confidence(clues: Clues) -> Confidence:
    length = int.from_bytes(clues.head[26:28], "little")
    is_npz = clues.head.startswith(b"PK\x03\x04") and clues.head[30 : 30 + length].endswith(_SUFFIX.encode())
    return Confidence.FAINT if is_npz else Confidence.NONE


def read_npy(candidate: Candidate) -> Checkpoint:
    stored = FileStorage(candidate.source)
    header = _header(stored, candidate.head, "it")
    if not header.descr.endswith("O"):
        cause = (
            f"this is one NumPy array of shape {list(header.shape)}, without a name, so it is no state dict"
        )
        raise UnreadableError(cause, "Name it as the model does: numpy.savez(path, **{'fc.weight': array}).")
    stream = candidate.source.window(header.end, stored.nbytes - header.end).stream()
    reader = interpreter_for(parse(stream, stored.nbytes - header.end, candidate.outer_size))
    reader.log.note_trailing(stored.nbytes - header.end - stream.tell())
    return _read(reader, "npy")


def read_npz(candidate: Candidate) -> Checkpoint | None:
    archive = candidate.zip_archive
    if not all(name.endswith(_SUFFIX) for name in archive.members):
        return None  # An archive that holds a checkpoint beside some arrays.
    if len(archive.members) > limits.ARCHIVE_MEMBERS:
        raise limits.exceeded("members in an archive", limits.ARCHIVE_MEMBERS)
    if all({f"{x}{_SUFFIX}", f"{x}.0{_SUFFIX}"} & {*archive.members} for x in ("input", "output")):
        cause = "this is not a PyTorch checkpoint but a reference: an input, and what a model made of it"
        raise UnreadableError(cause, f"Give the checkpoint here, and this file as {spell('reference')}.")
    whole, log = Checkpoint({}, "npz"), conversions.ConversionLog()
    tally.current().is_shared = True
    for member in archive.members:
        name, record = member.removesuffix(_SUFFIX), archive.record(member)
        record.owner = name
        header = _header(record, record.head(), f"the array {name}")
        element = Element(header.descr[1:], header.descr.startswith(">"))
        if element.dtype:
            log.note(conversions.PLAIN, "turned a NumPy array into a tensor", (name,))
            whole.root[name] = _tensor(record, header, element)
        elif element.is_text or element.code == "O":
            is_whole = len(archive.members) == 1 and name == _UNNAMED and not header.shape
            data = archive.read(member, limits.PICKLE_BYTES)[header.end :]
            inner = _read(_interpreter(data, header, candidate.outer_size), "npz")
            if is_whole and isinstance(inner.root, dict):
                return inner
            whole.root[name] = inner.root
            whole.include(inner, name)
            whole.has_nested |= inner.has_nested
        else:
            log.note(conversions.LEFT_OUT, "left out an array of a type that torch lacks", (name,))
    whole.conversions += log.changes()
    return whole


def _header(stored: Storage, head: bytes, what: str) -> _Header:
    if len(head) < 12:
        raise truncated(f"{what} ends inside its header")
    if not head.startswith(_SIGNATURE) or head[6] not in (1, 2, 3):
        raise damaged(f"{what} has no header of a known version of NumPy's format")
    start = 10 if head[6] == 1 else 12
    end = start + int.from_bytes(head[8:start], "little")
    if end > stored.nbytes:
        raise truncated(f"{what} ends inside its header")
    if end > _LONGEST_HEADER:
        raise limits.exceeded("bytes in the header of an array", _LONGEST_HEADER)
    text = (head[start:end] if end <= len(head) else b"".join(stored.part(start, end - start))).decode(
        "latin-1"
    )
    try:
        # Python 2 marks its long integers.
        fields = ast.literal_eval(re.sub(r"(?<=\d)L\b", "", text.replace("\\", "")).strip())
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        fields = None
    match fields:
        case {"descr": str() | list() as descr, "fortran_order": bool(is_fortran), "shape": tuple(shape)}:
            if (
                len(shape) <= limits.RANK
                and all(map(is_size, shape))
                and is_size(math.prod(filter(None, shape)))
            ):
                name = descr if isinstance(descr, str) else ""
                return _Header(re.sub(r"O\d$", "O", name), is_fortran, tuple(map(int, shape)), end)
    raise damaged(f"the header of {what} makes no sense")


def _tensor(record: Storage, header: _Header, element: Element) -> StoredTensor:
    assert element.dtype
    shape, nbytes = header.shape, math.prod(header.shape) * element.dtype.itemsize
    if header.end + nbytes != record.nbytes:
        raise damaged(f"the array {record.owner} has another length than its header says")
    # One pass over the whole record, which also checks its CRC.
    storage: Storage = ComputedStorage(nbytes, lambda: Storage.part(record, header.end, nbytes), record.owner)
    if element.is_big_endian:
        storage = SwappedStorage(storage, element.dtype.word_size)
        storage.owner = record.owner
    stride = contiguous_stride(shape[::-1])[::-1] if header.is_fortran else contiguous_stride(shape)
    return StoredTensor(element.dtype, shape, storage, 0, stride)


def _interpreter(data: bytes, header: _Header, outer_size: int) -> Interpreter:
    if header.descr.endswith("O"):
        return interpreter_for(parse(io.BytesIO(data), len(data), outer_size))
    text = re.fullmatch(r".([US])([0-9]{1,9})", header.descr)
    if not text or len(data) != math.prod(header.shape) * int(text[2]) * (4 if text[1] == "U" else 1):
        raise damaged("an array of text has another length than its header says")
    # Text, spelled as the pickle of the same array would be.
    dtype = Call(Global("numpy.dtype"), (header.descr[1:],), state=(3, header.descr[0]))
    order = "F" if header.is_fortran else "C"
    array = Call(Global("numpy._core.numeric._frombuffer"), (data, dtype, header.shape, order))
    return interpreter_for(ParsedPickle(array, 2, False, set(), [], len(data)))


def _read(reader: Interpreter, container: str) -> Checkpoint:
    match reader.saved.root:
        case Call(state=(_, (), _, _, [value])):  # NumPy wraps whatever is no array in one without axes.
            reader.saved = replace(reader.saved, root=value)
    checkpoint = reader.checkpoint(container)
    checkpoint.evidence += reader.evidence
    return checkpoint

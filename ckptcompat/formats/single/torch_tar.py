"""Reads the tar container of PyTorch 0.1.1 to 0.1.9.

The member `storages` holds a count, then for each storage a pickled header, its length and its elements, and
last a list of views. `tensors` holds a count, then for each tensor a pickled header and its layout in raw
integers. In `pickle`, the saved object, both appear as persistent ids.
"""

import struct
from collections.abc import Iterator
from typing import IO, Any

from ckptcompat.core import limits
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.errors import truncated
from ckptcompat.files import packing
from ckptcompat.files.byte_source import ByteSource, FileStorage
from ckptcompat.formats import fingerprints
from ckptcompat.formats.candidate import Candidate, Clues, Confidence
from ckptcompat.formats.indexes import as_corruption
from ckptcompat.formats.pickles.interpreter import Interpreter
from ckptcompat.formats.pickles.parser import parse
from ckptcompat.formats.pickles.records import Call, Global, PersistentId
from ckptcompat.formats.pickles.storages import storage_dtype

_MEMBERS = "pickle", "tensors", "storages"


def confidence(clues: Clues) -> Confidence:
    if b"sys_info" in clues.head[:1200]:
        return Confidence.LIKELY
    return Confidence.POSSIBLE if packing.kind_of(clues.head) == "tar" else Confidence.NONE


def read(candidate: Candidate) -> Checkpoint | None:
    members = candidate.tar_members if packing.kind_of(candidate.head) == "tar" else {}
    if not (next(iter(members), None) == "sys_info" or members.keys() >= {"sys_info", *_MEMBERS}):
        return None
    if lacking := [name for name in _MEMBERS if name not in members]:
        raise truncated(f"its tar lacks the member {lacking[0]}")
    saved = parse(members["pickle"].stream(), members["pickle"].size, candidate.outer_size)
    with as_corruption("its list of tensors"):
        data, records = _storages(members["storages"], saved.names)
        records |= dict(_tensors(members["tensors"], records, saved.names))
        for reference in saved.persistent_ids:
            if isinstance(reference.value, tuple):  # A module's class, with its source.
                reference.value = ("module", *reference.value)
            else:
                reference.target = records[int(reference.value)]
    return Interpreter(saved, lambda stored: data[stored.key]).checkpoint("tar", [fingerprints.TAR])


def _storages(source: ByteSource, names: set[str]) -> tuple[dict[str, FileStorage], dict[int, Any]]:
    stream = source.stream()
    data, records = {}, {}
    for _ in range(_next(stream, source, names)):
        key, *location, cls = _next(stream, source, names)  # No location up to 0.1.4.
        (length,) = _integers(stream, "<q")
        window = source.window(stream.tell(), length * storage_dtype(cls.name).itemsize)
        stream.seek(stream.tell() + window.size)
        data[str(int(key))] = FileStorage(window)
        records[int(key)] = PersistentId(("storage", cls, str(int(key)), (*location, "cpu")[0], length, None))
    if stream.tell() < source.size:
        for key, root, offset, length in _next(stream, source, names):
            records[int(key)] = PersistentId((*records[int(root)].value[:-1], (key, offset, length)))
    return data, records


def _tensors(source: ByteSource, storages: dict[int, Any], names: set[str]) -> Iterator[tuple[int, Call]]:
    stream = source.stream()
    for _ in range(_next(stream, source, names)):
        key, storage, cls = _next(stream, source, names)
        if isinstance(storage, Global):  # The two changed places after 0.1.4.
            storage, cls = cls, storage
        (rank,) = _integers(stream, "<I4x")  # The padding is garbage.
        if rank > limits.RANK:
            raise ValueError
        *layout, offset = _integers(stream, f"<{2 * rank + 1}q")
        record = None if storage is None else storages[int(storage)]
        yield int(key), Call(cls, state=(record, offset, layout[:rank], layout[rank:]))


def _next(stream: IO[bytes], source: ByteSource, names: set[str]) -> Any:
    parsed = parse(stream, source.size)
    names |= parsed.names
    return parsed.root


def _integers(stream: IO[bytes], layout: str) -> tuple[int, ...]:
    data = stream.read(struct.calcsize(layout))
    if len(data) < struct.calcsize(layout):
        raise truncated("it ends in the middle of its list of tensors")
    return struct.unpack(layout, data)

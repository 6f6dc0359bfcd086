"""Reads and writes the legacy stream. `legacy_layout` describes it."""

from collections.abc import Callable
from typing import IO

from ckptcompat.core import conversions
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.dtypes import DTYPES
from ckptcompat.files.byte_source import ByteSource
from ckptcompat.formats import fingerprints
from ckptcompat.formats.pickles.interpreter import Interpreter
from ckptcompat.formats.pickles.legacy_layout import COUNT_BYTES, MAGIC, VERSION, locate
from ckptcompat.formats.pickles.records import fields_of
from ckptcompat.formats.pickles.writer import Pickled, dump, length_of

# torch ignores unknown keys in the dict that describes the system.
_ORIGIN_KEY = "ckptcompat"


def recognises(head: bytes) -> bool:
    # Binary from protocol 2, after a frame header from protocol 4, and decimal text before.
    return MAGIC.to_bytes(10, "little") in head[:24] or head[1:].startswith(str(MAGIC).encode())


def read(source: ByteSource) -> Checkpoint:
    layout = locate(source)
    log = conversions.ConversionLog()
    log.note_trailing(source.size - layout.end)
    reader = Interpreter(layout.saved, lambda stored: layout.storages[stored.key], log)
    checkpoint = reader.checkpoint("legacy", [fingerprints.LEGACY_STREAM])
    checkpoint.evidence += reader.evidence
    if isinstance(origin := fields_of(layout.system.root).get(_ORIGIN_KEY), str):
        checkpoint.origin_record = origin.encode(errors="replace")
    return checkpoint


def write(file: IO[bytes], pickled: Pickled, origin_record: bytes, advance: Callable[[int], None]) -> None:
    system = {
        "protocol_version": VERSION,
        "little_endian": True,
        "type_sizes": {"short": 2, "int": 4, "long": 4},
        _ORIGIN_KEY: origin_record.decode(),
    }
    keys = [str(key) for key in range(len(pickled.storages))]
    file.writelines([dump(MAGIC).data, dump(VERSION).data, dump(system).data, pickled.data, dump(keys).data])
    for storage, dtype in pickled.storages:
        file.write(length_of(storage, DTYPES[dtype]).to_bytes(COUNT_BYTES, "little"))
        for chunk in storage.chunks():
            file.write(chunk)
            advance(len(chunk))

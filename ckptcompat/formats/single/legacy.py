"""Reads and writes the legacy stream. `legacy_layout` describes it."""

from collections.abc import Callable
from typing import IO

from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.dtypes import DTYPES
from ckptcompat.formats import fingerprints
from ckptcompat.formats.candidate import Candidate, Clues, Confidence
from ckptcompat.formats.pickles.interpreter import Interpreter
from ckptcompat.formats.pickles.legacy_layout import COUNT_BYTES, MAGIC, VERSION, locate
from ckptcompat.formats.pickles.records import fields_of
from ckptcompat.formats.pickles.writer import Pickled, dump, length_of

# torch ignores unknown keys in the dict that describes the system.
_ORIGIN_KEY = "ckptcompat"


def confidence(clues: Clues) -> Confidence:
    # Binary from protocol 2, after a frame header from protocol 4, and decimal text before.
    is_marked = MAGIC.to_bytes(10, "little") in clues.head[:24] or clues.head.startswith(b"%d" % MAGIC, 1)
    return Confidence.LIKELY if is_marked else Confidence.NONE


def read(candidate: Candidate) -> Checkpoint:
    layout = locate(candidate.source, candidate.outer_size)
    reader = Interpreter(layout.saved, lambda stored: layout.storages[stored.key])
    reader.log.note_trailing(candidate.source.size - layout.end)
    checkpoint = reader.checkpoint("legacy", [fingerprints.LEGACY_STREAM])
    checkpoint.evidence += reader.evidence
    checkpoint.end = layout.end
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

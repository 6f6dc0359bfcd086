"""Reads what `pickle.dump` or dill wrote. Each storage is embedded in the pickle itself."""

import re

from ckptcompat.core import conversions
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.errors import UnreadableError
from ckptcompat.core.storage import CHUNK_BYTES
from ckptcompat.files.byte_source import ByteSource
from ckptcompat.formats import not_checkpoints
from ckptcompat.formats.pickles.interpreter import Interpreter, no_storages
from ckptcompat.formats.pickles.parser import parse

# Protocols 0 and 1 have no header, so these are the ways in which they start a container or an object.
_START = (
    rb"(?s)\x80[\x02-\x05]|[}\]]q[\0\1]|c[\w.]+\n[\w.]+\n[pq]|\([()\]}cdlF-NS-VX].{0,300}?(q[\0\1]|p[01]\n)"
)


def recognises(head: bytes) -> bool:
    return re.match(_START, head) is not None


def read(source: ByteSource) -> Checkpoint:
    stream = source.stream()
    try:
        saved = parse(stream, source.size)
    except UnreadableError:
        # joblib puts raw arrays between the opcodes, which is no damage.
        if b"NumpyArrayWrapper" in source.read_at(0, min(stream.tell(), source.size, CHUNK_BYTES)):
            raise UnreadableError("this is a joblib file", not_checkpoints.NOT_PYTORCH) from None
        raise
    log = conversions.ConversionLog()
    log.note_trailing(source.size - stream.tell())
    reader = Interpreter(saved, no_storages, log)
    checkpoint = reader.checkpoint("pickle")
    checkpoint.evidence += reader.evidence
    return checkpoint

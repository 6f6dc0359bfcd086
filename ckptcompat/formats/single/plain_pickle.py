"""Reads what `pickle.dump`, dill or joblib wrote. Each storage is embedded in the pickle itself."""

import re
from typing import NoReturn

from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.errors import UnreadableError
from ckptcompat.core.storage import CHUNK_BYTES
from ckptcompat.files import packing
from ckptcompat.formats.candidate import Candidate, Clues, Confidence
from ckptcompat.formats.pickles.interpreter import Interpreter
from ckptcompat.formats.pickles.parser import parse
from ckptcompat.formats.pickles.records import Call, Global

# Protocols 0 and 1 have no header, so these are the ways in which they start a container or an object.
_START = (
    rb"(?s)\x80[\x02-\x05]|[}\]]q[\0\1]|c[\w.]+\n[\w.]+\n[pq]|\([()\]}cdlF-NS-VX].{0,300}?(q[\0\1]|p[01]\n)"
)


def confidence(clues: Clues) -> Confidence:
    # A tar starts with the name of a member, which may be anything.
    is_pickle = re.match(_START, clues.head) and not packing.kind_of(clues.head)
    return Confidence.POSSIBLE if is_pickle else Confidence.NONE


def read(candidate: Candidate) -> Checkpoint:
    source, stream = candidate.source, candidate.source.stream()
    try:
        saved = parse(stream, source.size, candidate.outer_size)
    except UnreadableError as error:
        if b"NumpyArrayWrapper" in source.read_at(0, min(stream.tell(), source.size, CHUNK_BYTES)):
            raise UnreadableError(f"{error.cause} (joblib wrote it)", error.next_step) from None
        raise
    for reference in saved.persistent_ids:
        match reference.value:
            case ("storage" | "module", *_):
                continue
        # It is the author's own, and only their `persistent_load` knows what it stands for.
        reference.target = Call(Global("persistent_load"), (reference.value,))
    reader = Interpreter(saved, _no_storages)
    reader.log.note_trailing(source.size - stream.tell())
    checkpoint = reader.checkpoint("pickle")
    checkpoint.evidence += reader.evidence
    checkpoint.end = stream.tell()
    return checkpoint


def _no_storages(_: object) -> NoReturn:
    next_step = "If it is the data.pkl of an unpacked checkpoint, name the original file."
    raise UnreadableError("this pickle refers to tensor data that is not in it", next_step)

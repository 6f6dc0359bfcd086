"""Reads the legacy stream, torch's default from 0.1.10 to 1.5.

It is five pickles (magic number, version, system, the saved object, storage keys), and then for each
key an 8-byte element count and the elements, always little-endian. It has no checksums.
"""

from ckptcompat.errors import damaged, truncated
from ckptcompat.formats import conversions, fingerprints
from ckptcompat.formats.checkpoint import Checkpoint
from ckptcompat.formats.pickles.interpreter import Interpreter
from ckptcompat.formats.pickles.parser import Pickle, parse
from ckptcompat.formats.pickles.records import PersistentId
from ckptcompat.formats.pickles.storages import StorageId, parse_storage_id
from ckptcompat.formats.source import ByteSource, FileStorage
from ckptcompat.text import count

_MAGIC = 0x1950A86A20F9469CFC6C
_VERSION = 1001
_COUNT_BYTES = 8


def recognises(head: bytes) -> bool:
    # Binary from protocol 2, after a frame header from protocol 4, and decimal text before.
    return _MAGIC.to_bytes(10, "little") in head[:24] or head[1:].startswith(str(_MAGIC).encode())


def read(source: ByteSource) -> Checkpoint:
    source.file.seek(0)
    magic, version, _, saved, keys = (parse(source.file, source.size) for _ in range(5))
    if (magic.root, version.root) != (_MAGIC, _VERSION):
        raise damaged("its header is not that of a PyTorch checkpoint")

    storages = {}
    position = source.file.tell()
    listed = _storage_ids(saved, keys)
    end = position + sum(_COUNT_BYTES + stored.nbytes for stored in listed)
    if end > source.size:
        raise truncated(f"it lacks the last {count(end - source.size, 'byte')} of its tensor data")
    for stored in listed:
        if int.from_bytes(source.read_at(position, _COUNT_BYTES), "little") != stored.length:
            raise damaged(f"the tensor data at byte {position:,} has another length than its index says")
        storages[stored.key] = FileStorage(source, position + _COUNT_BYTES, stored.nbytes)
        position += _COUNT_BYTES + stored.nbytes

    log = conversions.ConversionLog()
    log.note(conversions.CONTAINER, "replaced the legacy stream with the zip container")
    if end < source.size:
        log.note(
            conversions.LEFT_OUT, f"left out {count(source.size - end, 'byte')} after the checkpoint's end"
        )
    reader = Interpreter(lambda stored: storages[stored.key], log)
    root = reader.run(saved.root)
    evidence = [fingerprints.LEGACY_STREAM, *fingerprints.of_pickle(saved), *reader.evidence]
    return Checkpoint(root, "legacy", evidence, log.changes())


def _storage_ids(saved: Pickle, keys: Pickle) -> list[StorageId]:
    """The storages in the order of their data. Only the saved object knows their element types."""
    by_key: dict[str, StorageId] = {}
    for record in saved.persistent_ids:
        match record:
            case PersistentId(("module", *_)):
                continue
        stored = parse_storage_id(record)
        if by_key.setdefault(stored.key, stored).nbytes != stored.nbytes:
            raise damaged("its index gives one storage two sizes")
    match keys.root:
        case [*order] if all(isinstance(key, str) for key in order) and sorted(order) == sorted(by_key):
            return [by_key[key] for key in order]
    raise damaged("its list of storages does not match its tensors")

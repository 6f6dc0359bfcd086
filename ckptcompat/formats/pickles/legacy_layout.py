"""Where things are in a legacy stream, torch's default from 0.1.10 to 1.5.

It is five pickles (magic number, version, system, the saved object, storage keys), and then for each
key an 8-byte element count and the elements, always little-endian. It has no checksums.
"""

from dataclasses import dataclass

from ckptcompat.core.errors import damaged, truncated
from ckptcompat.core.text import count
from ckptcompat.files.byte_source import ByteSource, FileStorage
from ckptcompat.formats.pickles.parser import ParsedPickle, parse
from ckptcompat.formats.pickles.records import PersistentId
from ckptcompat.formats.pickles.storages import StorageId, parse_storage_id, unknown_size

MAGIC = 0x1950A86A20F9469CFC6C
VERSION = 1001
COUNT_BYTES = 8


@dataclass
class LegacyLayout:
    system: ParsedPickle
    saved: ParsedPickle
    storages: dict[str, FileStorage]
    end: int


def locate(source: ByteSource, outer_size: int | None = None) -> LegacyLayout:
    """Parse the five pickles, and find the data of each storage."""
    stream = source.stream()
    magic, version, system, saved, keys = (parse(stream, source.size, outer_size) for _ in range(5))
    if (magic.root, version.root) != (MAGIC, VERSION):
        raise damaged("its header is not that of a PyTorch checkpoint")

    for other in (magic, version, system, keys):  # torch.load runs these too.
        saved.names |= other.names
    storages = {}
    position = stream.tell()
    listed = _storage_ids(saved, keys)
    end = position + sum(COUNT_BYTES + stored.nbytes for stored in listed)
    if end > source.size:
        raise truncated(f"it lacks the last {count(end - source.size, 'byte')} of its tensor data")
    for stored in listed:
        if int.from_bytes(source.read_at(position, COUNT_BYTES), "little") != stored.length:
            raise damaged(f"the tensor data at byte {position:,} has another length than its index says")
        storages[stored.key] = FileStorage(source.window(position + COUNT_BYTES, stored.nbytes))
        position += COUNT_BYTES + stored.nbytes
    return LegacyLayout(system, saved, storages, end)


def _storage_ids(saved: ParsedPickle, keys: ParsedPickle) -> list[StorageId]:
    """The storages in the order of their data. Only the saved object knows their element types."""
    by_key: dict[str, StorageId] = {}
    for record in saved.persistent_ids:
        match record:
            case PersistentId(("module", *_)):
                continue
        stored = parse_storage_id(record)
        if stored.unknown_class:
            raise unknown_size(stored.unknown_class)
        if by_key.setdefault(stored.key, stored).nbytes != stored.nbytes:
            raise damaged("its index gives one storage two sizes")
    match keys.root:
        case [*order] if all(isinstance(key, str) for key in order) and sorted(order) == sorted(by_key):
            return [by_key[key] for key in order]
    raise damaged("its list of storages does not match its tensors")

"""Reads and writes the zip container, torch's default since 1.6.

All records sit in one folder: `data.pkl`, `version`, and `data/<key>` for each storage.
"""

import io
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import IO

from ckptcompat.core import conversions, limits
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.errors import damaged
from ckptcompat.core.reports import Evidence
from ckptcompat.core.storage import ComputedStorage
from ckptcompat.core.tree import Storage
from ckptcompat.files import packing
from ckptcompat.files.byte_source import ByteSource, SwappedStorage
from ckptcompat.files.zip.reader import ZipArchive
from ckptcompat.files.zip.writer import ZipWriter
from ckptcompat.formats import fingerprints
from ckptcompat.formats.candidate import Candidate, Clues, Confidence
from ckptcompat.formats.pickles.interpreter import Interpreter
from ckptcompat.formats.pickles.parser import ParsedPickle, parse
from ckptcompat.formats.pickles.storages import StorageId
from ckptcompat.formats.pickles.writer import Pickled

SUFFIXES = ".pth", ".pt", ".th", ".ckpt"
_ORIGIN_RECORD = "ckptcompat/origin.json"
_SETTINGS = "version", ".data/version", "byteorder", ".format_version", ".storage_alignment"
_KNOWN_RECORDS = {"data.pkl", ".data/serialization_id", _ORIGIN_RECORD, *_SETTINGS}


class ZipFolder:
    """The records in the folder of a zip that torch wrote."""

    def __init__(self, archive: ZipArchive, folder: str, outer_size: int) -> None:
        self.archive, self.folder, self.log = archive, folder, conversions.ConversionLog()
        self._outer_size = outer_size
        self._trimmed: dict[tuple[Storage, int], Storage] = {}
        self._swapped: dict[Storage, Storage] = {}
        byte_order = self._setting("byteorder") or "little"
        if byte_order not in ("little", "big"):
            raise damaged("its byte order is neither little nor big")
        self.is_big_endian = byte_order == "big"

    def __contains__(self, name: object) -> bool:
        return f"{self.folder}{name}" in self.archive.members

    def __iter__(self) -> Iterator[str]:
        return (name[len(self.folder) :] for name in self.archive.members if name.startswith(self.folder))

    def read(self, name: str, limit: int) -> bytes:
        return self.archive.read(self.folder + name, limit)

    def size(self, name: str) -> int:
        return self.archive.record(self.folder + name).nbytes

    def parse(self, name: str) -> ParsedPickle:
        data = self.read(name, limits.PICKLE_BYTES)
        return parse(io.BytesIO(data), len(data), self._outer_size)

    def evidence(self) -> list[Evidence]:
        return fingerprints.of_zip(self, self._setting("version"))

    def storage(self, stored: StorageId, subfolder: str = "data/") -> Storage:
        record = self.archive.record(f"{self.folder}{subfolder}{stored.key}")
        storage = record if record.nbytes == stored.nbytes else self._longer(record, stored, subfolder)
        if record.is_compressed:
            self.log.note(conversions.CONTAINER, "decompressed the tensors, which mmap=True would misread")
        if not self.is_big_endian:
            return storage
        self.log.note(conversions.CONTAINER, "turned big-endian data into little-endian")
        return self._swapped.setdefault(storage, SwappedStorage(storage, stored.dtype.word_size))

    def _longer(self, record: Storage, stored: StorageId, subfolder: str) -> Storage:
        """The storage in a record that is longer than its elements. Without a reason, that is damage."""
        spare = record.nbytes - stored.nbytes
        if stored.unknown_class and spare > 0:
            return record
        if not 0 < spare < stored.dtype.itemsize:
            raise damaged(f"the record {subfolder}{stored.key} has another length than its index says")

        # A view of bytes as a wider type: torch writes them all, and counts only the whole elements.
        def whole_elements() -> Iterator[bytes]:
            record.owner = trimmed.owner
            return record.part(0, stored.nbytes)

        trimmed = ComputedStorage(stored.nbytes, whole_elements)
        return self._trimmed.setdefault((record, stored.nbytes), trimmed)

    def _setting(self, name: str) -> str:
        return self.read(name, 100).decode("latin-1").strip() if name in self else ""


def confidence(clues: Clues) -> Confidence:
    if packing.kind_of(clues.head) != "zip":
        return Confidence.NONE
    is_marked = any(record in clues.head[:300] for record in (b"/data.pkl", b"/version", b"/data/"))
    return Confidence.LIKELY if is_marked else Confidence.POSSIBLE


def _folder_in(archive: ZipArchive) -> str | None:
    folders = [name.removesuffix("data.pkl") for name in archive.named if name.endswith("/data.pkl")]
    # An ordinary zip may hold a data.pkl too, but no version beside it.
    folders = [f for f in folders if archive.members.keys() & {f"{f}version", f"{f}.data/version"}]
    return folders[0] if len(folders) == 1 else None


def unparsed(source: ByteSource) -> tuple[str, bytes] | None:
    """The stem that a file was saved under, and its pickle. None if it is no zip of torch's."""
    if packing.kind_of(source.head()) == "zip" and (
        folder := _folder_in(zipped := ZipArchive(source, source.size))
    ):
        return folder.rstrip("/"), zipped.read(f"{folder}data.pkl", limits.PICKLE_BYTES)
    return None


def read(candidate: Candidate) -> Checkpoint | None:
    if not (folder := _folder_in(archive := candidate.zip_archive)):
        return None
    records = ZipFolder(archive, folder, candidate.outer_size)
    log = records.log
    saved = records.parse("data.pkl")
    if saved.protocol != 2 or saved.is_python2:
        log.note(conversions.CONTAINER, "wrote the index with pickle protocol 2, which the safe loader needs")
    storages = f"{folder}data/"
    for name in archive.members:
        if not name.startswith(storages) and (record := name.removeprefix(folder)) not in _KNOWN_RECORDS:
            log.note(conversions.LEFT_OUT, "left out a zip record that torch.load does not read", (record,))
    checkpoint = Interpreter(saved, records.storage, log).checkpoint("zip", records.evidence())
    checkpoint.saved_as = folder.rstrip("/")
    if _ORIGIN_RECORD in records:
        checkpoint.origin_record = records.read(_ORIGIN_RECORD, limits.JSON_BYTES)
    return checkpoint


def read_inner(outer: Candidate, records: ZipFolder, name: str) -> Checkpoint:
    """Read a record that is a file of `torch.save`, where it lies."""
    record = records.archive.record(records.folder + name)
    if record.is_compressed:
        source = outer.files.spool(record.chunks())
    else:
        record.trust()  # Its own records have CRCs, so none of it is read before it is needed.
        source = ByteSource(lambda start, length: b"".join(record.part(start, length)), record.nbytes)
    inner = replace(outer, head=source.head(), file_name="", source=source)
    if not (confidence(inner) and (checkpoint := read(inner))):
        raise damaged(f"its {name} is no file of torch.save")
    return checkpoint


def write(file: IO[bytes], pickled: Pickled, origin_record: bytes, advance: Callable[[int], None]) -> None:
    # No `.format_version`: it would let torch compute offsets from the habits of its own writer.
    small = {
        "data.pkl": pickled.data,
        "version": b"3\n",
        "byteorder": b"little",
        _ORIGIN_RECORD: origin_record,
    }
    archive = ZipWriter(file, advance)
    for name, data in small.items():
        archive.add(f"archive/{name}".encode(), len(data), [data])
    for key, (storage, _) in enumerate(pickled.storages):
        archive.add(b"archive/data/%d" % key, storage.nbytes, storage.chunks())
    archive.close()

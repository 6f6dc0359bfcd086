"""Reads and writes the zip container, torch's default since 1.6.

All records sit in one folder: `data.pkl`, `version`, and `data/<key>` for each storage.
"""

import io
import struct
import zipfile
from collections.abc import Callable, Iterable
from typing import IO

from ckptcompat.errors import damaged
from ckptcompat.formats import conversions, fingerprints, limits, zip_archive
from ckptcompat.formats.checkpoint import Checkpoint
from ckptcompat.formats.pickles.interpreter import Interpreter
from ckptcompat.formats.pickles.parser import Pickle, parse
from ckptcompat.formats.pickles.storages import StorageId
from ckptcompat.formats.pickles.writer import Pickled
from ckptcompat.formats.source import SwappedStorage
from ckptcompat.formats.zip_archive import ZipArchive
from ckptcompat.reports import Evidence
from ckptcompat.tree import Storage

_ORIGIN_RECORD = "ckptcompat/origin.json"
_SETTINGS = "version", ".data/version", "byteorder", ".format_version", ".storage_alignment"
_KNOWN_RECORDS = {"data.pkl", ".data/serialization_id", _ORIGIN_RECORD, *_SETTINGS}
_ALIGNMENT = 64
_PADDING_FIELD = struct.Struct("<2sH")
_ZIP64_FIELD_BYTES = 20
# Where `zipfile` would switch to zip64 by itself, the header's size must already be known here.
_ZIP64_FROM = 1 << 30


class Records:
    """The records in the folder of a zip that torch wrote."""

    def __init__(self, archive: ZipArchive, folder: str, log: conversions.ConversionLog) -> None:
        self.archive, self.folder, self.log = archive, folder, log
        self.names = {name.removeprefix(folder) for name in archive.members if name.startswith(folder)}
        self._storages: dict[str, Storage] = {}
        byte_order = self._setting("byteorder") or "little"
        if byte_order not in ("little", "big"):
            raise damaged("its byte order is neither little nor big")
        self.is_big_endian = byte_order == "big"

    def read(self, name: str, limit: int) -> bytes:
        return self.archive.read(self.folder + name, limit)

    def size(self, name: str) -> int:
        if name not in self.names:
            raise damaged(f"its zip lacks the record {name}")
        return self.archive.members[self.folder + name].file_size

    def parse(self, name: str) -> Pickle:
        data = self.read(name, limits.PICKLE_BYTES)
        return parse(io.BytesIO(data), len(data))

    def evidence(self) -> list[Evidence]:
        return fingerprints.of_zip(self.names, self._setting("version"))

    def storage(self, name: str, stored: StorageId) -> Storage:
        if self.size(name) != stored.nbytes:
            raise damaged(f"the record {name} has another length than its index says")
        if name not in self._storages:
            record = self._storages[name] = self.archive.storage(self.folder + name)
            if record.is_compressed:
                self.log.note(
                    conversions.CONTAINER, "decompressed the tensors, which mmap=True would misread"
                )
            if self.is_big_endian:
                self.log.note(conversions.CONTAINER, "turned big-endian data into little-endian")
                self._storages[name] = SwappedStorage(record, stored.dtype.word_size)
        return self._storages[name]

    def _setting(self, name: str) -> str:
        return self.read(name, 100).decode("latin-1").strip() if name in self.names else ""


def folder_in(archive: ZipArchive) -> str | None:
    """An ordinary zip may hold a data.pkl too, but no version beside it."""
    folders = (name.removesuffix("data.pkl") for name in archive.members if name.endswith("/data.pkl"))
    match [f for f in folders if f"{f}version" in archive.members or f"{f}.data/version" in archive.members]:
        case [folder]:
            return folder
    return None


def read(archive: ZipArchive, folder: str) -> Checkpoint:
    log = conversions.ConversionLog()
    records = Records(archive, folder, log)
    saved = records.parse("data.pkl")
    if saved.protocol != 2 or saved.is_python2:
        log.note(conversions.CONTAINER, "wrote the index with pickle protocol 2, which the safe loader needs")
    for name in archive.members:
        if (record := name.removeprefix(folder)) not in _KNOWN_RECORDS and not record.startswith("data/"):
            log.note(conversions.LEFT_OUT, "left out a zip record that torch.load does not read", (record,))
    reader = Interpreter(saved, lambda stored: records.storage(f"data/{stored.key}", stored), log)
    checkpoint = reader.checkpoint("zip", records.evidence())
    if _ORIGIN_RECORD in records.names:
        checkpoint.origin_record = records.read(_ORIGIN_RECORD, limits.JSON_BYTES)
    return checkpoint


def write(file: IO[bytes], pickled: Pickled, origin_record: bytes, advance: Callable[[int], None]) -> None:
    # No `.format_version`: it would let torch compute offsets from the habits of its own writer.
    small = {
        "data.pkl": pickled.data,
        "version": b"3\n",
        "byteorder": b"little",
        _ORIGIN_RECORD: origin_record,
    }
    with zipfile.ZipFile(file, "w") as archive:

        def add(name: str, nbytes: int, chunks: Iterable[bytes], advance: Callable[[int], None]) -> None:
            is_zip64 = nbytes >= _ZIP64_FROM
            info = _aligned_info(f"archive/{name}", file.tell(), is_zip64)
            with archive.open(info, "w", force_zip64=is_zip64) as record:
                for chunk in chunks:
                    record.write(chunk)
                    advance(len(chunk))
            info.extra = b""  # The directory needs no padding.

        for name, data in small.items():
            add(name, len(data), [data], lambda _: None)
        for key, storage in enumerate(pickled.storages):
            add(f"data/{key}", storage.nbytes, storage.chunks(), advance)


def _aligned_info(name: str, position: int, is_zip64: bool) -> zipfile.ZipInfo:
    info = zipfile.ZipInfo(name)  # Stored, and dated 1980.
    info.create_system = 3  # The same bytes on Windows too.
    header = zip_archive.LOCAL_HEADER.size + len(name) + _PADDING_FIELD.size + _ZIP64_FIELD_BYTES * is_zip64
    padding = -(position + header) % _ALIGNMENT
    info.extra = _PADDING_FIELD.pack(b"FB", padding) + bytes(padding)
    return info

"""Reads and writes the zip container, torch's default since 1.6.

All records sit in one folder: `data.pkl`, `version`, and `data/<key>` for each storage.
"""

import io
import struct
import zipfile
from collections.abc import Callable, Iterable
from typing import IO

from ckptcompat.errors import UnreadableError, damaged
from ckptcompat.formats import conversions, fingerprints, limits, zip_archive
from ckptcompat.formats.checkpoint import Checkpoint
from ckptcompat.formats.pickles.interpreter import Interpreter
from ckptcompat.formats.pickles.parser import parse
from ckptcompat.formats.pickles.storages import StorageId
from ckptcompat.formats.pickles.writer import Pickled
from ckptcompat.formats.source import ByteSource, SwappedStorage
from ckptcompat.formats.zip_archive import ZipArchive
from ckptcompat.tree import Storage

_ORIGIN_RECORD = "ckptcompat/origin.json"
_SETTINGS = "version", ".data/version", "byteorder", ".format_version", ".storage_alignment"
_KNOWN_RECORDS = {"data.pkl", ".data/serialization_id", _ORIGIN_RECORD, *_SETTINGS}
_ALIGNMENT = 64
_PADDING_FIELD = struct.Struct("<2sH")
_ZIP64_FIELD_BYTES = 20
# Where `zipfile` would switch to zip64 by itself, the header's size must already be known here.
_ZIP64_FROM = 1 << 30


def recognises(head: bytes) -> bool:
    return head.startswith(zip_archive.SIGNATURE)


def read(source: ByteSource) -> Checkpoint:
    archive = ZipArchive(source)
    folder = _folder(archive)
    records = {name.removeprefix(folder) for name in archive.members}
    settings = {
        name: archive.read(folder + name, 100).decode("latin-1").strip()
        for name in _SETTINGS
        if name in records
    }
    if settings.get("byteorder", "little") not in ("little", "big"):
        raise damaged("its byte order is neither little nor big")
    is_big_endian = settings.get("byteorder") == "big"
    log = conversions.ConversionLog()
    storages: dict[str, Storage] = {}

    def storage_for(stored: StorageId) -> Storage:
        if stored.key not in storages:
            if f"data/{stored.key}" not in records:
                raise damaged(f"its zip lacks the record data/{stored.key}")
            record = storages[stored.key] = archive.storage(f"{folder}data/{stored.key}")
            if record.is_compressed:
                log.note(conversions.CONTAINER, "decompressed the tensors, which mmap=True would misread")
            if is_big_endian:
                log.note(conversions.CONTAINER, "turned big-endian data into little-endian")
                storages[stored.key] = SwappedStorage(record, stored.dtype.word_size)
        if storages[stored.key].nbytes != stored.nbytes:
            raise damaged(f"the record data/{stored.key} has another length than its index says")
        return storages[stored.key]

    data = archive.read(f"{folder}data.pkl", limits.PICKLE_BYTES)
    saved = parse(io.BytesIO(data), len(data))
    if is_big_endian and "torch._utils._rebuild_tensor_v3" in saved.names:
        raise UnreadableError(
            "it is big-endian and holds untyped data, whose byte order it does not record",
            "Load it on the machine that wrote it, and save those tensors with an ordinary dtype.",
        )
    if saved.protocol != 2 or saved.is_python2:
        log.note(conversions.CONTAINER, "wrote the index with pickle protocol 2, which the safe loader needs")
    reader = Interpreter(storage_for, log)
    root = reader.run(saved.root)
    for name in sorted(records - _KNOWN_RECORDS):
        if not name.startswith("data/"):
            log.note(conversions.LEFT_OUT, "left out a zip record that torch.load does not read", (name,))

    evidence = fingerprints.of_zip(records, settings.get("version", "")) + fingerprints.of_pickle(saved)
    has_origin = _ORIGIN_RECORD in records
    origin = archive.read(folder + _ORIGIN_RECORD, limits.ORIGIN_RECORD_BYTES) if has_origin else None
    return Checkpoint(root, "zip", evidence, log.changes(), origin)


def _folder(archive: ZipArchive) -> str:
    folders = {name.partition("/")[0] + "/" for name in archive.members}
    if any(
        folder + name in archive.members for folder in folders for name in ("constants.pkl", "model.json")
    ):
        raise UnreadableError(
            "this is a TorchScript archive, which ckptcompat cannot read",
            "Save the model's state_dict() with torch.save, and migrate that.",
        )
    match [folder for folder in folders if f"{folder}data.pkl" in archive.members]:
        case [folder]:
            return folder
    raise UnreadableError(
        "this zip is not a PyTorch checkpoint: it does not have exactly one data.pkl",
        "If a checkpoint is packed inside, unpack it first.",
    )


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

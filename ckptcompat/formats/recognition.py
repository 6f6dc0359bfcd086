"""Tells a file's format from its content, and takes off the layers that it is packed in."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from ckptcompat.core import conversions, limits
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.errors import UnreadableError
from ckptcompat.core.text import summarize_keys
from ckptcompat.files import compression
from ckptcompat.files.byte_source import ByteSource
from ckptcompat.files.inputs import InputFiles
from ckptcompat.files.zip import reader
from ckptcompat.files.zip.reader import ZipArchive
from ckptcompat.formats import not_checkpoints
from ckptcompat.formats.single import legacy, plain_pickle, safetensors, torch_zip

_SHARD = re.compile(r"-\d+-of-(?!0*1\.)\d+\.(safetensors|bin)$")
# Zips of torch's that are no checkpoints, by a record. They hold sample inputs, which would pass for one.
_PROGRAMS = {
    "archive_format": "a torch.export or AOTInductor archive",
    "serialized_exported_program.json": "a torch.export archive",
    ".data/extern_modules": "a torch.package archive",
}


def read_file(source: ByteSource, files: InputFiles) -> Checkpoint:
    return _Unpacker(files, source.size).read(source)


def promise_of(head: bytes) -> int:
    """How likely a file is to be the checkpoint among others. Zero if it cannot be."""
    if legacy.recognises(head) or safetensors.recognises(head) or b"sys_info" in head[:1200]:
        return 2
    if reader.recognises(head):
        return 2 if any(record in head[:300] for record in (b"/data.pkl", b"/version", b"/data/")) else 1
    return int(bool(plain_pickle.recognises(head) or _is_tar(head) or compression.kind_of(head)))


def _is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def _scripts_folder(archive: ZipArchive) -> str | None:
    """Of a TorchScript archive."""
    folders = (
        name.partition("/")[0] + "/"
        for name in archive.named
        if name.endswith(("/constants.pkl", "/model.json"))
    )
    layouts = ("constants.pkl", "data.pkl"), ("model.json", "version")
    return next(
        (f for f in folders if any(all(f + name in archive.members for name in names) for names in layouts)),
        None,
    )


def only_checkpoint(heads: Mapping[str, bytes], place: str, next_step: str) -> str:
    if any(name.endswith(".distcp") or _SHARD.search(name) for name in heads):
        raise UnreadableError(
            f"this {place} holds the shards of a checkpoint{' without their index' * (place == 'folder')}",
            "Copy or download the whole folder again." if place == "folder" else next_step,
        )
    promises = {name: promise_of(head) for name, head in heads.items()}
    best = max(promises.values(), default=0)
    match [name for name, promise in promises.items() if promise == best > 0]:
        case [name]:
            return name
        case []:
            is_tensorflow = any(name.endswith(("saved_model.pb", ".weights.h5")) for name in heads)
            found = "a TensorFlow or Keras model" if is_tensorflow else summarize_keys(heads) or "nothing"
            raise UnreadableError(
                f"this {place} is not a PyTorch checkpoint: it holds {found}", not_checkpoints.NOT_PYTORCH
            )
        case names:
            raise UnreadableError(
                f"this {place} holds several checkpoints: {', '.join(names[:8])}", next_step
            )


@dataclass(frozen=True)
class _Unpacker:
    files: InputFiles
    outer_size: int
    layers: int = 0

    def read(self, source: ByteSource) -> Checkpoint:
        head = source.head()
        if legacy.recognises(head):
            return legacy.read(source)
        if safetensors.recognises(head):  # Before the others: its length can spell their signatures.
            return safetensors.read(source)
        if reader.recognises(head):
            return self._read_zip(ZipArchive(source, self.outer_size))
        if _is_tar(head):
            return self._read_tar(source)
        if kind := compression.kind_of(head):
            return self._unpack(
                kind, partial(self._spool, compression.decompress(source, kind, self.outer_size))
            )
        if plain_pickle.recognises(head):
            return plain_pickle.read(source)
        raise not_checkpoints.refusal(source)

    def _read_tar(self, source: ByteSource) -> Checkpoint:
        from ckptcompat.files import tar
        from ckptcompat.formats.single import torch_tar

        members = tar.members(source)
        if torch_tar.recognises(members):
            return torch_tar.read(members)
        return self._read_member("tar", {name: m.head() for name, m in members.items()}, members.__getitem__)

    def _read_zip(self, archive: ZipArchive) -> Checkpoint:
        for name in archive.named:
            if kind := _PROGRAMS.get(name.partition("/")[2] or name):
                raise UnreadableError(
                    f"this is {kind}, which holds a program",
                    "Use the checkpoint that it was made from, or have its author save the state dict.",
                )
        if folder := _scripts_folder(archive):
            from ckptcompat.formats.single import torchscript

            return torchscript.read(archive, folder)
        if folder := torch_zip.folder_in(archive):
            return torch_zip.read(archive, folder)
        if len(archive.members) > limits.ARCHIVE_MEMBERS:
            raise limits.exceeded("members in an archive", limits.ARCHIVE_MEMBERS)
        heads = {name: archive.storage(name).head() for name in archive.members}
        return self._read_member("zip", heads, lambda name: self._spool(archive.storage(name).chunks()))

    def _read_member(
        self, kind: str, heads: dict[str, bytes], open_member: Callable[[str], ByteSource]
    ) -> Checkpoint:
        name = only_checkpoint(heads, kind, "Unpack it, and name the file or folder that you want.")
        checkpoint = self._unpack(f"{kind} (member {name})", partial(open_member, name))
        log = conversions.ConversionLog()
        for other in heads:
            if other != name:
                log.note(conversions.LEFT_OUT, "left out another file of the archive", (other,))
        checkpoint.conversions += log.changes()
        return checkpoint

    def _unpack(self, layer: str, open_inner: Callable[[], ByteSource]) -> Checkpoint:
        if self.layers == limits.ARCHIVE_LAYERS:
            raise limits.exceeded("layers of packing", limits.ARCHIVE_LAYERS)
        checkpoint = replace(self, layers=self.layers + 1).read(open_inner())
        checkpoint.conversions.insert(0, conversions.CONTAINER.change(f"unpacked it from {layer}"))
        return checkpoint

    def _spool(self, chunks: Iterator[bytes]) -> ByteSource:
        first = next(chunks, b"")
        if not promise_of(first[:2048]):  # No need to unpack the rest.
            raise not_checkpoints.refusal(ByteSource.of_bytes(first))
        return self.files.spool(chain([first], chunks))

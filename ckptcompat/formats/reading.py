"""Reads a path or a stream: chooses the checkpoint in a folder or archive, and takes off its packing."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from ckptcompat.core import limits, tally
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.conversions import CONTAINER, LEFT_OUT
from ckptcompat.core.errors import UnreadableError, errors_name_file
from ckptcompat.core.parts import is_optimizer
from ckptcompat.core.selection import below, choices, inside
from ckptcompat.core.text import summarize_keys
from ckptcompat.core.tree import Select, tensors_in
from ckptcompat.files import packing
from ckptcompat.files.byte_source import ByteSource
from ckptcompat.files.inputs import FileSource, InputFiles, as_unreadable, names_in
from ckptcompat.files.zip.reader import ZipRecord
from ckptcompat.formats import file_names, flat_shards, not_checkpoints, registry
from ckptcompat.formats.candidate import Candidate, Clues, Confidence, Everything, MemberChoice
from ckptcompat.formats.cluster import rank_files
from ckptcompat.formats.multi import dcp, huggingface

_UNPACK_IT = "Unpack it, and name the file or folder that you want."


def read_checkpoint(
    source: FileSource, files: InputFiles, select: MemberChoice = None, *, opens_bytes: bool = True
) -> Checkpoint:
    """Recognise a checkpoint by its content and read its index. Its data can be read until `files` closes.

    Without `opens_bytes` a file gives only what `torch.load` sees: nothing inside its bytes, or beside it.
    """
    try:
        with tally.counting():
            if isinstance(source, str | os.PathLike):
                checkpoint = _read_path(Path(source), files, select, looks_beside=opens_bytes)
            else:
                checkpoint = _read_whole_file(_candidate(files.adopt(source), files), select)
            if checkpoint.has_nested and opens_bytes:
                _open_bytes(checkpoint, files, select)
    except RecursionError:
        raise limits.too_deep() from None
    flat_shards.refuse_if_partial(checkpoint.root)
    return checkpoint


def _candidate(source: ByteSource, files: InputFiles, path: Path = Path()) -> Candidate:
    return Candidate(
        source.head(),
        path.name,
        source=source,
        folder=path.parent,
        files=files,
        read_part=lambda part: _read_file(_candidate(part, files)),
        outer_size=source.size,
    )


def _read_whole_file(candidate: Candidate, select: MemberChoice) -> Checkpoint:
    tally.current().stored = candidate.outer_size
    return _read_file(replace(candidate, select=select))


def _open_bytes(checkpoint: Checkpoint, files: InputFiles, select: MemberChoice) -> None:
    from ckptcompat.formats.nested import open_nested

    def read(data: bytes) -> Checkpoint | None:
        candidate = _candidate(ByteSource.of_bytes(data), files)
        if inner := registry.read(replace(candidate, outer_size=counts.stored), Confidence.POSSIBLE):
            flat_shards.refuse_if_partial(inner.root)
        return inner

    (counts := tally.current()).is_shared = True
    with inside(checkpoint.members, select.select if isinstance(select, Everything) else select) as place:
        open_nested(checkpoint, read, place, opens_all=select == Everything())


def folder_candidate(path: Path, files: InputFiles) -> Candidate:
    with as_unreadable():
        children = sorted(path.iterdir(), key=lambda child: child.name)
        names = [child.name for child in children if child.is_file()]
        folders = [child.name for child in children if child.is_dir()]
    return replace(_candidate(ByteSource.of_bytes(b""), files), folder=path, names=names, folders=folders)


def _read_path(path: Path, files: InputFiles, select: MemberChoice, *, looks_beside: bool) -> Checkpoint:
    with as_unreadable():
        is_folder = path.is_dir()
    if not is_folder:
        read_alone = partial(_read_whole_file, _candidate(files.open(path), files, path), select)
        open_folder = partial(folder_candidate, files=files)
        return rank_files.read_named(path, read_alone, open_folder) if looks_beside else read_alone()

    names = (folder := folder_candidate(path, files)).names
    if checkpoint := registry.read(folder, Confidence.CERTAIN):
        return checkpoint
    if not (name := huggingface.standard_file(names)) and (checkpoint := registry.read(folder)):
        return checkpoint
    if not (name := name or huggingface.only_index(names)):
        heads = {name: files.open(path / name).head() for name in names}
        if not any(registry.confidence(Clues(head)) for head in heads.values()):
            _refuse_for_subfolders(folder)
        if len(found := _likeliest(_confidences(heads, "folder"))) > 1:
            raise _several(found, "folder", "Name one of them.")
        name = found[0]
    with errors_name_file(str(path / name)):
        checkpoint = _read_path(path / name, files, select, looks_beside=looks_beside)
    if folder.folders and not (checkpoint.has_nested or _has_weights(checkpoint.root)):
        _refuse_for_subfolders(folder)  # Its one file is a scheduler's, or the like.
    return checkpoint


def _has_weights(root: Any) -> bool:
    if isinstance(root, dict) and is_optimizer(root):
        return False
    return any(tensor.dtype.name != "uint8" for tensor in tensors_in(root))  # Random states are bytes.


def _refuse_for_subfolders(folder: Candidate) -> None:
    """Refuse a folder without weights of its own, if a subfolder holds a checkpoint."""
    holders = []
    for name in folder.folders:
        with suppress(UnreadableError):
            names = names_in(folder.folder / name)
            is_container = registry.confidence(Clues(names=names)) >= Confidence.POSSIBLE
            holders += [name] * (is_container or any(map(file_names.suggests_checkpoint, names)))
    if holders:
        raise UnreadableError(
            f"this folder has no file of weights, and these subfolders hold checkpoints: {_listed(holders)}",
            "Name one of them, or the file that you want.",
        )


def _read_file(candidate: Candidate) -> Checkpoint:
    if checkpoint := registry.read(candidate):
        return checkpoint
    if not (kind := packing.kind_of(candidate.head)):
        raise not_checkpoints.refusal(candidate.source)
    if kind == "tar":
        return _read_member(candidate, kind, candidate.tar_members)
    if kind == "zip":
        archive = candidate.zip_archive
        if len(archive.members) > limits.ARCHIVE_MEMBERS:
            raise limits.exceeded("members in an archive", limits.ARCHIVE_MEMBERS)
        return _read_member(candidate, kind, {name: archive.record(name) for name in archive.members})
    return _unpack(candidate, kind, packing.decompress(candidate.source, kind, candidate.outer_size))


def _read_member(archive: Candidate, kind: str, members: Mapping[str, ByteSource | ZipRecord]) -> Checkpoint:
    def read(name: str, select: MemberChoice) -> Checkpoint:
        content = member.chunks() if isinstance(member := members[name], ZipRecord) else member
        return _unpack(replace(archive, select=select), f"{kind} (member {name})", content)

    confidences = _confidences({name: member.head() for name, member in members.items()}, kind)
    names, select = _likeliest(confidences), archive.select
    wanted = None if isinstance(select, Everything) else select
    if name := _named(confidences, wanted):
        is_alone = len(names) == 1
        checkpoint = read(name, below(wanted or "", name))
        # The only checkpoint needs no naming, so a key of the same name comes first.
        if not (is_alone and isinstance(checkpoint.root, dict) and name in checkpoint.root):
            checkpoint.members = name, *checkpoint.members
        names = [name]
    elif len(names) == 1:
        checkpoint = read(names[0], select)
    elif isinstance(select, Everything) and len(names) <= limits.INNER_CHECKPOINTS:
        tally.current().is_shared = True
        checkpoint = _joined({name: read(name, None) for name in names}, select.select)
    elif isinstance(select, Everything):
        raise _several(names, kind, _UNPACK_IT)
    else:  # People take the first choice, so it should be the weights.
        ranked = sorted(names, key=lambda name: ("optim" in name, -_size(members[name])))
        raise _several(names, kind, choices(ranked))
    if others := [other for other in members if other not in names]:
        checkpoint.conversions.append(LEFT_OUT.change("left out another file of the archive", *others))
    return checkpoint


def _size(member: ByteSource | ZipRecord) -> int:
    return member.nbytes if isinstance(member, ZipRecord) else member.size


def _named(names: Iterable[str], select: Select | None) -> str | None:
    """The member with whose name `select` starts."""
    return max((name for name in names if select and below(select, name) is not None), key=len, default=None)


def _joined(members: dict[str, Checkpoint], select: Select | None) -> Checkpoint:
    main = members[_named(members, select) or next(iter(members))]
    whole = Checkpoint({}, main.container, main.evidence, origin_record=main.origin_record, is_packed=True)
    for name, member in members.items():
        whole.root[name] = member.root
        whole.include(member, name)
        whole.has_nested |= member.has_nested
    return whole


def _unpack(outer: Candidate, layer: str, content: ByteSource | Iterator[bytes]) -> Checkpoint:
    """Read what is inside one layer of packing. Content that comes in chunks goes to a temporary file."""
    if (depth := outer.packing_depth + 1) > limits.ARCHIVE_LAYERS:
        raise limits.exceeded("layers of packing", limits.ARCHIVE_LAYERS)
    if not isinstance(content, ByteSource):
        first = ByteSource.of_bytes(chunk := next(content, b""))
        if not registry.confidence(Clues(first.head())):  # No need to unpack the rest.
            raise not_checkpoints.refusal(first)
        content = outer.files.spool(chain([chunk], content))
    inner = replace(outer, head=content.head(), file_name="", source=content, packing_depth=depth)
    checkpoint = _read_file(inner)
    checkpoint.conversions.insert(0, CONTAINER.change(f"unpacked it from {layer}"))
    return replace(checkpoint, is_packed=True)


def _confidences(heads: Mapping[str, bytes], place: str) -> dict[str, Confidence]:
    """The files of a folder, tar or zip that may be checkpoints. There is at least one."""
    if any(name.endswith(dcp.RANK_SUFFIX) or huggingface.SHARD_NAME.search(name) for name in heads):
        cause = f"this {place} holds the shards of a checkpoint"
        if place == "folder":
            raise UnreadableError(f"{cause} without their index", "Copy or download the whole folder again.")
        raise UnreadableError(cause, _UNPACK_IT)
    confidences = {name: sure for name, head in heads.items() if (sure := registry.confidence(Clues(head)))}
    if not confidences:
        is_tensorflow = any(name.endswith(("saved_model.pb", ".weights.h5")) for name in heads)
        found = "a TensorFlow or Keras model" if is_tensorflow else summarize_keys(heads) or "nothing"
        cause = f"this {place} is not a PyTorch checkpoint: it holds {found}"
        raise UnreadableError(cause, not_checkpoints.NOT_PYTORCH)
    return confidences


def _likeliest(confidences: dict[str, Confidence]) -> list[str]:
    best = max(confidences.values())
    return [name for name, confidence in confidences.items() if confidence == best]


def _several(names: list[str], place: str, next_step: str) -> UnreadableError:
    return UnreadableError(f"this {place} holds several checkpoints: {_listed(names)}", next_step)


def _listed(names: list[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)

"""Finds the checkpoint that a path stands for: a file, an index of shards, or a folder."""

from functools import partial
from pathlib import Path

from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.errors import UnreadableError, errors_name_file
from ckptcompat.files.inputs import InputFiles, as_unreadable
from ckptcompat.formats import flat_shards
from ckptcompat.formats.multi import huggingface
from ckptcompat.formats.recognition import only_checkpoint, read_file

DISTRIBUTED_INDEX = ".metadata"
# What `from_pretrained` would take, in its order.
_CONVENTIONAL = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def read_path(path: Path, files: InputFiles) -> Checkpoint:
    with as_unreadable():
        names = sorted(child.name for child in path.iterdir() if child.is_file()) if path.is_dir() else None
    read_part = partial(read_file, files=files)
    if names is None:
        source = files.open(path)
        if huggingface.recognises(source.head()):
            return huggingface.read(source, path.parent, files, read_part)
        if path.suffix == ".distcp" or (path.name == DISTRIBUTED_INDEX and b".metadata" in source.head()):
            # A rank's file ends in a whole zip, which would pass for the checkpoint.
            raise UnreadableError("this is one file of a distributed checkpoint", "Name its folder.")
        return read_part(source)
    if DISTRIBUTED_INDEX in names:
        from ckptcompat.formats.multi import dcp

        return dcp.read(files.open_inside(path, DISTRIBUTED_INDEX), path, files, read_part)
    chosen = path / _choose(path, names, files)
    with errors_name_file(str(chosen)):
        return read_path(chosen, files)


def _choose(folder: Path, names: list[str], files: InputFiles) -> str:
    if conventional := [name for name in _CONVENTIONAL if name in names]:
        return conventional[0]
    if "zero_to_fp32.py" in names or any("zero_pp_rank_" in name for name in names):
        raise flat_shards.zero_refusal()
    if any(name.endswith(".distcp") for name in names):
        raise UnreadableError(
            "this distributed checkpoint lacks its .metadata",
            "Saving did not finish, or copying skipped that hidden file. Copy the whole folder again.",
        )
    match [name for name in names if name.endswith(huggingface.INDEX_SUFFIX)]:
        case [index]:
            return index
    return only_checkpoint(
        {name: files.open(folder / name).head() for name in names}, "folder", "Name one of them."
    )

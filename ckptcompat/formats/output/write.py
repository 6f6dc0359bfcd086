"""Streams a tree into new files, syncs them, and reads them back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckptcompat.core import sparse
from ckptcompat.core.errors import UnreadableError, WriteError
from ckptcompat.core.tree import SparseTensor, StoredTensor, tensors_in
from ckptcompat.files.checked_file import checked_file, readback_error
from ckptcompat.files.inputs import InputFiles
from ckptcompat.formats.output import shard_sets
from ckptcompat.formats.pickles.writer import Dialect, dump
from ckptcompat.formats.reading import read_checkpoint
from ckptcompat.formats.single import legacy, safetensors, torch_zip

# Called with the bytes done so far and the bytes in all.
Progress = Callable[[int, int], None]

# Some thousands of tensors. Beyond that, parsing the output again would double the time that it takes.
LARGEST_INDEX_PARSED_AGAIN = 256 << 10


@dataclass
class Meter:
    nbytes: int
    progress: Progress | None
    done: int = 0

    def advance(self, nbytes: int) -> None:
        if self.progress:
            self.done = min(self.done + nbytes, self.nbytes)
            self.progress(self.done, self.nbytes)


def write_pickled(
    path: Path, root: Any, dialect: Dialect, origin_record: bytes, progress: Progress | None
) -> None:
    """Write the zip container, or the legacy stream for a release that has no other."""
    for tensor in tensors_in(root):
        if isinstance(tensor, SparseTensor):
            sparse.check_indices(tensor)
    pickled = dump(root, dialect)
    meter = Meter(sum(storage.nbytes for storage, _ in pickled.storages), progress)
    with checked_file(path) as file:
        (legacy if dialect.is_legacy else torch_zip).write(file, pickled, origin_record, meter.advance)
        if len(pickled.data) <= LARGEST_INDEX_PARSED_AGAIN:
            file.flush()
            _check_index(path, pickled.data, dialect)  # While the disk is still at work.


def _check_index(path: Path, index: bytes, dialect: Dialect) -> None:
    try:
        with InputFiles() as files:
            again = dump(read_checkpoint(path, files, opens_bytes=False).root, dialect)
    except UnreadableError as error:
        raise readback_error(error.cause) from error
    if again.data != index:
        raise readback_error("its index differs")


def write_safetensors(
    path: Path,
    weights: Mapping[str, StoredTensor],
    annotations: dict[str, str],
    origin_record: bytes,
    max_shard_bytes: int | None,
    progress: Progress | None,
) -> list[Path]:
    """Write one file or shards, and return them. The last is the one to open: `path`, or the index."""
    stored, ties = safetensors.without_ties(weights)
    own = safetensors.own_annotation(list(weights), ties, getattr(weights, "_metadata", None), origin_record)
    shared = annotations | {"format": "pt"}
    shards = shards_of(weights, max_shard_bytes)
    paths = [path] if len(shards) == 1 else shard_sets.shard_paths(path, len(shards))
    meter = Meter(sum(tensor.nbytes for tensor in stored.values()), progress)
    for shard_path, shard in zip(paths, shards, strict=True):
        first_only = ties | {safetensors.OWN_KEY: own} if shard is shards[0] else {}
        with checked_file(shard_path) as file:
            safetensors.write(file, shard, first_only | shared, meter.advance)
        _check_with_library(shard_path, shard)
    if len(shards) == 1:
        return paths
    weight_map = {key: file.name for file, shard in zip(paths, shards, strict=True) for key in shard}
    shard_sets.write_index(index := shard_sets.index_of(path), {"total_size": meter.nbytes}, weight_map)
    return [*paths, index]


def shards_of(weights: Mapping[str, StoredTensor], limit: int | None) -> list[dict[str, StoredTensor]]:
    """Split the tensors into shards of at most `limit` bytes. A larger tensor gets a shard of its own."""
    shards: list[dict[str, StoredTensor]] = [{}]
    filled = 0
    for key, tensor in safetensors.without_ties(weights)[0].items():
        if limit is not None and shards[-1] and filled + tensor.nbytes > limit:
            shards.append({})
            filled = 0
        shards[-1][key] = tensor
        filled += tensor.nbytes
    return shards


def _check_with_library(path: Path, tensors: Mapping[str, StoredTensor]) -> None:
    from safetensors import SafetensorError, __version__, safe_open

    try:
        with safe_open(path, "numpy") as opened:
            keys = set(opened.keys())
    except SafetensorError as error:
        # The bytes have been checked, so the disk is not to blame.
        dtypes = ", ".join(sorted({tensor.dtype.name for tensor in tensors.values()}))
        raise WriteError(
            f"safetensors {__version__} cannot read the output, which holds {dtypes}: {error}",
            "Nothing was kept. Older releases know fewer dtypes: upgrade safetensors, or write a .pth file.",
        ) from error
    if keys != tensors.keys():
        raise readback_error("its keys differ")

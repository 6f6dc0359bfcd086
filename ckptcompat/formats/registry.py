"""The table of containers. Reading, discovery, the names of files and the reports all follow it."""

from collections.abc import Callable
from typing import NamedTuple

from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.files import packing
from ckptcompat.formats.candidate import Candidate, Clues, Confidence
from ckptcompat.formats.cluster import deepspeed, rank_files
from ckptcompat.formats.multi import dcp, huggingface, safetensors_tiles
from ckptcompat.formats.single import (
    legacy,
    numpy_files,
    plain_pickle,
    safetensors,
    torch_export,
    torch_package,
    torch_tar,
    torch_zip,
    torchscript,
)


class Container(NamedTuple):
    """One way of storing a checkpoint."""

    # What reports call it in JSON, and in words.
    id: str
    label: str
    confidence: Callable[[Clues], Confidence] = lambda _: Confidence.NONE
    # Returns None if a closer look shows that the candidate is something else.
    read: Callable[[Candidate], Checkpoint | None] = lambda _: None
    # The ends of file names that only a checkpoint has.
    suffixes: tuple[str, ...] = ()
    # Whether default `torch.load` or the safetensors library opens it as it is.
    is_current: bool = False
    is_multi_file: bool = False
    is_safetensors: bool = False
    # Whether it is a program, which its weights alone cannot replace.
    is_program: bool = False


# They are tried in this order. Multi-file containers come first, since one of their files could pass for a
# whole checkpoint. safetensors comes before zips and pickles, whose signatures its length can spell.
CONTAINERS = (
    Container("zero", "DeepSpeed checkpoint", deepspeed.confidence, deepspeed.read, is_multi_file=True),
    Container(
        "safetensors-tiles",
        "safetensors files of ranks",
        safetensors_tiles.confidence,
        safetensors_tiles.read,
        is_multi_file=True,
        is_safetensors=True,
    ),
    Container(
        "sharded-safetensors",
        "safetensors shards",
        huggingface.confidence,
        huggingface.read,
        (".safetensors.index.json",),
        is_current=True,
        is_multi_file=True,
        is_safetensors=True,
    ),
    # The reader above gives this id if a shard is no safetensors file.
    Container(
        "sharded", "sharded checkpoint", suffixes=(".bin.index.json",), is_current=True, is_multi_file=True
    ),
    Container("distributed", "distributed checkpoint", dcp.confidence, dcp.read, is_multi_file=True),
    Container("ranks", "files of ranks", rank_files.confidence, rank_files.read, is_multi_file=True),
    Container("legacy", "legacy stream", legacy.confidence, legacy.read),
    Container(
        "safetensors",
        "safetensors file",
        safetensors.confidence,
        safetensors.read,
        (".safetensors",),
        is_current=True,
        is_safetensors=True,
    ),
    Container("npy", "NumPy file", numpy_files.npy_confidence, numpy_files.read_npy),
    Container("npz", "NumPy archive", numpy_files.npz_confidence, numpy_files.read_npz),
    Container(
        "export", "torch.export archive", torch_zip.confidence, torch_export.read, (".pt2",), is_program=True
    ),
    Container("package", "torch.package file", torch_zip.confidence, torch_package.read, is_program=True),
    Container("torchscript", "TorchScript archive", torch_zip.confidence, torchscript.read),
    Container(
        "zip", "zip container", torch_zip.confidence, torch_zip.read, torch_zip.SUFFIXES, is_current=True
    ),
    Container("tar", "tar container", torch_tar.confidence, torch_tar.read),
    Container("pickle", "plain pickle", plain_pickle.confidence, plain_pickle.read),
    Container("mapping", "mapping", is_current=True),
)
BY_ID = {container.id: container for container in CONTAINERS}


def label_of(container: str) -> str:
    """What reports call the container that has this id."""
    return BY_ID[container].label


def confidence(clues: Clues) -> Confidence:
    """How likely it is that this is a checkpoint of any container, packed or not."""
    if faint := numpy_files.npz_confidence(clues):  # Its start is also that of torch's zips.
        return faint
    least = Confidence.POSSIBLE if packing.kind_of(clues.head) else Confidence.NONE
    return max(least, *(container.confidence(clues) for container in CONTAINERS))


def read(candidate: Candidate, least: Confidence = Confidence.FAINT) -> Checkpoint | None:
    """Read it as the first container that is confident enough and whose reader takes it."""
    for container in CONTAINERS:
        if container.confidence(candidate) >= least and (checkpoint := container.read(candidate)):
            return checkpoint
    return None

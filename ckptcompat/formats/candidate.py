"""A file or folder that may be a checkpoint, as the rows of the table of containers are given it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from pathlib import Path

from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.tree import Select
from ckptcompat.files import packing
from ckptcompat.files.byte_source import ByteSource
from ckptcompat.files.inputs import InputFiles
from ckptcompat.files.zip.reader import ZipArchive
from ckptcompat.formats import not_checkpoints


@dataclass(frozen=True)
class Everything:
    """In place of a `select`: read all the checkpoints of an archive, as one dict by their names."""

    # The weights that matter, whose age rules go by. Without it, any weights in bytes are opened too.
    select: Select | None = None


MemberChoice = Select | Everything | None


class Confidence(IntEnum):
    """How sure a container is that a file or folder is one of its own."""

    NONE = 0
    FAINT = 1  # Most such files are no checkpoints, so any other beside it comes first.
    POSSIBLE = 2  # Other things look the same.
    LIKELY = 3  # It bears the container's own mark.
    CERTAIN = 4  # A complete folder. It is read even if a model.safetensors lies in it.


@dataclass
class Clues:
    """What can be seen of a file or folder without parsing it."""

    # The first bytes of a file.
    head: bytes = b""
    # Empty for a folder, a stream, and a file inside an archive or another checkpoint.
    file_name: str = ""
    # The names in a folder.
    names: Sequence[str] = ()
    # Those of its subfolders, when it is read.
    folders: Sequence[str] = ()


@dataclass(kw_only=True)
class Candidate(Clues):
    """A file or folder, with the means to read it."""

    # The bytes of a file. Empty for a folder.
    source: ByteSource
    # The folder itself, or the one in which `file_name` lies.
    folder: Path
    files: InputFiles
    # Reads one file of a multi-file checkpoint, whatever its container.
    read_part: Callable[[ByteSource], Checkpoint]
    # The size of the file on disk, which limits what may be unpacked from it.
    outer_size: int
    packing_depth: int = 0
    # What chooses among the checkpoints of an archive.
    select: MemberChoice = None

    @cached_property
    def zip_archive(self) -> ZipArchive:
        archive = ZipArchive(self.source, self.outer_size)
        not_checkpoints.refuse_program(archive.named)
        return archive

    @cached_property
    def tar_members(self) -> dict[str, ByteSource]:
        return packing.tar_members(self.source)

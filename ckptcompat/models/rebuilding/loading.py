"""Opens a checkpoint as `torch.load` would, and gives what it holds."""

import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckptcompat.core import limits
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.errors import UnreadableError, errors_name_file
from ckptcompat.core.parts import find_parts
from ckptcompat.core.reports import Change, Grade
from ckptcompat.files.inputs import FileSource, InputFiles, source_name
from ckptcompat.formats.pickles import interpreter
from ckptcompat.formats.pickles.context import ReadContext
from ckptcompat.formats.reading import read_checkpoint
from ckptcompat.models.rebuilding.devices import MapLocation, Placer
from ckptcompat.models.rebuilding.trust import Trusted
from ckptcompat.models.rebuilding.values import NeedsObjects, TextCodec, ValueRebuilder
from ckptcompat.tensors.ambient import torch_defaults
from ckptcompat.tensors.bridge import Materializer

if TYPE_CHECKING:
    from ckptcompat.engine.provenance import Provenance

# The containers that are one pickle. The others hold plain data, which the tree has already.
_PICKLED = "zip", "legacy", "tar", "pickle", "torchscript"


@dataclass(frozen=True)
class Rebuilt:
    value: Any
    # What messages call the file.
    source: str
    # Of every grade. Those that are not exact are to be announced.
    changes: tuple[Change, ...]
    _checkpoint: Checkpoint

    @cached_property
    def provenance(self) -> "Provenance":
        with errors_name_file(self.source):
            return _dated(self._checkpoint)


# Each is also what `torch.load` raises in that case, since scripts catch those.
class UnloadableError(UnreadableError, RuntimeError, pickle.UnpicklingError):
    """The file is damaged, or no checkpoint."""


class MissingFileError(UnreadableError, FileNotFoundError):
    pass


class ForbiddenFileError(UnreadableError, PermissionError):
    pass


class EndOfFileError(UnreadableError, EOFError):
    pass


def rebuild(
    source: FileSource,
    map_location: MapLocation = None,
    *,
    trusted: Trusted,
    option: str = "classes=",
    encoding: str = "utf-8",
    errors: str = "strict",
    fix_imports: bool = True,
    buffers: object = None,
) -> Rebuilt:
    """Read a checkpoint into live values. `option` is how the front end lets its user trust a class.

    The other keywords are those of `pickle.load`, of which the last two make no difference here.
    """
    name, placer = source_name(source), Placer(map_location)
    with _as_torch_fails(source), errors_name_file(name), InputFiles() as files, torch_defaults():
        with interpreter.kept() as readers:
            checkpoint = read_checkpoint(source, files, opens_bytes=False)
        tensors, codec = Materializer(placer), TextCodec(encoding, errors)
        try:
            if checkpoint.container in _PICKLED:
                value, changes = _from_records(checkpoint, readers[0], tensors, codec, trusted, option)
            else:
                value = tensors.tree(checkpoint.root)
                changes = [change for change in checkpoint.conversions if change.grade is not Grade.EXACT]
        except RecursionError:
            raise limits.too_deep() from None
        files.check_unchanged()
    if not isinstance(source, str | os.PathLike):
        with suppress(Exception):  # One that cannot seek has been read to its end.
            if checkpoint.end is None or checkpoint.is_packed:
                source.seek(0, os.SEEK_END)
            else:
                source.seek(source.tell() + checkpoint.end)
    return Rebuilt(value, name, (*placer.changes(), *changes), checkpoint)


def _from_records(
    checkpoint: Checkpoint,
    reader: ReadContext,
    tensors: Materializer,
    codec: TextCodec,
    trusted: Trusted,
    option: str,
) -> tuple[Any, list[Change]]:
    rebuilder = ValueRebuilder(reader, tensors, codec)
    with suppress(NeedsObjects):
        return rebuilder.root(), rebuilder.changes()
    from ckptcompat.models.rebuilding import naming, objects

    is_script = checkpoint.container == "torchscript"
    names = (naming.ScriptNames if is_script else naming.Names)(trusted, reader.saved.names, option)
    # The tensors that have been read are not read again.
    kind = objects.ScriptRebuilder if is_script else objects.ObjectRebuilder
    rebuilder = kind(reader, tensors, codec, names, _dated(checkpoint).age)
    return rebuilder.root(), rebuilder.changes()


def _dated(checkpoint: Checkpoint) -> "Provenance":
    from ckptcompat.engine.provenance import (
        Provenance,  # It brings the rules, which plain weights do not need.
    )

    return Provenance.of(checkpoint, find_parts(checkpoint.root))


@contextmanager
def _as_torch_fails(source: FileSource) -> Iterator[None]:
    try:
        yield
    except UnreadableError as error:
        kind: type[UnreadableError] = UnloadableError
        if isinstance(system := error.__context__, FileNotFoundError | PermissionError):
            kind = MissingFileError if isinstance(system, FileNotFoundError) else ForbiddenFileError
        elif _is_empty(source):
            kind = EndOfFileError
        failure = kind(error.cause, error.next_step, file=error.file)
        if isinstance(failure, OSError) and isinstance(system, OSError):
            failure.errno, failure.strerror, failure.filename = system.errno, system.strerror, system.filename
        raise failure from error.__cause__


def _is_empty(source: FileSource) -> bool:
    with suppress(Exception):
        if isinstance(source, str | os.PathLike):
            return Path(source).is_file() and not Path(source).stat().st_size
        position, is_empty = source.tell(), not source.read(1)
        source.seek(position)
        return is_empty
    return False

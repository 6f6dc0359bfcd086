"""Opens a checkpoint as `torch.load` would, and gives what it holds."""

import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from ckptcompat.core import limits
from ckptcompat.core.errors import UnreadableError, errors_name_file
from ckptcompat.core.parts import find_parts
from ckptcompat.core.reports import Change, Grade
from ckptcompat.engine.provenance import Provenance
from ckptcompat.files.inputs import FileSource, InputFiles
from ckptcompat.formats.pickles import interpreter
from ckptcompat.formats.reading import read_checkpoint
from ckptcompat.models.rebuilding.devices import MapLocation, Placer
from ckptcompat.models.rebuilding.trust import Trusted
from ckptcompat.models.rebuilding.walker import Rebuilder, ScriptRebuilder, Settings
from ckptcompat.pipeline.opening import source_name
from ckptcompat.tensors.ambient import torch_defaults
from ckptcompat.tensors.bridge import Materializer

# The containers that are one pickle. The others hold plain data, which the tree has already.
_REBUILDERS = dict.fromkeys(("zip", "legacy", "tar", "pickle"), Rebuilder) | {"torchscript": ScriptRebuilder}


@dataclass(frozen=True)
class Rebuilt:
    value: Any
    # What messages call the file.
    source: str
    provenance: Provenance
    # Of every grade. Those that are not exact are to be announced.
    changes: tuple[Change, ...]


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
        provenance = Provenance.of(checkpoint, find_parts(checkpoint.root))
        tensors = Materializer(placer)
        try:
            if kind := _REBUILDERS.get(checkpoint.container):
                walker = kind(readers[0], tensors, Settings(trusted, option, provenance, encoding, errors))
                value, changes = walker.root(), walker.changes()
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
    return Rebuilt(value, name, provenance, (*placer.changes(), *changes))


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
            return os.path.isfile(source) and not os.path.getsize(source)
        position, is_empty = source.tell(), not source.read(1)
        source.seek(position)
        return is_empty
    return False

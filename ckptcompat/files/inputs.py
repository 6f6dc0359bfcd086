"""Opens the files that one checkpoint is read from, and closes them together."""

import io
import os
import stat
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, Any

from ckptcompat.core.errors import CheckpointError, UnreadableError, UsageError, errors_name_file
from ckptcompat.core.storage import CHUNK_BYTES
from ckptcompat.core.text import describe_exception, shown
from ckptcompat.files.byte_source import ByteSource

FileSource = str | os.PathLike[str] | IO[bytes]

# A sharded checkpoint may have more files than a process may keep open.
_MOST_OPEN = 8
# To seek backwards, the streams of these modules read everything again from the start.
_REWINDING = "bz2", "compression", "gzip", "lzma", "zipfile"
# A proxy may answer to every attribute, without end.
_MOST_LAYERS = 16


class LocalCopy(str):
    """The path of a downloaded file. It goes wherever a path does, and messages call it by its address."""

    # Both without a password or a query: the address as it was given, and that of the file's folder.
    address: str
    folder: str
    # The name of the repository or subfolder, if the address names that and no file.
    folder_name: str
    # The commit of a repository on the hub.
    revision: str | None
    # Why it may be out of date, as a whole message.
    doubt: str


class InputFiles(ExitStack):
    """The files of one checkpoint. Each is opened only while it is read, and closed with the stack."""

    def __init__(self) -> None:
        super().__init__()
        self._open: dict[str, IO[bytes]] = {}
        self._seen: list[os.stat_result] = []
        self._fetched: dict[str, os.stat_result] = {}
        self.callback(self.release)

    def includes(self, path: Path) -> bool:
        """Whether a path is one of the inputs, under any name."""
        try:
            found = path.stat()
        except OSError:
            return False
        return any(os.path.samestat(found, seen) for seen in self._seen)

    def identity(self) -> frozenset[tuple[int, ...]] | None:
        """Equal in processes that read the very same files, and not copies. Hosts number devices apart."""
        if not all(stat.S_ISREG(seen.st_mode) for seen in self._seen):
            return None
        return frozenset((x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for x in self._seen)

    def open(self, path: Path) -> ByteSource:
        with as_unreadable():
            self._seen.append(status := path.stat())
            if not stat.S_ISREG(status.st_mode):
                return self.adopt(self.enter_context(path.open("rb")))
        opened = partial(self._opened, os.fspath(path), status)
        return ByteSource(lambda *span: _read(opened(), *span), status.st_size, 0, lambda: opened().fileno())

    def open_inside(self, folder: Path, name: str) -> ByteSource:
        """Open a file that a checkpoint names. The name cannot lead outside the checkpoint's folder."""
        shard = f"the shard {name!r}"
        if not (path := path_inside(folder, name)):
            next_step = "Put the shards themselves into the folder. `cp -rL` copies what links lead to."
            raise UnreadableError(f"{shard} lies outside its folder", next_step)
        if not os.path.isfile(path):  # noqa: PTH113 - it never raises.
            raise UnreadableError(f"{shard} is missing", "Copy or download the whole folder again.")
        return self.open(path)

    def adopt(self, file: IO[bytes]) -> ByteSource:
        """Read the caller's stream from its position on. It stays open, and a seekable one is put back."""
        _require_binary(file)
        layers = _layers(file)
        with suppress(Exception):  # Many streams have no descriptor, and each says so in its own way.
            self._seen.append(os.fstat(layers[-1].fileno()))
        if (start := _position(file)) is not None:
            self.callback(_put_back, file, start)
            modules = {kind.__module__.partition(".")[0] for layer in layers for kind in type(layer).__mro__}
            if modules.isdisjoint(_REWINDING):
                with suppress(Exception):  # Not all can find their end.
                    file.seek(0, os.SEEK_END)
                    # Only of a plain file are the bytes behind the descriptor those of the stream.
                    is_plain = [*map(type, layers)] in ([io.FileIO], [io.BufferedReader, io.FileIO])
                    size, descriptor = max(file.tell() - start, 0), file.fileno if is_plain else None
                    return ByteSource(partial(_read, file), size, start, descriptor)
                _put_back(file, start)
        return self.spool(iter(partial(_read, file, None, CHUNK_BYTES), b""))

    def spool(self, chunks: Iterable[bytes]) -> ByteSource:
        """Keep bytes that can only be read in order in a temporary file."""
        try:
            file = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            file.writelines(chunks)
            file.flush()
        except OSError as error:
            cause = f"cannot unpack it into {tempfile.gettempdir()}: {error.strerror or error}"
            raise UnreadableError(cause, "Free some space there, or set TMPDIR to another folder.") from error
        return ByteSource(partial(_read, file), file.tell())

    def check_unchanged(self) -> None:
        """Raise if an input has changed. A writer still at work may leave a mix that no checksum shows."""
        for path, status in self._fetched.items():
            with errors_name_file(path), as_unreadable():
                _require_same(Path(path).stat(), status)

    def release(self, keep: int = 0) -> None:
        """Close all but the `keep` newest inputs, for now. Windows cannot replace a file that is open."""
        while len(self._open) > keep:
            self._open.pop(next(iter(self._open))).close()

    def _opened(self, path: str, status: os.stat_result) -> IO[bytes]:
        if (file := self._open.get(path)) is None:
            self.release(keep=_MOST_OPEN - 1)
            with errors_name_file(path), as_unreadable():
                file = self._open[path] = Path(path).open("rb")  # noqa: SIM115
                _require_same(os.fstat(file.fileno()), status)
            self._fetched[path] = status
        return file


def path_inside(folder: Path, name: str) -> Path | None:
    """The path that a checkpoint names, or None if it leads outside the checkpoint's folder."""
    spellings = PurePosixPath(name), PureWindowsPath(name)
    if "\0" in name or any(path.anchor or ".." in path.parts for path in spellings):
        return None
    with suppress(OSError, RuntimeError, ValueError):  # Too long, a loop of links, or not encodable: missing.
        if not _is_inside((folder / name).resolve(), folder.resolve()):
            return None
    return folder / name


def names_in(folder: Path) -> list[str]:
    """What a folder holds, sorted. Nothing, if it is no folder."""
    with as_unreadable():
        return sorted(child.name for child in folder.iterdir()) if os.path.isdir(folder) else []  # noqa: PTH112


def source_name(source: object) -> str:
    """What messages call a path, a stream or a mapping."""
    if isinstance(source, LocalCopy):
        return source.address
    if isinstance(source, str | os.PathLike):
        return shown(str(os.fspath(source)))
    name = None if isinstance(source, Mapping) else getattr(source, "name", None)
    return name if isinstance(name, str) and name else f"<{type(source).__name__}>"


@contextmanager
def errors_name_addresses(*sources: object) -> Iterator[None]:
    """Where an error is about a file in the cache, name that file's address."""
    try:
        yield
    except CheckpointError as error:
        for copy in (source for source in sources if isinstance(source, LocalCopy)):
            if error.file and (file := Path(error.file)).is_relative_to(folder := Path(copy).parent):
                beside = f"{copy.folder}/{file.relative_to(folder).as_posix()}".removesuffix("/.")
                error.file = copy.address if file == Path(copy) else beside
        raise


@contextmanager
def as_unreadable() -> Iterator[None]:
    """Turn the system's errors into an `UnreadableError`."""
    try:
        yield
    except FileNotFoundError:
        raise UnreadableError("no such file", "Check the path.") from None
    except OSError as error:
        raise _unreadable(error) from error


def _require_same(now: os.stat_result, before: os.stat_result) -> None:
    if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
        raise UnreadableError("it changed while it was being read", "Wait until it is written.")


def _read(file: IO[bytes], offset: int | None, length: int) -> bytes:
    """Read at `offset`, or else onwards. It gives less than `length` only at the end."""
    try:
        if offset is not None:
            file.seek(offset)
        pieces = []
        while length and (piece := file.read(length)):  # A raw stream may give less at a time.
            pieces.append(piece)
            length -= len(piece)
        return b"".join(pieces)
    except MemoryError:
        raise
    except Exception as error:  # Archives and remote files have errors of their own.
        raise _unreadable(error) from error


def _unreadable(error: Exception) -> UnreadableError:
    if isinstance(error, OSError) and error.strerror:
        next_step = "Check the path, its permissions and the disk."
        return UnreadableError(f"cannot read it: {error.strerror}", next_step)
    next_step = "Check that what it is read from is still open, and is complete."
    return UnreadableError(f"cannot read it: {describe_exception(error)}", next_step)


def _layers(file: IO[bytes]) -> list[Any]:
    """A stream and those that it reads from, such as the archive of a member. The innermost is last."""
    layers: list[Any] = [file]
    while len(layers) < _MOST_LAYERS:
        held = (getattr(layers[-1], name, None) for name in ("raw", "fileobj", "_fileobj", "_file", "_fp"))
        if (inner := next((stream for stream in held if hasattr(stream, "read")), None)) is None:
            break
        layers.append(inner)
    return layers


def _position(file: IO[bytes]) -> int | None:
    """Where a stream stands, or None if it cannot seek. torch.load does not ask for `seekable`."""
    with suppress(Exception):
        if not hasattr(file, "seekable") or file.seekable():
            file.seek(position := file.tell())
            return position
    return None


def _put_back(file: IO[bytes], position: int) -> None:
    with suppress(Exception):  # A broken stream has raised its error already.
        file.seek(position)


def _is_inside(path: Path, folder: Path) -> bool:
    return any(path.is_relative_to(allowed) for allowed in _allowed_folders(folder))


def _allowed_folders(folder: Path) -> Iterator[Path]:
    """In the Hugging Face cache, a snapshot's files link to the repository's blobs, or to the shared ones."""
    yield folder
    for repository in (parent.parent for parent in folder.parents if parent.name == "snapshots"):
        yield repository / "blobs"
        if ((shared := repository.parent / "blobs") / ".huggingface-shared-blobs").is_file():
            yield shared


def _require_binary(file: IO[bytes]) -> None:
    try:
        is_binary = isinstance(file.read(0), bytes)
    except (AttributeError, OSError, TypeError, ValueError):
        is_binary = False
    if not is_binary:
        raise UsageError(
            f"cannot read a checkpoint from this {type(file).__name__}",
            "Pass a path, a file that is open in binary mode, or a mapping.",
        )

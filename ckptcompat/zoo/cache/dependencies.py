"""Notes everything that checking a model reads, so that its result is reused only while that is unchanged.

It cannot be removed again, so it belongs in a process that ends with its job.
"""

import copy
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, wraps
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from ckptcompat.pipeline.adapter import patterns
from ckptcompat.verification.gpu_variables import FULL_PRECISION, VISIBILITY
from ckptcompat.workers import locations
from ckptcompat.zoo.cache.fingerprints import fingerprint_of

_SPAWNS = "subprocess.Popen", "os.system", "os.posix_spawn", "os.spawn", "os.exec", "os.fork"
_EVENTS = frozenset(
    {"open", "os.listdir", "os.scandir", "ctypes.dlopen", "tempfile.mkdtemp", "tempfile.mkstemp"}
    | {"socket.connect", "socket.getaddrinfo", *_SPAWNS}
)


@dataclass
class Dependencies:
    """What the processes of one model have read so far. It goes from each to the next."""

    # The fingerprint of each dependency.
    fingerprints: dict[str, str] = field(default_factory=dict)
    # For each file, what shows whether it has been written to since it was hashed.
    versions: dict[str, object] = field(default_factory=dict)
    # The first thing that the model has consulted and that cannot be looked at again, as a clause.
    gap: str = ""


class DependencyTracker:
    def __init__(self, known: Dependencies) -> None:
        self.known = known
        self._made: list[str] = []
        self._modules = set(sys.modules)
        self._busy = threading.local()

    def start(self) -> None:
        _installers_folders()  # Found any later, the search would count as the model's.
        sys.addaudithook(self._on_audit_event)
        sys.meta_path.insert(0, self)
        self._watch_sources()
        # These raise no audit event.
        os.stat = self._watching(os.stat, lambda path, *_: self.file(path))
        os.lstat = self._watching(os.lstat, lambda path, *_: self.file(path))
        variables: Any = type(os.environ)
        variables.__getitem__ = self._watching(variables.__getitem__, self._variable)

    def finish(self) -> Dependencies:
        for name in sys.modules.keys() - self._modules:
            path = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            if isinstance(path, str) and not _is_installed(Path(path).parent):
                self.file(path)  # Compiled modules are opened out of sight.
        # A file that changed meanwhile may not have been read as it was hashed.
        for path, seen in list(self.known.versions.items()):
            if _version(path) != seen:
                self._note_gap(f"{path} changed while it was checked")
        return copy.deepcopy(self.known)  # The hooks go on adding to it.

    def file(self, path: object, kind: str = "file") -> None:
        if not isinstance(path, str | bytes | os.PathLike):
            return
        name = str(Path(os.fsdecode(path)).absolute())
        is_own = any(f"{name}{os.sep}".startswith(made) for made in self._made)
        is_system = name.startswith(("/proc/", "/sys/")) or name.rpartition("/")[0] == "/dev"
        # torch, ckptcompat and Python itself are part of every key.
        if locations.is_users(name) and not (is_own or is_system or "__pycache__" in name):
            self._note(f"{kind}:{name}")

    def files_named_by(self, values: Iterable[object], folder: Path) -> None:
        """Native code, such as that of safetensors, opens files unseen. Their names are spelled somewhere."""
        for value in values:
            if isinstance(value, CodeType):
                self.files_named_by(value.co_consts, folder)
            elif isinstance(value, dict | list | tuple):
                self.files_named_by(value.values() if isinstance(value, dict) else value, folder)
            elif isinstance(value, str) and "." in value and len(value) < 300 and value.isprintable():
                for path in (Path(value), folder / value.lstrip("/")):
                    if os.path.isfile(path):  # noqa: PTH113 - it never raises.
                        self.file(path)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        """Finds nothing, but notes where a new file would change what is imported."""
        for folder in sys.path if path is None else path:
            if isinstance(folder, str) and not _is_installed(Path(folder)):
                self.file(Path(folder, name.rpartition(".")[2]), "module")

    def _variable(self, _: object, name: str | bytes) -> None:
        # Each stage gets its own value of these. The caller's is part of every key.
        if os.fsdecode(name) not in (*VISIBILITY, *FULL_PRECISION):
            self._note(f"variable:{os.fsdecode(name)}")

    def _note(self, dependency: str) -> None:
        if dependency not in self.known.fingerprints and not self._is_busy:
            with self._untracked():
                if dependency.startswith("file:"):
                    self.known.versions[dependency[5:]] = _version(dependency[5:])
                self.known.fingerprints[dependency] = fingerprint_of(dependency)

    def _note_gap(self, clause: str) -> None:
        self.known.gap = self.known.gap or clause

    @property
    def _is_busy(self) -> bool:
        return getattr(self._busy, "is_set", False)

    @contextmanager
    def _untracked(self) -> Iterator[None]:
        """Our own looking reads files and variables too, and would set off more of it."""
        self._busy.is_set = True
        try:
            yield
        finally:
            self._busy.is_set = False

    def _is_models_call(self) -> bool:
        with self._untracked():
            return locations.of_caller() is not None

    def _on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS or self._is_busy:
            return
        if event.startswith("tempfile."):
            self._made.append(f"{Path(os.fsdecode(arguments[0])).absolute()}{os.sep}")
        elif event == "open":
            if not arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
                self.file(arguments[0])
        elif event == "ctypes.dlopen":
            if isinstance(arguments[0], str) and not _is_installed(Path(arguments[0]).parent):
                self.file(arguments[0])
        elif event in ("os.listdir", "os.scandir"):
            # Imports list the manifest's folder, in which reports come and go. `find_spec` covers them.
            # So does `locations`, when the model's code asks the simulation whether there is a GPU.
            if (
                "importlib" not in sys._getframe(1).f_code.co_filename
                and locations.__file__ not in _callers()
            ):
                self.file(arguments[0] or ".", "folder")
        elif event in _SPAWNS:  # Libraries run `uname` and the like as they are imported.
            caller = next(filter(_is_outside_python, _callers()), "")
            is_ours = patterns.__file__ in _callers()  # It is given all that it reads.
            if not (is_ours or locations.is_torchs(caller) or _is_installed(Path(caller).parent)):
                self._note_gap(f"{caller or 'its code'} starts a program")
        elif self._is_models_call():
            self._note_gap(f"{next(filter(locations.is_users, _callers()), 'its code')} uses the network")

    def _watching(self, function: Any, note: Callable[..., None]) -> Any:
        @wraps(function)
        def watched(*arguments: Any, **options: Any) -> Any:
            if arguments and not self._is_busy and self._is_models_call():
                note(*arguments)
            return function(*arguments, **options)

        # `shutil` asks these sets what the system can do.
        for known in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if function in known:
                known.add(watched)
        return watched

    def _watch_sources(self) -> None:
        from_cache = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            path = Path(loader.path)
            self.file(path)
            if _is_installed(path.parent) or not locations.is_users(loader.path):
                return from_cache(loader, name)
            # A .pyc passes for fresh if its source keeps its size and the second of its last change.
            code = loader.source_to_code(path.read_bytes(), loader.path)
            self.files_named_by([code], path.parent)
            return code

        SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]


def _version(path: str) -> object:
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return stat.S_ISREG(status.st_mode) and (status.st_ino, status.st_size, status.st_ctime_ns)


def _callers() -> Iterator[str]:
    frame: FrameType | None = sys._getframe(3)
    while frame:
        yield frame.f_code.co_filename
        frame = frame.f_back


def _is_outside_python(file: str) -> bool:
    return locations.is_users(file) or locations.is_torchs(file)


@cache
def _is_installed(folder: Path) -> bool:
    """Whether an installer filled it, whose records are part of every key."""
    return any(part in ("site-packages", "dist-packages") for part in folder.parts) or any(
        map(folder.is_relative_to, _installers_folders())
    )


@cache
def _installers_folders() -> list[Path]:
    return [Path(entry) for entry in sys.path if entry and any(Path(entry).glob("*.dist-info"))]

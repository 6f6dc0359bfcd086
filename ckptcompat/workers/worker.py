"""The far side of a job: the process that runs it, and the server that forks such processes."""

import faulthandler
import importlib
import io
import json
import os
import pickle
import select
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from ckptcompat.core.errors import CheckpointError
from ckptcompat.core.options.declaration import spelled_by
from ckptcompat.workers import printing
from ckptcompat.workers.job_files import CALL, OUTPUT, PROGRESS, RESULT, STACK, STARTED, STATUS

_IDLE_SECONDS = 120
# What a branch's imports added to the environment and to `sys.path`. Its jobs do not import them again.
_added_variables: dict[str, str] = {}
_added_folders: list[str] = []


def work(folder: Path) -> NoReturn:
    """Do the job in a folder, as the caller's process would, and leave the result there."""
    status = 1
    try:
        output = os.open(folder / OUTPUT, os.O_WRONLY | os.O_APPEND)
        os.dup2(output, 1)
        os.dup2(output, 2)
        if isinstance(sys.stderr, io.TextIOWrapper):  # The caller reads UTF-8, whatever the code page.
            sys.stderr.reconfigure(encoding="utf-8", errors="backslashreplace")
        sys.stdout = sys.stderr
        printing.mark_rounds_in(output)
        directory, environment, sys.path[:], timeout, dtype, preload, call = pickle.loads(
            (folder / CALL).read_bytes()
        )
        os.chdir(directory)
        os.environ.clear()
        os.environ.update(environment | _added_variables)
        sys.path += _added_folders
        importlib.invalidate_caches()
        _import_all(preload)
        speller, function, arguments = pickle.loads(call)
        # Old models use deprecated APIs as a matter of course.
        warnings.simplefilter("ignore", FutureWarning)
        warnings.filterwarnings("ignore", r".*\bis deprecated", UserWarning)
        if dtype != "float32":
            torch = importlib.import_module("torch")
            torch.set_default_dtype(getattr(torch, dtype))
        with (folder / STACK).open("w") as stack:
            faulthandler.enable(stack, all_threads=False)
            if timeout is not None:
                faulthandler.dump_traceback_later(timeout, file=stack)
            _publish(folder / STARTED, os.getpid())
            try:
                with spelled_by(speller):
                    result = function(partial(_publish, folder / PROGRESS), *arguments)
            except CheckpointError as error:
                result = error
            _publish(folder / RESULT, result)
        status = 0
    except BaseException as error:
        _publish(folder / RESULT, RuntimeError(traceback.format_exception_only(error)[-1].strip()))
    finally:
        with suppress(Exception):
            sys.stderr.flush()
        os._exit(status)


def work_alone(folder: str) -> NoReturn:
    """In an interpreter of its own, which ends when the caller does."""

    def end_with_caller(lifeline: int) -> None:
        os.read(lifeline, 1)
        os._exit(1)

    threading.Thread(target=end_with_caller, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    work(Path(folder))


@contextmanager
def handing_on_changes() -> Iterator[None]:
    """The jobs that this process forks keep what the block adds to the environment and to `sys.path`."""
    variables, folders = dict(os.environ), list(sys.path)
    yield
    _added_variables.update(os.environ.items() - variables.items())
    _added_folders.extend(folder for folder in sys.path if folder not in folders)


def become_server(announce: Callable[[], object]) -> NoReturn:
    """Turn a job into a server."""
    faulthandler.cancel_dump_traceback_later()
    # If it were killed as a job, its own jobs would live on. It ends them, and itself, when stdin closes.
    os.setpgid(0, os.getpgid(os.getppid()))
    sys.stderr.flush()
    announce()
    serve()


def serve() -> NoReturn:
    """Take orders from stdin, one a line, until it closes."""
    # Asking CUDA itself whether there is a GPU would leave it unusable after a fork.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # The caller may ignore it, and then no status is kept.
    running: dict[str, int] = {}
    unread, last_busy = b"", time.monotonic()
    try:
        while time.monotonic() - last_busy < _IDLE_SECONDS:
            if select.select([0], [], [], 0.02 if running else 1)[0]:
                if not (received := os.read(0, 1 << 16)):
                    break
                *orders, unread = (unread + received).split(b"\n")
                for order, subjects in map(json.loads, orders):
                    _obey(order, subjects, running)
            if running:
                last_busy = time.monotonic()
                _reap(running)
    finally:
        for pid in running.values():
            _kill(pid)
        os._exit(0)


def _obey(order: str, subjects: list[str], running: dict[str, int]) -> None:
    if order == "import":
        _import_all(subjects)
    elif order == "start":
        running[subjects[0]] = _fork(Path(subjects[0]))
    elif subjects[0] in running:
        _kill(running[subjects[0]])


def _import_all(modules: list[str]) -> None:
    for name in modules:
        importlib.import_module(name)


def _fork(folder: Path) -> int:
    if not (pid := os.fork()):
        os.setpgid(0, 0)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        work(folder)
    with suppress(OSError):
        os.setpgid(pid, pid)  # Whichever of the two comes first.
    return pid


def _reap(running: dict[str, int]) -> None:
    for folder, pid in list(running.items()):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            _kill(running.pop(folder))  # What the model started.
            # The caller made the file. A new one would keep it from removing the folder.
            with suppress(OSError), Path(folder, STATUS).open("r+") as file:
                file.write(str(os.waitstatus_to_exitcode(status)))


def _kill(group: int) -> None:
    with suppress(OSError):
        os.killpg(group, signal.SIGKILL)


def _publish(path: Path, value: object) -> None:
    staged = path.with_suffix(".part")
    staged.write_bytes(pickle.dumps(value))
    staged.replace(path)

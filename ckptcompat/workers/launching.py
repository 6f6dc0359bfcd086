"""Starts and ends interpreters, and the server that forks them."""

from __future__ import annotations

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from ckptcompat.core.environment import outside_run

# On macOS the system's own libraries do not survive a fork.
CAN_FORK = sys.platform == "linux"

_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from ckptcompat.workers import worker; getattr(worker, sys.argv[2])(*sys.argv[3:])"
)

# Each pass frees a model's gradients and makes them anew. glibc would hand those pages back in between.
_REUSE_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(1 << 25)}

_lock = threading.Lock()
# By process id, since a fork of the caller must not use its parent's.
_servers: dict[int, Server] = {}


class Forker:
    """A process that forks another for each job. `status` gives its exit status, once it has ended."""

    def __init__(self, orders: IO[bytes], status: Callable[[], int | None]) -> None:
        self.orders, self.status = orders, status

    def send(self, order: str, *subjects: str) -> None:
        """Order it to "import" modules, or to "start" or "stop" the job in a folder."""
        # If it has gone, the job starts an interpreter of its own.
        with _lock, suppress(OSError, ValueError):
            self.orders.write(json.dumps([order, subjects]).encode() + b"\n")


class Server(Forker):
    """An interpreter that has imported what all jobs need."""

    def __init__(self) -> None:
        self.process, self.owner = interpreter("serve"), os.getpid()
        assert self.process.stdin is not None
        super().__init__(self.process.stdin, self.process.poll)
        _servers[self.owner] = self
        atexit.register(self._close)

    @classmethod
    def shared(cls) -> Server:
        with _lock:
            server = _servers.get(os.getpid())
            return server if server and server.status() is None else cls()

    def _close(self) -> None:
        self.orders.close()
        if self.owner == os.getpid() and self.status() is None:
            self.process.terminate()
            self.process.wait()


def warm_up(*modules: str) -> None:
    """Have the server import these now, once for all the jobs to come."""
    if CAN_FORK:
        Server.shared().send("import", *modules)


def interpreter(*arguments: str, output: IO[bytes] | None = None) -> subprocess.Popen[bytes]:
    """Runs a function of `worker`."""
    command = sys.executable, "-P", "-c", _BOOTSTRAP, json.dumps(list(map(str, sys.path))), *arguments
    with Path(output.name if output else os.devnull).open("ab") as sink:
        # In a session of its own: on Ctrl-C the caller ends it, along with what it started.
        return subprocess.Popen(
            command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=sink,
            stderr=sink,
            start_new_session=True,
            env=_REUSE_MEMORY | outside_run(),
        )


def end(process: subprocess.Popen[bytes]) -> None:
    """Kill a process that leads a session, and what it started."""
    with process, suppress(OSError):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)

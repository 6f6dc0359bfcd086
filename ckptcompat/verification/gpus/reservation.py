"""Gives each stage that runs on real GPUs some of its own. Nothing here imports torch.

A lock file stands for each GPU, so the threads of a zoo, Dask's workers and other runs all take turns.
"""

import getpass
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from ckptcompat.verification.gpu_variables import FULL_PRECISION, Environment, gpu_names, showing

_POLL_SECONDS = 0.05


@contextmanager
def reserved(
    indices: Sequence[int], found: int, *, are_named: bool, on_wait: Callable[[], object]
) -> Iterator[Environment]:
    """Wait for GPUs, of the `found` that torch sees. Gives the environment in which `indices` mean them.

    Unless they `are_named`, they count from 0 and any free ones will do.
    """
    names, wanted = gpu_names(found), set(indices)
    candidates = [names[index] for index in sorted(wanted)] if are_named else names
    while True:
        with ExitStack() as locks:
            held: list[str] = []
            for name in candidates:
                if len(held) < len(wanted) and _take(name, locks):
                    held.append(name)
            if len(held) == len(wanted):
                yield FULL_PRECISION | ({} if are_named else showing(held))
                return
        on_wait()  # With none held, so that two who each have a part cannot block each other.
        time.sleep(_POLL_SECONDS)


def _take(name: str, locks: ExitStack) -> bool:
    """Whether this GPU was free. Where nothing can be locked every one is, and they are merely shared."""
    from filelock import FileLock, Timeout

    with suppress(OSError, KeyError):  # The latter is for a user without a name.
        folder = Path(tempfile.gettempdir(), f"ckptcompat-gpus-{quote(getpass.getuser(), safe='')}")
        folder.mkdir(mode=0o700, exist_ok=True)
        # A soft lock would outlive a killed run.
        lock = FileLock(folder / quote(name, safe=""), blocking=False, fallback_to_soft=False)
        try:
            locks.enter_context(lock)
        except Timeout:
            return False
    return True

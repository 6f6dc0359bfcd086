"""Fetches a checkpoint into a cache."""

import os
import sys

from ckptcompat.pipeline.downloads import web
from ckptcompat.pipeline.downloads.transfer import Download, Failure, Fetched, Watcher

__all__ = ["Download", "Fetched", "cached_copy", "fetch", "fetch_here"]


def cached_copy(download: Download) -> Fetched | None:
    """The cached file, if it can be used without asking the server."""
    return None if download.address.startswith("hf://") else web.cached_copy(download)


def fetch(_publish: object, download: Download) -> Fetched:
    """A job for a process of its own, which can be ended at any time, and whose settings it changes."""
    if download.address.startswith("hf://"):
        os.environ.setdefault("HF_HUB_DOWNLOAD_TIMEOUT", str(max(round(download.timeout), 1)))
        # It reads its settings once, on import. With an old torch, this job's server has imported it.
        for module in [name for name in sys.modules if name.partition(".")[0] == "huggingface_hub"]:
            del sys.modules[module]
    return fetch_here(download)


def fetch_here(download: Download, watcher: Watcher = lambda *_: None) -> Fetched:
    """Fetch in the caller's process, and leave that as it was."""

    def watch(name: str, done: int, total: int | None) -> None:
        try:
            watcher(name, done, total)
        except Exception as error:
            raise _CalledOff(error) from None

    try:
        if not download.address.startswith("hf://"):
            return web.fetch(download, watch)
        from ckptcompat.pipeline.downloads import hub

        return hub.fetch(download, watch)
    except Failure as failure:
        return Fetched(trouble=str(failure), next_step=failure.next_step)
    except OSError as error:
        trouble = f"cannot write to the cache {download.cache}: {error.strerror or error}"
        return Fetched(
            trouble=trouble, next_step="Make room there, or set CKPTCOMPAT_CACHE to another folder."
        )
    except _CalledOff as carrier:
        (raised,) = carrier.args
    raise raised


class _CalledOff(BaseException):
    """Carries what the watcher raised past the code that would take it for the server's fault."""

"""Fetches a checkpoint into a cache. This runs in a process of its own, which can be ended at any time."""

import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from ckptcompat.core.text import describe_exception
from ckptcompat.files.digests import digest, file_digest
from ckptcompat.formats.multi.huggingface import STANDARD_FILES, shard_names
from ckptcompat.pipeline.downloads.addresses import HubFile, hub_readings

FORMAT = 1

# The pause before each further attempt.
_PAUSES = 0.5, 2.0
# The longest that a server's Retry-After can make one.
_LONGEST_PAUSE = 60.0
_TRANSIENT_STATUSES = 408, 425, 429, 500, 502, 503, 504


@dataclass(frozen=True)
class Download:
    address: str
    sha256: str | None
    cache: Path
    is_offline: bool
    # How long the server may stay silent.
    timeout: float


@dataclass
class Fetched:
    path: str = ""
    # Why there is no path; or, with one, why the copy could not be compared with the server's.
    trouble: str = ""
    # The commit of a repository on the hub.
    revision: str | None = None


class _Failure(Exception):
    def __init__(self, reason: str, is_transient: bool = False, retry_after: float = 0) -> None:
        super().__init__(reason)
        self.is_transient, self.retry_after = is_transient, retry_after


class _Refused(_Failure):
    """The server has answered, and will not serve this URL."""


def cached_copy(download: Download) -> Fetched | None:
    """The cached file, if it can be used without asking the server."""
    if download.address.startswith("hf://") or not (download.sha256 or download.is_offline):
        return None
    path = _cache_path(download)
    is_whole = path.is_file() and all((path.parent / name).is_file() for name in shard_names(path))
    if is_whole and (download.is_offline or file_digest(path) == download.sha256):
        return Fetched(str(path))
    return Fetched(trouble="it is not in the cache, and this run is offline") if download.is_offline else None


def fetch(_publish: object, download: Download) -> Fetched:
    try:
        return _from_hub(download) if download.address.startswith("hf://") else _from_url(download)
    except _Failure as failure:
        return Fetched(trouble=str(failure))
    except OSError as error:
        return Fetched(trouble=f"cannot write to the cache {download.cache}: {error.strerror or error}")


def _cache_path(download: Download) -> Path:
    name = PurePosixPath(unquote(urlsplit(download.address).path)).name
    name = "".join(c if c.isalnum() or c in "-_." else "_" for c in name)[-60:].lstrip(".") or "checkpoint"
    return download.cache / f"downloads-{FORMAT}" / digest((download.address, download.sha256))[:32] / name


def _from_url(download: Download) -> Fetched:
    from filelock import FileLock

    path = _cache_path(download)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.parent / ".lock"):  # Several models may share one file.
        if fetched := cached_copy(download):
            return fetched
        troubles = [_refresh(download.address, path, download.timeout, is_stale=bool(download.sha256))]
        for name in shard_names(path):
            if name != Path(name).name or name.startswith(".") or name == path.name:
                raise _Failure(f"its index names the shard {name!r}, which does not lie beside it")
            troubles.append(_refresh_shard(download, path.parent / name))
    return Fetched(str(path), next(filter(None, troubles), ""))


def _refresh_shard(index: Download, path: Path) -> str:
    """The index's query may sign the whole folder or choose its version, or hold for the index alone."""
    url = urljoin(index.address, quote(path.name))
    if query := urlsplit(index.address).query:
        with suppress(_Refused):
            return _refresh(f"{url}?{query}", path, index.timeout)
    return _refresh(url, path, index.timeout)


def _refresh(url: str, path: Path, timeout: float, is_stale: bool = False) -> str:
    """Bring the copy up to date. If there is one and the server is out of reach, say so and keep it."""
    is_usable = path.is_file() and not is_stale
    for pause in (*_PAUSES, None):
        try:
            _request(url, path, timeout, is_usable)
            return ""
        except _Failure as failure:
            if not failure.is_transient:
                raise
            reason = f"{failure}, in {len(_PAUSES) + 1} attempts"
            if pause:
                time.sleep(min(max(pause, failure.retry_after), _LONGEST_PAUSE))
    if not is_usable:
        raise _Failure(reason)
    return reason


def _request(url: str, path: Path, timeout: float, is_usable: bool) -> None:
    import requests

    note, staged = path.with_name(f".{path.name}.json"), path.with_name(".partial")
    headers = {"Accept-Encoding": "identity"}
    with suppress(LookupError, OSError, TypeError, ValueError):
        known = json.loads(note.read_bytes())
        # Only an ETag will do: Last-Modified stays the same within a second, and goes back with a rollback.
        if is_usable and known["etag"] and known["sha256"] == file_digest(path):
            headers["If-None-Match"] = known["etag"]
    with _as_failure(timeout), requests.get(url, headers=headers, stream=True, timeout=timeout) as response:
        if response.status_code == 304 and "If-None-Match" in headers:
            return
        if response.status_code != 200:
            reason = f"the server answered {response.status_code} {response.reason}"
            if response.status_code not in _TRANSIENT_STATUSES:
                raise _Refused(reason)
            raise _Failure(reason, True, _seconds(response.headers.get("Retry-After", "")))
        response.raw.enforce_content_length = True  # The default only from urllib3 2.
        # A transfer that ends with its connection may have been cut, so the next run fetches it again.
        has_end = response.raw.chunked or response.raw.length_remaining is not None
        etag = response.headers.get("ETag") if has_end else None
        try:
            with staged.open("wb") as file:
                file.writelines(response.iter_content(1 << 20))
            with staged.open("rb") as file:
                if file.read(512).lstrip().lower().startswith((b"<!doctype html", b"<html")):
                    raise _Failure("the server sent a web page, such as a login or an error page")
            found = file_digest(staged)
            if found != file_digest(path):  # Another model may be reading it.
                staged.replace(path)
            note.write_text(json.dumps({"etag": etag, "sha256": found}))
        finally:
            staged.unlink(missing_ok=True)


def _seconds(retry_after: str) -> float:
    """The header holds seconds or a date. One that is missing or malformed asks for no pause."""
    from requests.adapters import Retry

    with suppress(Exception):
        return Retry().parse_retry_after(retry_after)
    return 0


@contextmanager
def _as_failure(timeout: float) -> Iterator[None]:
    """Reword the errors of requests, which quote the URL's query."""
    from requests import exceptions

    try:
        yield
    except exceptions.SSLError:
        raise _Failure("the server's TLS certificate or handshake was refused") from None
    except (exceptions.Timeout, exceptions.ConnectionError) as error:
        is_late = isinstance(error, exceptions.Timeout) or "timed out" in str(error)
        reason = f"the server was silent for {timeout:g} s" if is_late else "the connection failed"
        raise _Failure(reason, is_transient=True) from None
    except exceptions.ChunkedEncodingError:
        raise _Failure("the transfer broke off", is_transient=True) from None
    except exceptions.RequestException as error:
        raise _Failure(f"the request failed ({type(error).__name__})") from None


def _from_hub(download: Download) -> Fetched:
    """Download with huggingface_hub, which keeps its own cache, token and retries."""
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    if download.is_offline:  # `local_files_only` alone still lets it make requests of its own.
        os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.setdefault("HF_HUB_DOWNLOAD_TIMEOUT", str(max(round(download.timeout), 1)))
    # It reads these once, on import. With an old torch, the server that forked this job has imported it.
    for module in [name for name in sys.modules if name.partition(".")[0] == "huggingface_hub"]:
        del sys.modules[module]
    failures = []
    for reading in hub_readings(download.address):
        try:
            return _from_repository(reading, download)
        except _Failure as failure:
            failures.append(failure)
    raise failures[0]


def _from_repository(wanted: HubFile, download: Download) -> Fetched:
    from huggingface_hub import errors, hf_hub_download

    options: dict[str, Any] = {"local_files_only": download.is_offline, "etag_timeout": download.timeout}

    def get(name: str, revision: str | None) -> Path:
        return Path(
            hf_hub_download(wanted.repository, name, repo_type=wanted.kind, revision=revision, **options)
        )

    names = [wanted.file] if wanted.file else STANDARD_FILES
    for name in names:
        try:
            path = get(name, wanted.revision)
            # The cache's folder is named after the commit, and the shards must come from the same one.
            commit = path.parents[name.count("/")].name
            for shard in shard_names(path):
                get(str(PurePosixPath(name).parent / shard), commit)
            return Fetched(str(path), revision=commit)
        except errors.LocalEntryNotFoundError:
            reason = "this run is offline" if download.is_offline else "the hub did not serve it"
            failure = f"it is not in the cache, and {reason}"
            if not download.is_offline:
                break
        except errors.EntryNotFoundError:
            failure = f"the repository lacks {' or '.join(names)}, or one of its shards"
        except Exception as error:
            raise _Failure(describe_exception(error)) from None
    raise _Failure(failure)

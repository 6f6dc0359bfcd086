"""Fetches a URL, and the files that belong with it, into a folder of the cache."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from urllib.parse import quote, unquote, urljoin, urlsplit

from ckptcompat.core.text import shown
from ckptcompat.files.digests import digest, file_digest
from ckptcompat.formats.multi.huggingface import ADAPTER_CONFIG, ADAPTER_FILES, shard_names
from ckptcompat.pipeline.downloads.cache import URLS
from ckptcompat.pipeline.downloads.transfer import (
    TRANSIENT_STATUSES,
    Download,
    Failure,
    Fetched,
    OutOfReach,
    Refused,
    Watcher,
    patiently,
    retry_after,
)

# Lies in a folder from when one of its files is replaced until the server has confirmed them all.
_MIXED = ".mixed"


def cached_copy(download: Download) -> Fetched | None:
    if not (download.sha256 or download.is_offline):
        return None
    path = _cache_path(download)
    is_whole = path.is_file() and _has_all(path, _others(download, path))
    if is_whole and (download.is_offline or file_digest(path) == download.sha256):
        return Fetched(str(path), folder=_folder(download))
    return Fetched(trouble="it is not in the cache, and this run is offline") if download.is_offline else None


def fetch(download: Download, watcher: Watcher) -> Fetched:
    if not download.is_adapter:
        return _fetch_file(download, watcher)
    parts = urlsplit(download.address)
    failures: list[Failure] = []
    for name in ADAPTER_FILES:
        address = parts._replace(path=f"{parts.path.rstrip('/')}/{name}").geturl()
        try:
            return _fetch_file(replace(download, address=address), watcher)
        except OutOfReach as failure:
            failures.append(failure)
        except Refused as failure:
            next_step = f"Name the folder that holds {ADAPTER_CONFIG} and {' or '.join(ADAPTER_FILES)}."
            failures.append(Refused(str(failure), next_step))
    raise failures[0]


def _fetch_file(download: Download, watcher: Watcher) -> Fetched:
    from filelock import FileLock

    path = _cache_path(download)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.parent / ".lock"):  # Several models may share one file.
        if fetched := cached_copy(download):
            return fetched
        troubles = [_refresh(download, download.address, path, watcher, is_stale=bool(download.sha256))]
        for name in (others := _others(download, path)):
            if name != Path(name).name or name.startswith(".") or name == path.name:
                cause = f"its index names the shard {name!r}, which does not lie beside it"
                raise Failure(cause, "Download the files yourself, and name the index's path.")
            troubles.append(_refresh_other(download, path.parent / name, watcher))
        if (trouble := next(filter(None, troubles), "")) and not _has_all(path, others):
            raise OutOfReach(f"{trouble}, and the cache may hold parts of two versions")
        (path.parent / _MIXED).unlink(missing_ok=True)
    return Fetched(str(path), trouble, folder=_folder(download))


def _cache_path(download: Download) -> Path:
    name = PurePosixPath(unquote(urlsplit(download.address).path)).name
    name = "".join(c if c.isalnum() or c in "-_." else "_" for c in name)[-60:].lstrip(".") or "checkpoint"
    key = download.address, download.sha256, *["adapter"] * download.is_adapter
    return download.cache / URLS / digest(key)[:32] / name


def _folder(download: Download) -> str:
    return urljoin(shown(download.address), ".").rstrip("/")


def _others(download: Download, path: Path) -> list[str]:
    return [ADAPTER_CONFIG] if download.is_adapter else shard_names(path)


def _has_all(path: Path, others: list[str]) -> bool:
    is_mixed = bool(others) and (path.parent / _MIXED).exists()
    return not is_mixed and all((path.parent / name).is_file() for name in others)


def _refresh_other(first: Download, path: Path, watcher: Watcher) -> str:
    """The first file's query may sign the whole folder or choose its version, or hold for that file alone."""
    url = urljoin(first.address, quote(path.name))
    if query := urlsplit(first.address).query:
        with suppress(Refused):
            return _refresh(first, f"{url}?{query}", path, watcher)
    try:
        return _refresh(first, url, path, watcher)
    except Refused as failure:
        raise Refused(f"{failure} for {path.name}", "That file has to lie beside this one.") from None


def _refresh(download: Download, url: str, path: Path, watcher: Watcher, is_stale: bool = False) -> str:
    """Bring the copy up to date. If there is one and the server is out of reach, say so and keep it."""
    is_usable = path.is_file() and not is_stale
    try:
        patiently(lambda: _request(url, path, download.timeout, is_usable, watcher))
    except OutOfReach as failure:
        if not is_usable:
            raise
        return str(failure)
    return ""


def _request(url: str, path: Path, timeout: float, is_usable: bool, watcher: Watcher) -> None:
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
            if response.status_code in TRANSIENT_STATUSES:
                raise OutOfReach(reason, retry_after(response.headers.get("Retry-After", "")))
            if response.status_code in (401, 403):
                raise Refused(reason, "Renew a signed address, or put your password into ~/.netrc.")
            raise Refused(reason, "Check the address.")
        response.raw.enforce_content_length = True  # The default only from urllib3 2.
        # A transfer that ends with its connection may have been cut, so the next run fetches it again.
        has_end = response.raw.chunked or response.raw.length_remaining is not None
        etag, size = response.headers.get("ETag") if has_end else None, response.raw.length_remaining
        try:
            with staged.open("wb") as file:
                for chunk in response.iter_content(1 << 20):
                    file.write(chunk)
                    watcher(path.name, file.tell(), size and max(size, file.tell()))
            with staged.open("rb") as file:
                if file.read(512).lstrip().lower().startswith((b"<!doctype html", b"<html")):
                    cause = "the server sent a web page, such as a login or an error page"
                    raise Failure(cause, "Give the address of the file itself, as its download link has it.")
            found = file_digest(staged)
            if found != file_digest(path):  # Another model may be reading it.
                path.with_name(_MIXED).touch()
                staged.replace(path)
            note.write_text(json.dumps({"etag": etag, "sha256": found}))
        finally:
            staged.unlink(missing_ok=True)


@contextmanager
def _as_failure(timeout: float) -> Iterator[None]:
    """Reword the errors of requests, which quote the URL's query."""
    from requests import exceptions

    try:
        yield
    except exceptions.SSLError:
        next_step = "If your own authority signed it, set REQUESTS_CA_BUNDLE to that one's certificate."
        raise Failure("the server's TLS certificate or handshake was refused", next_step) from None
    except (exceptions.Timeout, exceptions.ConnectionError) as error:
        is_late = isinstance(error, exceptions.Timeout) or "timed out" in str(error)
        reason = f"the server was silent for {timeout:g} s" if is_late else "the connection failed"
        raise OutOfReach(reason) from None
    except exceptions.ChunkedEncodingError:
        raise OutOfReach("the transfer broke off") from None
    except (exceptions.RequestException, ValueError) as error:
        raise Failure(f"the request failed ({type(error).__name__})", "Check the address.") from None

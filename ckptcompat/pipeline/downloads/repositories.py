"""One commit of a repository, on the hub or in its cache. huggingface_hub keeps that cache and the token."""

import importlib
import inspect
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

from ckptcompat.core.errors import WriteError
from ckptcompat.files import atomic
from ckptcompat.files.digests import digest
from ckptcompat.pipeline.downloads.addresses import HubFile
from ckptcompat.pipeline.downloads.cache import LISTINGS
from ckptcompat.pipeline.downloads.transfer import (
    TRANSIENT_STATUSES,
    Download,
    Failure,
    OutOfReach,
    Refused,
    Watcher,
    patiently,
    retry_after,
)

_COMMIT = re.compile(r"[0-9a-f]{40}")


class Repository(ABC):
    def __init__(self, wanted: HubFile, download: Download) -> None:
        self.wanted, self.download = wanted, download
        self.commit: str | None = None
        # Every file of that commit, if they are known.
        self.names: list[str] | None = None

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def get(self, name: str) -> Path: ...

    @abstractmethod
    def lacks(self, what: str) -> Failure: ...

    @property
    def _listing(self) -> Path:
        """Where `names` is kept, so that an address means the same without the hub."""
        key = digest((self.wanted.kind, self.wanted.repository, self.commit))[:32]
        return self.download.cache / LISTINGS / f"{key}.json"


class CachedRepository(Repository):
    """The commit to which the revision last led. It makes no request."""

    def __init__(self, wanted: HubFile, download: Download) -> None:
        from huggingface_hub import constants

        super().__init__(wanted, download)
        self._folder = Path(constants.HF_HUB_CACHE, f"{wanted.kind}s--{wanted.repository.replace('/', '--')}")
        revision = wanted.revision or "main"
        with suppress(OSError, ValueError):
            is_commit = _COMMIT.fullmatch(revision)
            self.commit = revision if is_commit else (self._folder / "refs" / revision).read_text().strip()
            if isinstance(names := json.loads(self._listing.read_bytes()), list):
                self.names = list(map(str, names))

    def has(self, name: str) -> bool:
        return self._path(name) is not None or name in (self.names or ())

    def get(self, name: str) -> Path:
        if not (path := self._path(name)):
            raise self.lacks(name)
        return path

    def lacks(self, what: str) -> Failure:
        cause = "it is not in the cache, and this run is offline"
        return Failure(
            cause, f"The cache lacks {what}. Run this once with the network, without HF_HUB_OFFLINE."
        )

    def _path(self, name: str) -> Path | None:
        with suppress(OSError, ValueError):
            if self.commit and (path := self._folder / "snapshots" / self.commit / name).is_file():
                return path.absolute()
        return None


class RemoteRepository(Repository):
    def __init__(self, wanted: HubFile, download: Download, watcher: Watcher) -> None:
        from huggingface_hub import HfApi, constants

        super().__init__(wanted, download)
        self._watcher, self._has_followed = watcher, False
        # As in huggingface_hub, the user's variable comes first.
        is_set = constants.HF_HUB_ETAG_TIMEOUT != constants.DEFAULT_ETAG_TIMEOUT
        self._timeout = constants.HF_HUB_ETAG_TIMEOUT if is_set else download.timeout
        options: dict[str, Any] = {"repo_type": wanted.kind, "revision": wanted.revision}
        try:
            info = self._ask(partial(HfApi().repo_info, wanted.repository, timeout=self._timeout, **options))
        except OutOfReach:
            raise
        except Failure:  # A mirror may serve only files. Any other reason shows with the first of them.
            return
        if info.sha and info.siblings is not None:
            self.commit, self.names = info.sha, [sibling.rfilename for sibling in info.siblings]
            with suppress(WriteError):  # The hub's own cache is enough for most addresses.
                if not self._listing.exists():
                    atomic.write_text(self._listing, json.dumps(self.names), overwrite=True)

    def has(self, name: str) -> bool:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        if self.names is not None:
            # The hub cuts a very long list short, so it does not decide against the file that was named.
            is_folder = any(other.startswith(f"{name}/") for other in self.names)
            if name in self.names or name != self.wanted.file or is_folder:
                return name in self.names
        revision = self.commit or self.wanted.revision
        url = hf_hub_url(self.wanted.repository, name, repo_type=self.wanted.kind, revision=revision)
        try:
            found = self._ask(partial(get_hf_file_metadata, url, timeout=self._timeout))
        except _NoSuchFile:
            return False
        self.commit = self.commit or found.commit_hash
        return True

    def get(self, name: str) -> Path:
        try:
            # Asked by its name, the cache learns where the revision leads, for a later run that is offline.
            if not self._has_followed:
                self._has_followed, path = True, self._download(name, self.wanted.revision)
                # The folder is named after the commit. It is another if the cache stood in, or after a push.
                if path.parents[name.count("/")].name == self.commit:
                    return path
            return self._download(name, self.commit)
        except _NoSuchFile:
            raise self.lacks(name) from None

    def lacks(self, what: str) -> Failure:
        next_step = "Check the repository's name and revision, and name the file that you want."
        return Refused(f"the hub did not serve {what}", next_step)

    def _download(self, name: str, revision: str | None) -> Path:
        from huggingface_hub import hf_hub_download

        options: dict[str, Any] = {"repo_type": self.wanted.kind, "revision": revision}
        with _as_failure(), _bars_replaced(partial(self._watcher, name)) as bars:
            options |= bars | {"etag_timeout": self._timeout}
            return Path(hf_hub_download(self.wanted.repository, name, **options)).absolute()

    def _ask(self, request: Callable[[], Any]) -> Any:
        def attempt() -> Any:
            with _as_failure():
                return request()

        return patiently(attempt)


class _NoSuchFile(Refused):
    pass


@contextmanager
def _as_failure() -> Iterator[None]:
    """Reword the errors of huggingface_hub, which quote signed URLs and the endpoint's password."""
    from huggingface_hub import errors

    try:
        yield
    except Exception as raised:
        is_wrapped = isinstance(raised, errors.LocalEntryNotFoundError) and raised.__cause__
        raise _reworded(raised.__cause__ if is_wrapped else raised) from None


def _reworded(error: Any) -> Failure:
    from huggingface_hub import constants, errors

    log_in = "log in with `hf auth login`, or set HF_TOKEN."
    if isinstance(error, errors.GatedRepoError):
        return Failure("the repository is gated", f"Ask for access on its page, and {log_in}")
    if isinstance(error, errors.RepositoryNotFoundError):
        return Failure("the hub shows no such repository", f"Check the name. If it is private, {log_in}")
    if isinstance(error, errors.RevisionNotFoundError):
        return Refused("the repository has no such revision", "Give a branch, a tag or a commit after the @.")
    if isinstance(error, errors.HFValidationError):
        return Refused("this is no name that a repository can have", "Check the address.")
    if status := getattr(response := getattr(error, "response", None), "status_code", None):
        assert response is not None
        phrase = next((known.phrase for known in HTTPStatus if known == status), "")
        reason = f"the hub answered {status} {phrase}".strip()
        if status in TRANSIENT_STATUSES:
            return OutOfReach(reason, retry_after(response.headers.get("Retry-After", "")))
        if status == HTTPStatus.NOT_FOUND:
            return _NoSuchFile(reason)
        return Failure(reason, f"Check the address. If the repository is private, {log_in}")
    # Its releases use different HTTP libraries, whose errors have no common base.
    kinds = " ".join(kind.__name__ for kind in type(error).__mro__)
    if "Timeout" in kinds:
        return OutOfReach("the hub was silent for too long")
    if re.search("Connect|Network|Protocol|Proxy|ChunkedEncoding", kinds):
        return OutOfReach("the connection to the hub failed")
    if isinstance(error, OSError) and error.strerror:
        cause = f"cannot write to the cache {constants.HF_HUB_CACHE}: {error.strerror}"
        return Failure(cause, "Make room there, or set HF_HUB_CACHE to another folder.")
    next_step = "Check HF_ENDPOINT, the address and any proxy, and try again."
    return Failure(f"the download failed ({type(error).__name__})", next_step)


@contextmanager
def _bars_replaced(show: Callable[[int, int | None], object]) -> Iterator[dict[str, Any]]:
    """The options with which huggingface_hub tells `show` its progress. An old one is only silenced."""
    from huggingface_hub import constants, hf_hub_download

    utils = importlib.import_module("huggingface_hub.utils")
    if "tqdm_class" in inspect.signature(hf_hub_download).parameters:
        yield {"tqdm_class": type("Bar", (_Bar,), {"show": staticmethod(show)})}
    elif utils.are_progress_bars_disabled() or constants.HF_HUB_DISABLE_PROGRESS_BARS is False:
        yield {}
    else:
        utils.disable_progress_bars()
        try:
            yield {}
        finally:
            utils.enable_progress_bars()


class _Bar:
    """Stands in for tqdm."""

    show: Callable[[int, int | None], object]

    def __init__(self, *_: Any, total: int | None = None, initial: int = 0, **__: Any) -> None:
        self.total, self.n = total, initial

    def update(self, more: int = 1) -> None:
        self.n += more
        self.show(self.n, self.total)

    def update_transfer(self, _more: int = 1) -> None:
        """Without this, Xet would make a second bar, for the bytes on the wire."""

    def __enter__(self) -> "_Bar":
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __getattr__(self, _name: str) -> Callable[..., None]:
        return lambda *_, **__: None

"""Turns an address that a call was given into a local file, or into the error that says why not."""

import importlib.util
import os
import sys
import warnings
from pathlib import Path
from types import FrameType

from ckptcompat.core.errors import CachedCopyWarning, UnreadableError, UsageError
from ckptcompat.core.text import is_remote, shown
from ckptcompat.files.inputs import LocalCopy
from ckptcompat.formats.output.write import Progress
from ckptcompat.pipeline.downloads.addresses import check_address, hub_address_of_page
from ckptcompat.pipeline.downloads.cache import cache_folder
from ckptcompat.pipeline.downloads.fetching import Download, fetch_here
from ckptcompat.pipeline.downloads.watching import watcher_for

# How long a server may stay silent, in seconds.
_TIMEOUT = 30.0


def local_copy(address: str, progress: Progress | None, is_adapter: bool, warns: bool) -> LocalCopy:
    _check(address)
    download = Download(address, None, cache_folder(), False, _TIMEOUT, is_adapter)
    fetched, name = fetch_here(download, watcher_for(progress)), shown(address)
    if not fetched.path:
        raise UnreadableError(f"cannot download it: {fetched.trouble}", fetched.next_step, file=name)
    copy = LocalCopy(fetched.path)
    copy.address, copy.folder, copy.folder_name = name, fetched.folder, fetched.folder_name
    copy.revision = fetched.revision
    copy.doubt = (
        fetched.trouble and f"used the cached copy of {name}, which may be out of date: {fetched.trouble}"
    )
    if copy.doubt and warns:
        warnings.warn(copy.doubt, CachedCopyWarning, stacklevel=_callers_level())
    return copy


def _check(address: str) -> None:
    if not is_remote(address):
        scheme, _, rest = address.partition(":")
        whole = shown(f"{scheme}:/{rest}".replace(os.sep, "/"))
        next_step = "Give it as text, with two slashes. A Path drops one."
        raise UsageError("this address has lost a slash", next_step, file=whole)
    check_address(address)
    if meant := hub_address_of_page(address):
        raise UsageError("this is a web page, and no file", f"Write it as {meant}", file=shown(address))
    if address.startswith("hf://") and importlib.util.find_spec("huggingface_hub") is None:
        cause = "an hf:// address needs the package huggingface_hub, which is not installed"
        raise UsageError(cause, "Install it: pip install 'ckptcompat[hub]'", file=shown(address))


def _callers_level() -> int:
    """The `stacklevel`, for this module, of the code that called the library."""
    frame: FrameType | None = sys._getframe(1)
    level, ours = 1, (f"{Path(__file__).parents[2]}{os.sep}", sys.modules["contextlib"].__file__ or "?")
    while frame and frame.f_code.co_filename.startswith(ours):
        frame, level = frame.f_back, level + 1
    return level

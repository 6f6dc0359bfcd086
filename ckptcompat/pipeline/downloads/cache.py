"""Where downloads, and a zoo's results, are kept."""

import os
import re
from pathlib import Path

from ckptcompat.core.errors import UsageError
from ckptcompat.core.options import spell

# The subfolders, each with the number of its format.
URLS, LISTINGS = "downloads-1", "hub-listings-1"
# Within the cache of huggingface_hub, wherever that is.
_OF_THE_HUB = re.compile(r"/(model|dataset|space|kernel)s--[^/]+/(snapshots|blobs|refs)/")


def cache_folder(given: Path | None = None) -> Path:
    if chosen := given or os.environ.get("CKPTCOMPAT_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ckptcompat").absolute()


def spare_cache(output: Path) -> None:
    """Refuse an output that a later run would take for the server's file."""
    place = Path(os.path.realpath(output.parent), output.name)
    if place.is_relative_to(os.path.realpath(cache_folder() / URLS)) or _OF_THE_HUB.search(place.as_posix()):
        next_step = f"Name another output with {spell('destination')}."
        raise UsageError("the output would lie in the cache of downloads", next_step, file=str(output))

"""Where downloads, and a zoo's results, are kept."""

import os
from pathlib import Path


def cache_folder(given: Path | None = None) -> Path:
    if chosen := given or os.environ.get("CKPTCOMPAT_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ckptcompat").absolute()

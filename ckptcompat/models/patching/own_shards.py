"""`torch.load` of a rank's own file, which wants that rank's shards as they are, and not the whole.

Only torch can tie a DTensor to the live process groups. So its restricted loader reads such a file.
"""

import argparse
import os
import pickle
import sys
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ckptcompat.core import limits
from ckptcompat.models.load import installed_release

# What DeepSpeed saves besides tensors. Each is its fields and nothing else.
_DEEPSPEED = {
    "deepspeed.runtime.fp16.loss_scaler": "LossScaler DynamicLossScaler LossScaleConfig LossScaleProfile",
    "deepspeed.runtime.zero.config": "ZeroStageEnum",
    "deepspeed.utils.tensor_fragment": "fragment_address",
}
# Before it, a file could have the restricted loader run code.
_SAFE_RELEASE = 2, 6


def read(
    load: Callable[..., Any], caller: str, /, f: Any, map_location: Any = None, *_: Any, **options: Any
) -> Any:
    """The file's contents, or None if it is not such a file, or holds objects that torch will not make."""
    if installed_release().release < _SAFE_RELEASE or not (index := _index_of(f)):
        return None
    if not (caller.startswith("deepspeed.") or (b"torch.distributed." in index and b"DTensor" in index)):
        return None
    allowed = torch.serialization.get_safe_globals()
    start = f.tell() if hasattr(f, "read") else None
    more = [
        kind for kind in _plain_classes() if kind not in allowed
    ]  # Leaving the block takes them off again.
    with torch.serialization.safe_globals(more), suppress(pickle.UnpicklingError):
        return load(f, map_location, weights_only=True, mmap=options.get("mmap"))
    if start is not None:
        f.seek(start)
    return None


def _plain_classes() -> list[Any]:
    listed = ((sys.modules.get(home), name) for home, names in _DEEPSPEED.items() for name in names.split())
    return [argparse.Namespace, *(getattr(home, name) for home, name in listed if hasattr(home, name))]


def _index_of(f: Any) -> bytes:
    """The pickle of a zip that torch saved."""
    if isinstance(f, str | os.PathLike) and not Path(f).is_file():  # A pipe can be opened only once.
        return b""
    try:
        start = f.tell() if hasattr(f, "read") else None
        try:
            with zipfile.ZipFile(f) as archive:
                (record,) = (x for x in archive.infolist() if x.filename.partition("/")[2] == "data.pkl")
                is_torchs = (
                    record.compress_type == zipfile.ZIP_STORED and record.file_size <= limits.PICKLE_BYTES
                )
                return archive.read(record) if is_torchs else b""
        finally:
            if start is not None:
                f.seek(start)
    except Exception:  # Our own reader says what is wrong with it.
        return b""

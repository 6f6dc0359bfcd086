"""Puts each storage where `torch.load` would, or on the CPU if that device is absent."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.serialization import default_restore_location

from ckptcompat.core.errors import UsageError
from ckptcompat.core.reports import Change
from ckptcompat.engine import steps

MapLocation = str | bytes | torch.device | Mapping[str, Any] | Callable[[Any, str], Any] | None


class Placer:
    def __init__(self, map_location: MapLocation) -> None:
        self._map, self._absent = map_location, dict[str, None]()
        if isinstance(map_location, Mapping):
            self._map = {saved: _tag(wanted) for saved, wanted in map_location.items()}
        elif map_location is not None and not callable(map_location):
            self._map = _tag(map_location)

    def __call__(self, storage: torch.UntypedStorage, tag: str) -> torch.UntypedStorage:
        if callable(self._map):
            if (placed := self._map(storage, tag)) is not None:
                return placed._untyped_storage if isinstance(placed, torch.TypedStorage) else placed
        elif self._map is not None:
            tag = self._map.get(tag, tag) if isinstance(self._map, Mapping) else str(self._map)
        if tag.partition(":")[0] == "cpu":
            return storage
        if tag == "meta" or _is_present(tag):
            return default_restore_location(storage, tag)  # type: ignore[no-any-return]
        self._absent[tag[:40]] = None
        return storage

    def changes(self) -> list[Change]:
        message = (
            f"put the tensors for {', '.join([*self._absent][:8])} on the CPU, since there is no such device"
        )
        return [steps.DEVICE.change(message)] if self._absent else []


def _tag(device: Any) -> str:
    tag = device.decode(errors="replace") if isinstance(device, bytes) else device
    try:
        return str(torch.device(tag if isinstance(tag, str | torch.device) else ""))
    except RuntimeError:
        cause = f"map_location names no device: {device!r}"
        raise UsageError(
            cause, "Give a device such as 'cpu' or 'cuda:0', a dict of them, or a function."
        ) from None


def _is_present(tag: str) -> bool:
    try:
        device = torch.device(tag)
    except RuntimeError:  # A vendor's, whose plug-in is not loaded.
        return False
    backend: Any = vars(torch).get(device.type)
    return (
        hasattr(backend, "device_count")
        and backend.is_available()
        and (device.index or 0) < backend.device_count()
    )

"""Keeps the bytes behind thin views, such as a matrix's columns, which each reach over all the others."""

import threading
import weakref
from collections.abc import Callable

from ckptcompat.core.tree import Storage

# Two, whatever their size, since a comparison reads two storages by turns. More only while they are small.
_ALWAYS_KEPT, _MOST_BYTES, _MOST_KEPT = 2, 64 << 20, 256

_Key = tuple[weakref.ref[Storage], int, int]
# The least recently used comes first. Each goes when its storage does.
_held: dict[_Key, bytearray] = {}
_lock = threading.RLock()


def held(storage: Storage, start: int, length: int, read: Callable[[int, int], bytearray]) -> memoryview:
    """A range of the storage, out of a somewhat larger one that neighbouring views ask for too."""
    step = 1 << max(length.bit_length() - 3, 4)  # A multiple of any element's size.
    first, end = start - start % step, min(start + length + -(start + length) % step, storage.nbytes)
    key = weakref.ref(storage, _forget), first, end
    with _lock:
        if (data := _held.pop(key, None)) is None:
            _make_room(end - first)
    if data is None:
        data = read(first, end - first)
    with _lock:
        _held[key] = data
    return memoryview(data)[start - first : start - first + length]


def _make_room(nbytes: int) -> None:
    keys = list(_held)
    nbytes += sum(end - first for _, first, end in keys)
    for index, key in enumerate(keys):
        left = len(keys) - index
        if left < _ALWAYS_KEPT or (nbytes <= _MOST_BYTES and left < _MOST_KEPT):
            return
        _held.pop(key, None)
        nbytes -= key[2] - key[1]


def _forget(_: object) -> None:
    with _lock:
        for key in list(_held):
            if key[0]() is None:
                _held.pop(key, None)

"""Opens the weights that a checkpoint holds as bytes, which is how skorch saves its module.

Bytes that cannot be read, for whatever reason, are no fault of the file: they stay bytes.
"""

import hashlib
import io
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ckptcompat.core import conversions, limits, originals
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.errors import CheckpointError
from ckptcompat.core.keys import is_extra_state
from ckptcompat.core.options import spell
from ckptcompat.core.parts import CheckpointParts, find_parts
from ckptcompat.core.reports import Grade
from ckptcompat.core.text import dotted, summarize_keys
from ckptcompat.core.tree import Select, StoredTensor, TreePath, containers, tensors_in
from ckptcompat.formats.pickles.parser import parse
from ckptcompat.formats.pickles.records import NESTED_STARTS, label

_WALKED = dict, list, tuple, bytes, bytearray
_SKORCH = "__cuda_dependent_attributes__"
Read = Callable[[bytes], Checkpoint | None]


def open_nested(checkpoint: Checkpoint, read: Read, select: Select | None, *, opens_all: bool) -> None:
    """Put their contents in place of bytes that hold weights. Other pickles only add their names.

    Beside other weights, the author's code expects the bytes. Then it takes `select` or `opens_all`.
    """
    (opener := _Opener(read, select, opens_all)).open(checkpoint, (), 0)
    for places, reason in (
        (opener.unread, "which may hold weights but are damaged or beyond the limits"),
        (opener.unasked, f"which hold more weights that {spell('select')} can name"),
    ):
        if places:  # Without keys, so that it also stands in a report on one state dict.
            message = f"kept the bytes at {summarize_keys(places)}, {reason}"
            change = conversions.CONTAINER.change(message)
            if any(place.endswith(_SKORCH) for place in places):  # What is left may be an untrained module.
                change = replace(change, grade=Grade.ASSUMED)
            checkpoint.conversions.append(change)


class _Opener:
    def __init__(self, read: Read, select: Select | None, opens_all: bool) -> None:
        self._read, self._reads_left = read, limits.INNER_CHECKPOINTS
        self._select = select if isinstance(select, str) else dotted(select or ())
        self._opens_all = opens_all
        self.unread: list[str] = []
        self.unasked: list[str] = []

    def open(self, outer: Checkpoint, place: TreePath, layer: int) -> None:
        parts = find_parts(outer.root)
        has_weights = _has_weights(parts)
        # Whoever loads one of these gets all its values, and is owed the bytes.
        states = [
            *parts.optimizers,
            *parts.schedulers,
            *(x for x in parts.state_dicts if hasattr(x[1], "_metadata")),
        ]
        owed = {id(node) for _, node in states}
        done: dict[tuple[int, bool], tuple[Any, Any]] = {}

        def visit(node: Any, path: TreePath, is_owed: bool) -> Any:
            if (id(node), is_owed) not in done:
                done[id(node), is_owed] = node, rebuilt(node, path, is_owed or id(node) in owed)
            return done[id(node), is_owed][1]

        def rebuilt(node: Any, path: TreePath, is_owed: bool) -> Any:
            if isinstance(node, bytes | bytearray):
                inner = self._inner(outer, bytes(node), place, path, layer)
                if (
                    inner is None
                    or is_owed
                    or not self._is_wanted(inner, parts, has_weights, (*place, *path))
                ):
                    return node
                _adopt(outer, inner, path, has_weights)
                if (kept := originals.wanted()) is not None:
                    kept[id(inner.root)] = originals.Original(inner.root, node, None)
                return inner.root
            items = list(node.items() if isinstance(node, dict) else enumerate(node))
            holder = list(node) if isinstance(node, tuple) else node
            is_changed = False
            for key, item in items:
                if isinstance(item, _WALKED):
                    holder[key] = new = visit(item, (*path, label(key)), is_owed or is_extra_state(key))
                    is_changed |= new is not item
            if is_changed:
                _share_module(node)
            return tuple(holder) if is_changed and isinstance(node, tuple) else node

        if isinstance(outer.root, _WALKED):
            outer.root = visit(outer.root, (), False)

    def _is_wanted(
        self, inner: Checkpoint, beside: CheckpointParts, has_weights: bool, path: TreePath
    ) -> bool:
        if not (parts := find_parts(inner.root)).state_dicts:
            return False
        if any(len(path) + len(deeper) >= limits.NESTING for deeper, _ in containers(inner.root)):
            self.unread.append(dotted(path))
            return False
        is_selected = f"{self._select}.".startswith(f"{dotted(path)}.")
        if is_selected or path[-1:] == (_SKORCH,) or not beside.state_dicts:
            return True
        if not _has_weights(parts):
            return False
        if has_weights and not self._opens_all:
            self.unasked.append(dotted(path))
            return False
        return True

    def _inner(
        self, outer: Checkpoint, data: bytes, place: TreePath, path: TreePath, layer: int
    ) -> Checkpoint | None:
        if not data.startswith(NESTED_STARTS):
            return None
        if b"torch" in data or b"numpy" in data:
            if self._reads_left and layer < limits.ARCHIVE_LAYERS:
                self._reads_left -= 1
                with suppress(CheckpointError, RecursionError):
                    if inner := self._read(data):
                        if inner.has_nested:
                            self.open(inner, (*place, *path), layer + 1)
                        outer.names |= inner.names
                        # Damage would otherwise show only as the whole file is written.
                        for storage in {p.storage for tensor in tensors_in(inner.root) for p in tensor.parts}:
                            storage.check()
                        return inner
                    return None  # Some other zip.
            self.unread.append(dotted((*place, *path)) or "its root")
        with suppress(CheckpointError):
            outer.names |= parse(io.BytesIO(data), len(data)).names
        return None


def _has_weights(parts: CheckpointParts) -> bool:
    """Whether a state dict is surely a model's, and not a random state or some statistics."""
    return any(
        hasattr(node, "_metadata") or any("." in key or "weight" in key for key in node)
        for _, node in parts.state_dicts
    )


def _adopt(outer: Checkpoint, inner: Checkpoint, path: TreePath, outer_has_weights: bool) -> None:
    """Report what was found in the bytes at `path` as the outer checkpoint's."""
    name = dotted(path)
    outer.conversions += [
        # Without a key, so that it also stands in a report on one state dict.
        conversions.CONTAINER.change(f"opened the pickle in the bytes at {name or 'its root'}"),
        conversions.PLAIN.change("replaced bytes with the contents of their pickle", *filter(None, [name])),
    ]
    outer.include(inner, name)
    if not outer_has_weights and inner.evidence:  # Rules go by the age of the weights.
        outer.evidence, outer.origin_record = inner.evidence, None


def _share_module(estimator: Any) -> None:
    """skorch saves a module that it was given as an instance twice. If they are equal, they are one again."""
    if isinstance(estimator, dict):
        match estimator.get("module"), estimator.get(_SKORCH):
            case dict(given), dict(inner) if "module_" in inner:
                if _is_copy(given, inner["module_"]):
                    inner["module_"] = given
                else:  # Of the choices that are offered, the trained one then comes first.
                    estimator["module"] = estimator.pop("module")


def _is_copy(one: dict[Any, Any], other: Any) -> bool:
    if not (isinstance(other, dict) and one.keys() == other.keys()):
        return False
    digests: dict[Hashable, bytes] = {}

    def content(tensor: StoredTensor) -> Hashable:
        if tensor.storage not in digests:
            digest = hashlib.sha256()
            for chunk in tensor.storage.chunks():
                digest.update(chunk)
            digests[tensor.storage] = digest.digest()
        view = tensor.dtype, tensor.shape, tensor.stride, tensor.offset, tensor.pending
        return view, digests[tensor.storage]

    return all(
        type(one[key]) is type(other[key]) is StoredTensor and content(one[key]) == content(other[key])
        for key in one
    )

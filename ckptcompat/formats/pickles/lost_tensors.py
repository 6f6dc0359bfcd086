"""Sees to it that no tensor is lost without being named, when a record has no place in the tree."""

from collections.abc import Hashable, Iterator
from typing import Any

from ckptcompat.core import conversions, limits
from ckptcompat.core.tree import TreePath, tensors_in
from ckptcompat.formats.pickles.builders.numpy import ARRAY_NAMES
from ckptcompat.formats.pickles.builders.tensors import is_storage, is_tensor
from ckptcompat.formats.pickles.context import ReadContext
from ckptcompat.formats.pickles.records import Call, PersistentId, label

_HOLDERS = Call, PersistentId, list, tuple


def account_for(reader: ReadContext, root: Any, converted: set[int]) -> None:
    """Keep or name each tensor that `root` lacks. `converted` has the ids of the records that are in it."""
    kept = _identities(root)
    for path, holder, record in reader.keep_if_unreferenced:
        found = _tensor_records(reader, [(path, record)], converted)
        if any(_is_lost(reader, tensor, kept) for _, tensor in found):
            holder[path[-1]] = reader.convert(record, path)
            kept |= _identities(holder[path[-1]])
    for path, tensor in _tensor_records(reader, reader.set_aside, converted):
        if _is_lost(reader, tensor, kept):
            reader.note(conversions.LEFT_OUT, "left out a tensor that is in no state dict", path)


def _identities(tree: Any) -> set[Hashable]:
    return {part.identity for tensor in tensors_in(tree) for part in tensor.parts}


def _is_lost(reader: ReadContext, record: Any, kept: set[Hashable]) -> bool:
    # What becomes of it is no change to the result.
    log, reader.log = reader.log, conversions.ConversionLog()
    parts = _identities(reader.convert(record, ()))
    reader.log = log
    return not parts or not parts <= kept


def _tensor_records(
    reader: ReadContext, pending: list[tuple[TreePath, Any]], converted: set[int]
) -> Iterator[tuple[TreePath, Any]]:
    """Yield the tensors below some records. `pending` may grow, since a tensor's attributes can hold more."""
    seen: set[int] = set()
    for path, record in pending:
        if not isinstance(record, _HOLDERS) or id(record) in converted or id(record) in seen:
            continue
        seen.add(id(record))
        children: list[tuple[Any, Any]] = []
        if is_tensor(record) or is_storage(record) or getattr(record, "name", "") in ARRAY_NAMES:
            yield path, record
        elif isinstance(record, Call):
            children += zip(record.entries[::2], record.entries[1::2], strict=True)
            children += enumerate([*record.items, *record.args, *record.entries[::2]])
            pending += (path, record.state), (path, record.kwargs), (path, record.callee)
        elif not isinstance(record, PersistentId):
            children += enumerate(record)
        reader.spend(len(children) // 2)
        pending += [
            ((*path[: limits.NESTING], label(key)), child)
            for key, child in children
            if isinstance(child, _HOLDERS)
        ]

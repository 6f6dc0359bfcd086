"""Keeps one state dict, without the rest of the checkpoint."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from ckptcompat.core import conversions
from ckptcompat.core.reports import Change
from ckptcompat.core.storage import compacted, overlapping, span_in
from ckptcompat.core.text import dotted
from ckptcompat.core.tree import Storage, StoredTensor, key_name
from ckptcompat.engine.draft import DictDraft


def extract_weights(root: Any, selected: DictDraft) -> tuple[dict[Any, Any], list[Change]]:
    """Return the selected state dict, and a change that names all that is left out."""
    if not (selected.path or selected.beside):
        return selected.node, []
    left_out: list[str] = []
    node = root
    for depth, step in enumerate(selected.path):
        siblings = enumerate(node if isinstance(node, dict) else range(len(node)))
        left_out += [dotted((*selected.path[:depth], key_name(k, i))) for i, k in siblings if k != step]
        node = node[step]
    for key in selected.beside:
        del selected.node[key]
        left_out.append(dotted((*selected.path, key)))
    parted = _trim_storages(selected.node)
    message = f"kept only {selected.name or 'the weights'}{', and left out the rest' if left_out else ''}"
    changes = [conversions.EXTRACT.change(message, *left_out, is_exact=not left_out)]
    if parted:
        changes.append(conversions.EXTRACT.change("gave each view of a shared storage its own copy", *parted))
    return selected.node, changes


def _trim_storages(weights: dict[Any, Any]) -> list[str]:
    """Give views storages of their own where they would carry along what was to be left out.

    Views that overlap stay together, unless they leave gaps. Return the keys of those.
    """
    stored = {key: tensor for key, tensor in weights.items() if isinstance(tensor, StoredTensor)}
    by_storage: dict[Storage, list[StoredTensor]] = {}
    for view in {tensor.identity: tensor for tensor in stored.values()}.values():
        by_storage.setdefault(view.storage, []).append(view)
    trimmed: dict[Hashable, StoredTensor] = {}
    parted: set[Hashable] = set()
    for storage, views in by_storage.items():
        if sum(view.nbytes for view in views) >= storage.nbytes:
            continue
        trimmed |= {view.identity: compacted(view) for view in views}
        for (start, end), group in overlapping({view: span_in(view) for view in views}):
            if len({view.dtype for view in group}) > 1 or sum(view.numel for view in group) < end - start:
                parted.update(view.identity for view in group)
                continue
            run = compacted(replace(group[0], shape=(end - start,), offset=start, stride=(1,), pending=()))
            trimmed |= {v.identity: replace(v, storage=run.storage, offset=v.offset - start) for v in group}
    weights |= {key: trimmed.get(tensor.identity, tensor) for key, tensor in stored.items()}
    return [key for key, tensor in stored.items() if tensor.identity in parted]

"""Keeps one state dict, without the rest of the checkpoint."""

from collections import Counter
from typing import Any

from ckptcompat.core import conversions
from ckptcompat.core.reports import Change
from ckptcompat.core.storage import compacted
from ckptcompat.core.text import dotted
from ckptcompat.core.tree import Storage, StoredTensor, key_name
from ckptcompat.engine.draft import DictDraft


def extract_weights(root: Any, selected: DictDraft) -> tuple[dict[Any, Any], list[Change]]:
    """Return the selected state dict, and a change that names all that is left out."""
    if not selected.path:
        return selected.node, []
    left_out: list[str] = []
    node = root
    for depth, step in enumerate(selected.path):
        siblings = enumerate(node if isinstance(node, dict) else range(len(node)))
        left_out += [dotted((*selected.path[:depth], key_name(k, i))) for i, k in siblings if k != step]
        node = node[step]
    _trim_storages(selected.node)
    message = f"kept only {selected.name}{', and left out the rest' if left_out else ''}"
    return selected.node, [conversions.EXTRACT.change(message, *left_out, is_exact=not left_out)]


def _trim_storages(weights: dict[Any, Any]) -> None:
    """Give views storages of their own where they would carry along what was to be left out."""
    stored = {key: tensor for key, tensor in weights.items() if isinstance(tensor, StoredTensor)}
    views = {tensor.identity: tensor for tensor in stored.values()}
    used: Counter[Storage] = Counter()
    for view in views.values():
        used[view.storage] += view.nbytes
    trimmed = {v.identity: compacted(v) for v in views.values() if used[v.storage] < v.storage.nbytes}
    weights |= {key: trimmed.get(tensor.identity, tensor) for key, tensor in stored.items()}

"""Keeps one state dict, without the rest of the checkpoint."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from ckptcompat.core import conversions
from ckptcompat.core.reports import Change, Grade
from ckptcompat.core.storage import compacted
from ckptcompat.core.text import dotted
from ckptcompat.core.tree import Storage, StoredTensor, key_name
from ckptcompat.engine.draft import DictDraft


def extract_weights(root: Any, selected: DictDraft) -> tuple[dict[Any, Any], list[Change]]:
    left_out: list[str] = []
    node = root
    for depth, step in enumerate(selected.path):
        siblings = node if isinstance(node, dict) else range(len(node))
        left_out += [
            dotted((*selected.path[:depth], key_name(key, index)))
            for index, key in enumerate(siblings)
            if key != step
        ]
        node = node[step]
    if not selected.path:
        return selected.node, []
    _trim_storages(selected.node)
    message = f"kept only {selected.name}{', and left out the rest' if left_out else ''}"
    kind = conversions.EXTRACT.change(message, *left_out)
    return selected.node, [kind if left_out else replace(kind, grade=Grade.EXACT)]


def _trim_storages(weights: dict[Any, Any]) -> None:
    """A view would carry along the rest of its storage, which may be what was to be left out."""
    views = {t.identity: t for t in weights.values() if isinstance(t, StoredTensor)}
    used: dict[Storage, int] = {}
    for tensor in views.values():
        used[tensor.storage] = used.get(tensor.storage, 0) + tensor.nbytes
    trimmed: dict[Hashable, StoredTensor] = {
        identity: compacted(tensor)
        for identity, tensor in views.items()
        if used[tensor.storage] < tensor.storage.nbytes
    }
    weights |= {
        k: trimmed[t.identity]
        for k, t in weights.items()
        if isinstance(t, StoredTensor) and t.identity in trimmed
    }

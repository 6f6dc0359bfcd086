"""How a file's weights got into a model: by the program's own edits, and then by the rules."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ckptcompat.core.keys import layer_of
from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.reports import Change
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.optimizers.owners import nearness
from ckptcompat.models.patching.files import SavedWeights, hollow
from ckptcompat.transforms.lineage import NEW, Lineage


@dataclass(eq=False)
class Trail:
    """What an optimizer's state needs in order to follow. It holds neither the model nor any data."""

    saved: SavedWeights
    # By the keys that the model was given. The lineages lead to the file's keys.
    entries: dict[str, Any]
    lineages: dict[str, Lineage]
    changes: list[Change]
    # The program gave the model only some of the saved entries.
    is_piece: bool = False

    @classmethod
    def of(cls, draft: DictDraft, saved: SavedWeights, names: dict[str, str]) -> Trail:
        """`names` has the file's key for those of the draft's own that still hold the file's tensor."""
        assert draft.model is not None
        entries = hollow(draft.entries)
        names = names | _namesakes([key for key in draft.node if key not in names], saved, names)
        lineages = {key: renamed(draft.lineage(key), names) for key in entries}
        # A layer that the program left out is still the one that the optimizer has in that place.
        direct = {key: lineage.origins[0] for key, lineage in lineages.items() if lineage.is_direct}
        absent = [key for key in draft.model.entries if key not in entries]
        for key, old in _namesakes(absent, saved, direct).items():
            if old not in names.values() and draft.model.takes(key, saved.node[old]):
                entries[key], lineages[key], names[key] = saved.node[old], Lineage.of_key(old), old
        return cls(saved, entries, lineages, draft.changes, len(names) < len(saved.tensors))

    def is_from_file(self, key: str) -> bool:
        return bool(self.lineages.get(key, NEW).origins)

    def draft(self, model: ModelSpec) -> DictDraft:
        """As if the rules had made all of it from the file."""
        draft = DictDraft(self.saved.path, self.saved.node, model)
        draft.take_over(self.entries, self.lineages)
        draft.changes = self.changes
        others = self.entries.keys() - model.entries.keys()
        is_short = not self.entries.keys() >= model.entries.keys()
        draft.for_hooks = {key for key in others if is_short and model.is_hooked(key)}
        draft.left_over = others - draft.for_hooks
        return draft


def with_saved_metadata(node: dict[str, Any], saved: SavedWeights, names: dict[str, str]) -> dict[str, Any]:
    """Give a dict that the program has rebuilt its `_metadata` back, which tells the age of each layer."""
    metadata = getattr(saved.node, "_metadata", None)
    if metadata is None or hasattr(node, "_metadata"):
        return node
    result, layers = OrderedDict(node), OrderedDict[str, Any]()
    for new, old in names.items():
        while new and old:
            new, old = layer_of(new), layer_of(old)
            if old in metadata:
                layers.setdefault(new, dict(metadata[old]))
    vars(result)["_metadata"] = layers
    return result


def _namesakes(keys: list[str], saved: SavedWeights, names: dict[str, str]) -> dict[str, str]:
    """The file's keys for these, if the program gave them the prefix that it gave to the first of `names`."""
    new, old = (key.split(".") for key in next(iter(names.items()), ("", "")))
    shared = nearness((*new[::-1],), (*old[::-1],))
    added, removed = ("".join(f"{x}." for x in key[: len(key) - shared]) for key in (new, old))
    found = {key: removed + key.removeprefix(added) for key in keys if key.startswith(added)}
    free = saved.tensors.keys() - names.values()
    return {key: old for key, old in found.items() if old in free}


def renamed(lineage: Lineage, names: Mapping[str, str]) -> Lineage:
    if not all(origin in names for origin in lineage.origins):
        return NEW
    old, carry = {origin: names[origin] for origin in lineage.origins}, lineage.carry
    return Lineage(
        tuple(old.values()),
        carry and (lambda moments: carry({key: moments[name] for key, name in old.items()})),
        lineage.is_direct,
    )

"""A working copy of one dict in the tree, which remembers where each entry came from."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ckptcompat.core.errors import IncompatibleError
from ckptcompat.core.keys import common_layer, join, layer_of, layers_above, layers_holding, leaf_of
from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.options import spell
from ckptcompat.core.reports import Finding
from ckptcompat.core.text import dotted
from ckptcompat.core.tree import TreePath
from ckptcompat.transforms.edit import DictView, Edit
from ckptcompat.transforms.lineage import Lineage

_Row = tuple[str, Any, str | None]


class DictDraft:
    def __init__(self, path: TreePath, node: dict[Any, Any]) -> None:
        self.path = path
        self.node = node
        self.entries = dict(node)
        metadata = getattr(node, "_metadata", None)
        self.metadata: dict[Any, Any] | None = metadata if isinstance(metadata, dict) else None
        # What the user asked for that found something to do here.
        self.requests_met: set[object] = set()
        # Only for the keys that a rule has touched. A key of the file stands for its own lineage.
        self._lineages: dict[str, Lineage | str] = {}
        # The layers in which rules changed what there is to put in order.
        self._disturbed: set[str] = set()
        self._all_keys: str | None = None
        self._all_layers: set[str] | None = None

    @property
    def name(self) -> str:
        return dotted(self.path)

    def lineage(self, key: str) -> Lineage:
        found = self._lineages.get(key, key)
        return found if isinstance(found, Lineage) else Lineage.of_key(found)

    def is_from_file(self, key: str) -> bool:
        found = self._lineages.get(key)
        return not isinstance(found, Lineage) or bool(found.origins)

    def scene(self, target: ModelSpec | None) -> DictView:
        return DictView(self.entries, self.lineage, self.has_layer, self.metadata or {}, target)

    def mentions(self, text: str) -> bool:
        """Whether any key has this in it: a quick way to rule a pattern out."""
        if self._all_keys is None:
            self._all_keys = "\n".join(key for key in self.entries if isinstance(key, str))
        return text in self._all_keys

    def has_layer(self, path: str) -> bool:
        if self._all_layers is None:
            self._all_layers = layers_holding(key for key in self.entries if isinstance(key, str))
        return path in self._all_layers

    def move_layers(self, new_path: Callable[[str], str]) -> None:
        """Give layers new paths, in the keys and in `_metadata`."""
        moved = [
            join(new_path(layer), leaf) for layer, _, leaf in (key.rpartition(".") for key in self.entries)
        ]
        lineages = [self._lineages.get(key, key) for key in self.entries]
        self._rebuild(moved, self.entries.values(), self.entries)
        self._lineages = dict(zip(moved, lineages, strict=True))
        self._disturbed = set(map(new_path, self._disturbed))
        self.move_metadata(new_path)

    def move_metadata(self, new_path: Callable[[str], str]) -> None:
        if self.metadata is not None:
            # A layer follows its wrapper in `_metadata`, so its entry rightly replaces the wrapper's.
            layers = sorted(self.metadata, key=lambda layer: len(str(layer)))
            moved = {layer: new_path(layer) if isinstance(layer, str) else layer for layer in self.metadata}
            entries = {moved[layer]: self.metadata[layer] for layer in layers}
            self.metadata = OrderedDict((layer, entries[layer]) for layer in moved.values())

    def accept(self, edits: Sequence[Edit]) -> None:
        # A key is no obstacle if another of the edits moves it away.
        vacated = {key for edit in edits for key in edit.removed}
        for edit in edits:
            for old, new in edit.collisions:
                if new not in vacated:
                    raise self._collision(old, new, new)
        rows = list(self._edited(edits))
        self._rebuild(*([row[column] for row in rows] for column in range(3)))
        for edit in edits:
            self._lineages |= edit.lineages
        moved = {new: old for edit in edits for new, old in edit.sources.items() if old}
        self._follow_renamed_layers(moved)
        self._disturbed.update(
            common_layer(old, new)
            for new, old in moved.items()
            if not self.lineage(new).is_direct
            or (layer_of(old) != layer_of(new) and leaf_of(old) != leaf_of(new))
        )
        self._restore_structural_order(moved)
        self._take_notes(edits)

    def order_like(self, target: ModelSpec) -> None:
        """Only the model knows where the tensors that rules made or moved stand among their layer's."""
        position = {key: index for index, key in enumerate(target.slots)}
        self._sort_within(self._disturbed, lambda _, key: position.get(key))

    def commit(self) -> dict[Any, Any]:
        """Write the result back into the tree. A plain dict that needs `_metadata` gives a new node."""
        self.node.clear()
        self.node.update(self.entries)
        if self.metadata is None:
            return self.node
        node = self.node if hasattr(self.node, "__dict__") else OrderedDict(self.entries)
        vars(node)["_metadata"] = self.metadata
        return node

    def _edited(self, edits: Sequence[Edit]) -> Iterator[_Row]:
        """The new entries with their sources. A renamed key keeps its place; a new one ends its layer."""
        last_of_layer = {layer_of(str(key)): key for key in self.entries}
        gone = {key for edit in edits for key in (*edit.removed, *edit.sources.values())}
        in_place_of: dict[Any, list[_Row]] = {}
        for edit in edits:
            for key, source in edit.sources.items():
                place = last_of_layer.get(layer_of(key)) if source is None else source
                in_place_of.setdefault(place, []).append((key, edit.written[key], source))
        for key, value in self.entries.items():
            if key not in gone:
                yield key, value, key
            yield from in_place_of.get(key, ())
        yield from in_place_of.get(None, ())

    def _rebuild(self, keys: Sequence[Any], values: Iterable[Any], sources: Iterable[Any]) -> None:
        entries = dict(zip(keys, values, strict=True))
        if len(entries) < len(keys):
            first_source: dict[Any, Any] = {}
            for key, source in zip(keys, sources, strict=True):
                if key in first_source:
                    raise self._collision(first_source[key] or key, source or key, key)
                first_source[key] = source
        self.entries, self._all_keys, self._all_layers = entries, None, None

    def _follow_renamed_layers(self, moved: dict[str, str]) -> None:
        """`_metadata` goes with a layer that was renamed whole."""
        paths = {layer_of(old): layer_of(new) for new, old in moved.items() if leaf_of(old) == leaf_of(new)}
        staying = {layer_of(key) for key in self.entries if isinstance(key, str) and key not in moved}
        paths = {old: new for old, new in paths.items() if old != new and not staying & {old, new}}
        if paths and self.metadata is not None:
            replaced = set(paths.values()) - paths.keys()
            kept = [(layer, entry) for layer, entry in self.metadata.items() if layer not in replaced]
            self.metadata = OrderedDict((paths.get(layer, layer), entry) for layer, entry in kept)

    def _take_notes(self, edits: Sequence[Edit]) -> None:
        for edit in edits:
            if edit.notes and (self.metadata is not None or edit.needs_metadata):
                # The tree's own table may be shared with another state dict.
                is_shared = self.metadata is None or self.metadata is getattr(self.node, "_metadata", None)
                metadata = OrderedDict(self.metadata or {}) if is_shared else self.metadata
                assert metadata is not None
                for layer, notes in edit.notes.items():
                    if isinstance(entry := metadata.get(layer, {} if edit.needs_metadata else None), dict):
                        metadata[layer] = {
                            k: v for k, v in (entry | notes).items() if notes.get(k, 0) is not None
                        }
                self.metadata = metadata

    def _restore_structural_order(self, moved: dict[str, str]) -> None:
        """Order keys that moved into or out of a child layer as `state_dict()` would.

        That is a layer's own tensors, then its children, the newest last. Optimizers number their
        parameters in this order, so `engine.optimizers` relies on it.
        """

        def rank(layer: str, key: str) -> int:
            return 0 if layer_of(key) == layer else 2 if key in moved and layer_of(moved[key]) == layer else 1

        layers = {
            common_layer(old, new)
            for new, old in moved.items()
            if layer_of(old) != layer_of(new) and leaf_of(old) != leaf_of(new)
        }
        self._sort_within(layers, rank)

    def _sort_within(self, layers: Iterable[str], rank: Callable[[str, str], int | None]) -> None:
        """Sort the keys below each layer among their own places. A key without a rank stays put."""
        places: dict[str, list[int]] = {layer: [] for layer in layers}
        if not places:
            return
        keys = list(self.entries)
        for index, key in enumerate(keys):
            for layer in places.keys() & layers_above(key):
                places[layer].append(index)
        for layer in sorted(places, key=len, reverse=True):
            ranked = [(r, index) for index in places[layer] if (r := rank(layer, keys[index])) is not None]
            members = [keys[index] for _, index in sorted(ranked)]
            for (_, index), key in zip(ranked, members, strict=True):
                keys[index] = key
        self.entries = {key: self.entries[key] for key in keys}

    def _collision(self, first: str, second: str, key: str) -> IncompatibleError:
        cause = f"{first} and {second} would both become {key}" + (f" in {self.name}" if self.path else "")
        next_step = f"Leave one out with {spell('drop')}, or turn the rule off with {spell('skip_rules')}."
        return IncompatibleError(cause, next_step, [Finding("key-collision", (first, second), cause)])

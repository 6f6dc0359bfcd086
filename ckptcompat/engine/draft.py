"""A working copy of one dict in the tree, which remembers where each entry came from."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from ckptcompat.core.errors import IncompatibleError
from ckptcompat.core.keys import common_layer, join, layer_of, layers_above, layers_holding, leaf_of
from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.options import spell
from ckptcompat.core.reports import Change, Finding, Grade
from ckptcompat.core.text import dotted
from ckptcompat.core.tree import TreePath
from ckptcompat.transforms.edit import DictView, Edit
from ckptcompat.transforms.lineage import Lineage

_Row = tuple[str, Any, str | None]


class DictDraft:
    """Rules change `entries` and `metadata`. The tree's own `node` stays as it is until `commit`."""

    def __init__(self, path: TreePath, node: dict[Any, Any], model: ModelSpec | None = None) -> None:
        self.path, self.node, self.model = path, node, model
        self.entries = dict(node)
        self._saved_keys = list(node)
        metadata = getattr(node, "_metadata", None)
        self.metadata: dict[Any, Any] | None = metadata if isinstance(metadata, dict) else None
        self.changes: list[Change] = []
        # The user's options and rules that found something to do here.
        self.used: set[object] = set()
        # Its keys when the model was first consulted.
        self.own_keys: list[str] = []
        # Once it is fitted: the keys that the model lacks, and those that only the model's own hooks take.
        self.left_over: Collection[str] = ()
        self.for_hooks: Collection[str] = ()
        # The model's keys that its library lets a file lack.
        self.excused: set[str] = set()
        # The node's keys that are no weights, but training state saved in the same dict.
        self.beside: Sequence[str] = ()
        # Only for the keys that a rule has touched. A key of the file stands for its own lineage.
        self._lineages: dict[str, Lineage | str] = {}
        # The layers in which rules changed what there is to put in order.
        self._disturbed: set[str] = set()
        self._all_keys: str | None = None
        self._all_layers: set[str] | None = None

    @property
    def name(self) -> str:
        return dotted(self.path)

    def report(self, rule: str, grade: Grade, message: str, keys: Iterable[str], hint: str = "") -> None:
        self.changes.append(Change(rule, grade, message, self.name, tuple(keys), hint))

    def lineage(self, key: str) -> Lineage:
        found = self._lineages.get(key, key)
        return found if isinstance(found, Lineage) else Lineage.of_key(found)

    def is_from_file(self, key: str) -> bool:
        found = self._lineages.get(key)
        return not isinstance(found, Lineage) or bool(found.origins)

    def left_out(self) -> list[str]:
        """The file's keys from which no entry comes any more."""
        used = {origin for key in self.entries for origin in self.lineage(key).origins}
        return [str(key) for key in self._saved_keys if key not in used]

    def view(self) -> DictView:
        return DictView(self.entries, self.lineage, self.has_layer, self.metadata or {}, self.model)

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
        moved = [join(new_path(layer_of(key)), leaf_of(key)) for key in self.entries]
        lineages = [self._lineages.get(key, key) for key in self.entries]
        self._rebuild(moved, self.entries.values(), self.entries)
        self._lineages = dict(zip(moved, lineages, strict=True))
        self._disturbed = set(map(new_path, self._disturbed))
        self.move_metadata(new_path)

    def move_metadata(self, new_path: Callable[[str], str]) -> None:
        """Give layers new paths in `_metadata` alone."""
        if self.metadata is not None:
            # A layer follows its wrapper in `_metadata`, so its entry rightly replaces the wrapper's.
            layers = sorted(self.metadata, key=lambda layer: len(str(layer)))
            moved = {layer: new_path(layer) if isinstance(layer, str) else layer for layer in self.metadata}
            entries = {moved[layer]: self.metadata[layer] for layer in layers}
            self.metadata = OrderedDict((layer, entries[layer]) for layer in moved.values())

    def accept(self, edits: Sequence[Edit]) -> None:
        """Carry out edits that were all made from the present entries."""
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
        regrouped = {new for new, old in moved.items() if layer_of(old) != layer_of(new)}
        nested = {new for new in regrouped if leaf_of(moved[new]) != leaf_of(new)}
        disturbing = (new for new in moved if new in nested or not self.lineage(new).is_direct)
        self._disturbed.update(common_layer(moved[new], new) for new in disturbing)
        self._restore_structural_order(moved, {common_layer(moved[new], new) for new in nested})
        for edit in edits:
            if edit.metadata_updates and (self.metadata is not None or edit.needs_metadata):
                self._update_metadata(edit)

    def take_over(self, entries: dict[Any, Any], lineages: dict[str, Lineage]) -> None:
        """Accept entries that were made from the node elsewhere."""
        self._rebuild(list(entries), entries.values(), entries)
        self._lineages = dict(lineages)

    def order_like(self, model: ModelSpec) -> None:
        """Put the tensors that rules made or moved where the model has them, within their layer."""
        position = {key: index for index, key in enumerate(model.entries)}
        self._sort_within(self._disturbed, lambda _, key: position.get(key))

    def rejoin(self, whole: dict[Any, Any], beside: Sequence[str]) -> None:
        """Stand for the dict of which the node was a copy without these keys. They keep their places."""
        rows, missing = list(self.entries.items()), set(beside)
        for place, row in enumerate(whole.items()):
            if row[0] in missing:
                rows.insert(place, row)
        keys = [key for key, _ in rows]
        self._rebuild(keys, (value for _, value in rows), keys)
        self.node, self.beside = whole, beside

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

    def _update_metadata(self, edit: Edit) -> None:
        # The tree's own table may be shared with another state dict.
        if self.metadata is None or self.metadata is getattr(self.node, "_metadata", None):
            self.metadata = OrderedDict(self.metadata or {})
        for layer, updates in edit.metadata_updates.items():
            if isinstance(entry := self.metadata.get(layer, {} if edit.needs_metadata else None), dict):
                removed = {name for name, value in updates.items() if value is None}
                self.metadata[layer] = {k: v for k, v in (entry | updates).items() if k not in removed}

    def _restore_structural_order(self, moved: dict[str, str], layers: set[str]) -> None:
        """Order keys that moved into or out of a child layer as `state_dict()` would.

        That is a layer's own tensors, then its children, the newest last. Optimizers number their
        parameters in this order, so `engine.optimizers` relies on it.
        """

        def rank(layer: str, key: str) -> int:
            return 0 if layer_of(key) == layer else 2 if key in moved and layer_of(moved[key]) == layer else 1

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

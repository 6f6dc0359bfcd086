"""A working copy of one dict in the tree, which remembers where each entry came from."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ckptcompat.errors import IncompatibleError
from ckptcompat.reports import Finding
from ckptcompat.text import dotted
from ckptcompat.transforms.edit import Edit
from ckptcompat.tree import TreePath


class Section:
    def __init__(self, path: TreePath, node: dict[Any, Any]) -> None:
        self.path = path
        self.node = node
        self.entries = dict(node)
        # Each key's name in `node`. Added keys have none.
        self.original_key = {key: key for key in node}
        metadata = getattr(node, "_metadata", None)
        self.metadata: dict[Any, Any] | None = metadata if isinstance(metadata, dict) else None

    @property
    def name(self) -> str:
        return dotted(self.path)

    def move_layers(self, new_path: Callable[[str], str]) -> None:
        """Give layers new paths, in the keys and in `_metadata`."""
        self._rebuild(
            (join(new_path(layer_of(key)), leaf_of(key)), value, key) for key, value in self.entries.items()
        )
        if self.metadata is not None:
            # A layer follows its wrapper in `_metadata`, so its entry rightly replaces the wrapper's.
            layers = sorted(self.metadata, key=lambda layer: len(str(layer)))
            moved = {layer: new_path(layer) if isinstance(layer, str) else layer for layer in self.metadata}
            entries = {moved[layer]: self.metadata[layer] for layer in layers}
            self.metadata = OrderedDict((layer, entries[layer]) for layer in moved.values())

    def accept(self, edits: Sequence[Edit]) -> None:
        for edit in edits:
            for old, new in edit.collisions:
                raise self._collision(old, new, new)
        self._rebuild(self._edited(edits))
        self._restore_structural_order(edits)
        versions = {layer: version for edit in edits for layer, version in edit.versions.items()}
        if self.metadata is not None and versions:
            self.metadata = OrderedDict(
                (
                    layer,
                    {**entry, "version": versions[layer]}
                    if layer in versions and isinstance(entry, dict)
                    else entry,
                )
                for layer, entry in self.metadata.items()
            )

    def commit(self) -> None:
        """Write the result back into the tree."""
        self.node.clear()
        self.node.update(self.entries)
        if self.metadata is not None:
            vars(self.node)["_metadata"] = self.metadata

    def _edited(self, edits: Sequence[Edit]) -> Iterator[tuple[str, Any, str | None]]:
        """The new entries with their sources. A renamed key keeps its place; a new one ends its layer."""
        last_of_layer = {layer_of(str(key)): key for key in self.entries}
        gone = {key for edit in edits for key in (*edit.removed, *edit.sources.values())}
        in_place_of: dict[Any, list[tuple[str, Any, str | None]]] = {}
        for edit in edits:
            for key, source in edit.sources.items():
                place = last_of_layer.get(layer_of(key)) if source is None else source
                in_place_of.setdefault(place, []).append((key, edit.written[key], source))
        for key, value in self.entries.items():
            if key not in gone:
                yield key, value, key
            yield from in_place_of.get(key, ())
        yield from in_place_of.get(None, ())

    def _rebuild(self, rows: Iterator[tuple[str, Any, str | None]]) -> None:
        entries: dict[Any, Any] = {}
        sources: dict[Any, Any] = {}
        for key, value, source in rows:
            if key in entries:
                raise self._collision(sources[key] or key, source or key, key)
            entries[key], sources[key] = value, source
        self.entries = entries
        self.original_key = {
            key: self.original_key[old] for key, old in sources.items() if old in self.original_key
        }

    def _restore_structural_order(self, edits: Sequence[Edit]) -> None:
        """Order keys that moved into or out of a child layer as `state_dict()` would.

        That is a layer's own tensors, then its children, the newest last. Optimizers number their
        parameters in this order, so `engine.optimizers` relies on it.
        """
        moved = {new: old for edit in edits for new, old in edit.sources.items() if old}
        moved = {new: old for new, old in moved.items() if layer_of(old) != layer_of(new)}
        if not moved:
            return
        affected = {min(layer_of(old), layer_of(new), key=len) for new, old in moved.items()}
        keys = list(self.entries)
        slots: dict[str, list[int]] = {layer: [] for layer in affected}
        for index, key in enumerate(keys):
            for layer in affected.intersection(layers_above(key)):
                slots[layer].append(index)
        for layer in sorted(affected, key=len, reverse=True):
            members = [keys[index] for index in slots[layer]]
            rank = {key: 0 if layer_of(key) == layer else 1 for key in members}
            rank |= {
                key: 2 for key in members if rank[key] and key in moved and layer_of(moved[key]) == layer
            }
            for index, key in zip(slots[layer], sorted(members, key=rank.__getitem__), strict=True):
                keys[index] = key
        self.entries = {key: self.entries[key] for key in keys}

    def _collision(self, first: str, second: str, key: str) -> IncompatibleError:
        cause = f"{first} and {second} would both become {key}" + (f" in {self.name}" if self.path else "")
        next_step = "Remove the one that you do not want, or turn the rule off with --skip-rule."
        return IncompatibleError(cause, next_step, [Finding("key-collision", (first, second), cause)])


def layer_of(key: str) -> str:
    return key.rpartition(".")[0]


def leaf_of(key: str) -> str:
    return key.rpartition(".")[2]


def join(layer: str, name: str) -> str:
    return f"{layer}.{name}" if layer and name else layer or name


def layers_above(key: str) -> Iterator[str]:
    """The layers that hold a key, innermost first, down to the root's empty path."""
    while key:
        key = layer_of(key)
        yield key

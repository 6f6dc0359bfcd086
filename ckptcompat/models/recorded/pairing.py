"""Works out which layer of the live model each layer of a pickled one has become."""

from collections import defaultdict
from collections.abc import Iterator

from torch import nn

from ckptcompat.core.keys import join, layer_of, leaf_of, without_segments
from ckptcompat.core.recorded import RecordedLayer
from ckptcompat.engine import steps
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.settings import KeyOption, PlanSettings
from ckptcompat.engine.weights.wrappers import WRAPPER_CLASSES


class Pairing:
    """The keys show where the layers with weights went. The others follow the layer that holds them."""

    def __init__(
        self, saved: dict[str, RecordedLayer], model: nn.Module, draft: DictDraft, settings: PlanSettings
    ) -> None:
        self.saved, self._draft, self.settings = saved, draft, settings
        self._segments, self._hidden = settings.rules.wrappers, settings.rules.hidden_wrappers
        # By the paths that keys have. A hidden wrapper comes before its module, which replaces it.
        self.live = {self.visible(path): layer for path, layer in model.named_modules(remove_duplicate=False)}
        self.pairs = self._by_keys()
        self.with_weights = set(self.pairs)
        self._taken = set(self.pairs.values())
        for path in saved:
            if path not in self.pairs and (found := self._by_name(path)) is not None:
                self.pairs[path] = found

    def visible(self, path: str) -> str:
        return without_segments(path, self._hidden)

    def is_wrapper(self, path: str) -> bool:
        saved = self.saved[path]
        return leaf_of(saved.type) in WRAPPER_CLASSES or any(name in self._hidden for name in saved.children)

    def unwrapped(self, path: str) -> str:
        """The live layer inside whatever wrappers are at `path`."""
        while WRAPPER_CLASSES & {kind.__name__ for kind in type(self.live[path]).__mro__}:
            inner = (join(path, segment) for segment in self._segments)
            if (found := next((child for child in inner if child in self.live), None)) is None:
                break
            path = found
        return path

    def homes(self, path: str) -> list[str]:
        """The live layers that may hold the attributes of a saved one, the likeliest first."""
        found = [self.unwrapped(self.pairs[path]), self.pairs[path]] if path in self.pairs else []
        if (same := self._bare(path)) in self.live and same not in self._taken:
            found.append(same)  # All its children moved, and it stayed.
        return found

    def is_dropped(self, *names: str) -> bool:
        options = self.settings.options_for(steps.DROP.id)
        spellings = [spelling for name in names for spelling in (name, self._bare(name))]
        naming = [option for option in options if any(map(option.where.covers, spellings))]
        self._draft.used.update(naming)
        return bool(naming)

    def renamed(self, name: str) -> Iterator[str]:
        """What the user's renames make of a name."""
        for option in self.settings.options_for(steps.RENAME.id):
            if (new := self._replaced(option, name)) is not None:
                self._draft.used.add(option)
                yield new
                yield join(self.unwrapped(""), new)
                return

    def _replaced(self, option: KeyOption, name: str) -> str | None:
        assert option.to
        found = (option.where.replace_start(spelling, option.to) for spelling in (name, self._bare(name)))
        return next((new for new in found if new is not None), None)

    def _bare(self, path: str) -> str:
        return without_segments(path, self._segments)

    def _by_keys(self) -> dict[str, str]:
        assert self._draft.model
        moves = {
            (_owner(origin), _owner(key))
            for key in self._draft.entries.keys() & self._draft.model.entries.keys()
            for origin in self._draft.lineage(key).origins
        }
        own: defaultdict[str, set[str]] = defaultdict(set)
        held: defaultdict[str, set[str]] = defaultdict(set)
        for old, new in moves:
            own[old].add(new)
            while (old := self._outside(old)) and (new := self._outside(new)):
                is_in_place = self._bare(old).count(".") == self._bare(new).count(".")
                if leaf_of(old) != leaf_of(new) and not is_in_place:
                    break
                old, new = layer_of(old), layer_of(new)
                held[old].add(new)
        single = {old: min(new) for old, new in (held | own).items() if len(new) == 1}
        return {old: new for old, new in single.items() if old in self.saved and new in self.live}

    def _outside(self, path: str) -> str:
        while path and leaf_of(path) in self._segments:
            path = layer_of(path)
        return path

    def _by_name(self, path: str) -> str | None:
        name, parent = leaf_of(path), self.pairs.get(layer_of(path))
        places = [*self.renamed(path)] if path else [""]
        if path and parent is not None:
            places += join(parent, name), join(self.unwrapped(parent), name)
            if name in self._segments and self.is_wrapper(layer_of(path)):
                return self.unwrapped(parent)
        is_free = (place for place in places if place not in self._taken or self.is_wrapper(path))
        return next((place for place in is_free if place in self.live), None)


def _owner(key: str) -> str:
    """The layer that a key belongs to, also if the tensor is parametrized."""
    return layer_of(f".{key}").partition(".parametrizations.")[0][1:]

"""Recognises the many like dicts, such as a training history's, that have nothing to do with a model."""

import re
from collections import Counter
from collections.abc import Hashable
from functools import cached_property
from typing import Any

from ckptcompat.core.keys import leaf_of
from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.tree import Shape, Tensor

# How many of a kind are tried before the rest are taken to be like them.
_SAMPLE = 8
_NUMBER = re.compile(r"\d+")


class Strangers:
    """Sorts dicts into kinds, and keeps count of how those of each kind fared."""

    def __init__(self, model: ModelSpec, *, is_rough: bool) -> None:
        """If `is_rough`, dicts of a kind may differ in the shapes and numbered names that the model lacks."""
        self._model, self._is_rough = model, is_rough
        self._strangers: Counter[Hashable] = Counter()
        self._related: set[Hashable] = set()

    @cached_property
    def _shapes(self) -> dict[str, set[Shape | None]]:
        """The model's shapes, by the last segment of their keys."""
        shapes: dict[str, set[Shape | None]] = {}
        for key, expected in self._model.entries.items():
            shapes.setdefault(leaf_of(key), set()).add(expected.shape)
        return shapes

    def kind_of(self, node: dict[str, Any]) -> Hashable:
        return frozenset(
            self._likeness(key, v.shape if isinstance(v, Tensor) else None) for key, v in node.items()
        )

    def _likeness(self, key: str, shape: Shape | None) -> Hashable:
        if not self._is_rough:
            return key, shape
        if (shapes := self._shapes.get(leaf_of(key))) is None:
            return _NUMBER.sub("0", key)
        return key, shape if shape in shapes else None

    def includes(self, kind: Hashable) -> bool:
        return self._strangers[kind] >= _SAMPLE and kind not in self._related

    def note(self, kind: Hashable, *, is_stranger: bool) -> None:
        if is_stranger:
            self._strangers[kind] += 1
        else:
            self._related.add(kind)

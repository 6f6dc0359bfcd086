"""Tells the weights from the training state where one dict holds both, as torchtitan's root does."""

from copy import copy
from dataclasses import replace
from typing import Any

from ckptcompat.core.keys import is_extra_state
from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.parts import CheckpointParts, DictAt
from ckptcompat.core.tree import Tensor
from ckptcompat.engine import steps
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.settings import PlanSettings

# torchtitan's entries that are known by name alone. A counter or a random state in them may be a tensor.
_PROGRESS = "train_state", "dataloader"


class MixedDicts:
    """Rules and the model get a copy of each such dict that has only its weights."""

    def __init__(self, parts: CheckpointParts, model: ModelSpec | None, settings: PlanSettings) -> None:
        drops = settings.options_for(steps.DROP.id)

        def is_beside(key: str, value: Any) -> bool:
            if isinstance(value, Tensor) or "." in key or is_extra_state(key):
                return False
            return not ((model and key in model.entries) or any(x.where.covers(key) for x in drops))

        training = (*parts.optimizers, *parts.schedulers, *parts.scalers)
        holders = {path[:depth] for path, _ in training for depth in range(len(path))}
        self._copies: dict[int, dict[Any, Any]] = {}
        # By the id of a copy: the tree's own dict, and the keys that the copy lacks.
        self._wholes: dict[int, tuple[dict[Any, Any], list[str]]] = {}
        self._progress: set[Any] = set()
        for path, node in parts.state_dicts:
            is_mixed = path in holders or isinstance(node.get(_PROGRESS[0]), dict)
            if is_mixed and (beside := [key for key, value in node.items() if is_beside(key, value)]):
                weights = self._copies[id(node)] = copy(node)
                for key in beside:
                    del weights[key]
                self._wholes[id(weights)] = node, beside
                self._progress.update((*path, key) for key in _PROGRESS)
        self.parts = replace(
            parts, state_dicts=[*map(self.weights_of, filter(self._is_own, parts.state_dicts))]
        )

    def _is_own(self, found: DictAt) -> bool:
        return self._progress.isdisjoint(found[0][: depth + 1] for depth in range(len(found[0])))

    def weights_of(self, found: DictAt) -> DictAt:
        return found[0], self._copies.get(id(found[1]), found[1])

    def rejoin(self, draft: DictDraft) -> None:
        """Before its commit, make the draft of a copy stand for the tree's own dict."""
        if id(draft.node) in self._wholes:
            draft.rejoin(*self._wholes[id(draft.node)])

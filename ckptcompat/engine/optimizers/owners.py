"""Tells which of a file's models an optimizer was saved for. Often only its place in the file shows that."""

import re
from itertools import takewhile
from typing import NamedTuple

from ckptcompat.core.options import spell
from ckptcompat.core.reports import Change, Grade
from ckptcompat.core.text import dotted
from ckptcompat.core.tree import TreePath
from ckptcompat.engine.draft import DictDraft
from ckptcompat.engine.optimizers.matching import GroupMatch, Pool
from ckptcompat.engine.optimizers.parameters import ParameterMap
from ckptcompat.engine.steps import OWNER


class SavedModel(NamedTuple):
    """The state dicts of one layout. An average of the weights says nothing new about an optimizer."""

    parameters: ParameterMap
    copies: list[DictDraft]

    def nearness(self, path: TreePath) -> int:
        return max(nearness(draft.path, path) for draft in self.copies)

    def may_own(self, groups: list[GroupMatch]) -> bool:
        return Pool(self.parameters.before).holds(groups)


def nearness(one: TreePath, other: TreePath) -> int:
    """How many levels of the file two places share."""
    return len([*takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))])


def nearest(models: list[SavedModel], path: TreePath, groups: list[GroupMatch]) -> list[SavedModel]:
    """The models saved beside an optimizer if it fits one of them, and otherwise all."""
    most = max((model.nearness(path) for model in models), default=0)
    beside = [model for model in models if model.nearness(path) == most]
    return beside if len(beside) < len(models) and any(m.may_own(groups) for m in beside) else models


def doubts(
    fitted: SavedModel,
    models: list[SavedModel],
    path: TreePath,
    groups: list[GroupMatch],
    optimizers: list[TreePath],
) -> list[Change]:
    """Why one of a file's `optimizers` may not be that of the state dict that was fitted to the model."""
    here, *twins = fitted.copies
    count, own = sum(len(group.entries) for group in groups), nearness(here.path, path)
    hint = f"{spell(select_optimizer=dotted(path))} says that it is this model's."
    found = []
    for model in (model for model in models if model.may_own(groups)):
        for draft in twins if model is fitted else model.copies:
            # With one optimizer, a state dict of the same layout is a copy, unless that is named after it.
            is_namesake = bool(_words(path) & (_words(draft.path) - _words(here.path)))
            is_copy = model is fitted and len(optimizers) == 1 and not is_namesake
            near = nearness(draft.path, path)
            is_free = all(nearness(draft.path, other) <= near for other in optimizers)
            if near > own:
                found.append(
                    (Grade.ASSUMED if is_copy else Grade.UNDECIDED, f"it is saved beside {draft.name!r}")
                )
            elif near == own and len(model.parameters.before) == count and is_free and not is_copy:
                found.append(
                    (Grade.ASSUMED, f"took it for this model's, though it fits {draft.name!r} as well")
                )
    worst = sorted(found, key=lambda doubt: doubt[0] is Grade.ASSUMED)[:1]
    return [Change(OWNER.id, grade, message, dotted(path), hint=hint) for grade, message in worst]


def _words(path: TreePath) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", dotted(path).lower())) - {"state", "dict"}

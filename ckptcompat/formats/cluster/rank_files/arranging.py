"""Makes one tree of a rank's files, with the entries `model`, `optimizer` and `scheduler`."""

from dataclasses import replace
from typing import Any

from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.parts import find_parts
from ckptcompat.formats.cluster.rank_files import contents


class Arrangement:
    """It is worked out from the first rank, and applied to all."""

    def __init__(self, files: dict[str, Checkpoint]) -> None:
        # By role: the entry that the whole file becomes, or else new names for some of its own entries.
        self._places: dict[str, str | dict[Any, str]] = {}
        taken: set[Any] = set()
        for role, file in files.items():
            place = self._places[role] = _place_of(role, file.root, taken)
            taken |= {place} if isinstance(place, str) else {place.get(key, key) for key in file.root}

    def tree(self, files: dict[str, Checkpoint]) -> dict[Any, Any]:
        tree: dict[Any, Any] = {}
        for role, file in files.items():
            if isinstance(place := self._places[role], str):
                tree[place] = file.root
            elif isinstance(file.root, dict):
                tree.update((place.get(key, key), value) for key, value in file.root.items())
        return tree

    def include(self, whole: Checkpoint, files: dict[str, Checkpoint]) -> None:
        """Take over what reading showed of the first rank's files."""
        for role, file in files.items():
            place = self._places[role]
            renamed = {} if isinstance(place, str) else place
            changes = [
                replace(x, keys=tuple(_moved(key, renamed) for key in x.keys)) for x in file.conversions
            ]
            # A pickled model's record would keep the shares.
            whole.include(
                replace(file, conversions=changes, recorded={}), place if isinstance(place, str) else ""
            )
            whole.evidence += [evidence for evidence in file.evidence if evidence not in whole.evidence]
            whole.has_nested |= file.has_nested
        whole.conversions = [replace(x, keys=tuple(filter(None, x.keys))) for x in whole.conversions]


def _moved(key: str, renamed: dict[Any, str]) -> str:
    first, dot, rest = key.partition(".")
    return renamed.get(first, first) + dot + rest


def _place_of(role: str, root: Any, taken: set[Any]) -> str | dict[Any, str]:
    parts = find_parts(root)
    kinds = {
        "model": [] if role in ("ema", "extra_state") else contents.weights_in(root),
        "optimizer": parts.optimizers,
        "scheduler": parts.schedulers,
    }
    name = next((kind for kind, found in kinds.items() if any(node is root for _, node in found)), None)
    if name is None and isinstance(root, dict) and role != "ema" and taken.isdisjoint(root):
        if parts.unwrapped:  # Lightning's names tell how to read it.
            return {}
        single = {kind: found[0][0] for kind, found in kinds.items() if len(found) == 1}
        return {at[0]: kind for kind, at in single.items() if len(at) == 1 and kind not in {*root, *taken}}
    name = name or role or "state"
    while name in taken:
        name += "_"
    return name

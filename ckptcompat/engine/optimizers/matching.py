"""Works out which parameter each entry of an optimizer's state belongs to.

The file does not say: an optimizer lists its parameters by position. But moments have their parameter's
shape, and a group lists its parameters in the model's order. An entry keeps every candidate that these
two facts allow, so a caller can tell a certain link from a doubtful one.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ckptcompat.core.keys import without_segments
from ckptcompat.core.tree import Shape, Tensor
from ckptcompat.engine.optimizers.parameters import Parameter

# State that is one number, whatever the parameter's shape.
SCALAR_STATE = frozenset({"step", "eta", "mu", "mu_product"})


@dataclass(eq=False)
class Link:
    state: dict[Any, Any]
    # None if the state does not show it, as when the parameter was never stepped.
    shape: Shape | None
    # The candidates by shape or name alone, and those that the order leaves.
    possible: Sequence[Parameter] = ()
    likely: Sequence[Parameter] = ()
    # Its group can be read as listing parameters in the order of the file's keys.
    is_in_file_order: bool = False

    def allows(self, parameter: Parameter) -> bool:
        return self.shape in (None, parameter.old_shape)


def moments(state: dict[Any, Any]) -> dict[Any, Tensor]:
    return {
        name: value for name, value in state.items() if isinstance(value, Tensor) and name not in SCALAR_STATE
    }


def names_of(group: dict[Any, Any]) -> list[str] | None:
    """Optimizers take names from 2.6, and distributed checkpoints use them in place of numbers."""
    names = group.get("param_names", group["params"])
    is_named = isinstance(names, list) and len(names) == len(group["params"]) > 0
    return names if is_named and all(isinstance(name, str) for name in names) else None


def link(
    optimizer: dict[Any, Any], models: list[list[Parameter]], wrappers: Container[str | None]
) -> list[list[Link]]:
    """For each parameter group, a link for each of its entries."""
    groups = [
        [_unlinked(optimizer, param) for param in group["params"]] for group in optimizer["param_groups"]
    ]
    everything = [parameter for model in models for parameter in model]
    by_shape: dict[Shape | None, list[Parameter]] = {None: everything}
    by_name: dict[str, list[Parameter]] = {}
    for parameter in everything:
        by_shape.setdefault(parameter.old_shape, []).append(parameter)
        by_name.setdefault(without_segments(parameter.old_key, wrappers), []).append(parameter)

    for group, links in zip(optimizer["param_groups"], groups, strict=True):
        names = [without_segments(name, wrappers) for name in names_of(group) or ()]
        if names and all(name in by_name for name in names):
            for entry, name in zip(links, names, strict=True):
                entry.possible = entry.likely = [p for p in by_name[name] if entry.allows(p)]
            continue
        # One optimizer usually serves one model, but may serve several in a row.
        readings = [found for model in models if (found := _in_order(links, model))]
        if len(readings) == 1 and any(len(candidates) > 1 for candidates in readings[0]):
            # A frozen teacher or average that was dropped is far less likely to be the one that was trained.
            kept = [
                p for p in everything if p.new_key and any(p.section is q.section for q in readings[0][0])
            ]
            readings = [exact] if len(kept) == len(links) and (exact := _in_order(links, kept)) else readings
        readings = readings or [found for found in [_in_order(links, everything)] if found]
        for index, entry in enumerate(links):
            entry.possible, entry.is_in_file_order = by_shape.get(entry.shape, []), bool(readings)
            entry.likely = [p for reading in readings for p in reading[index]] or entry.possible
    _eliminate([entry for links in groups for entry in links])
    return groups


def _unlinked(optimizer: dict[Any, Any], param: Any) -> Link:
    state = optimizer["state"].get(param) if isinstance(param, int | str | Tensor) else None
    state = state if isinstance(state, dict) else {}
    shapes = {tensor.shape for tensor in moments(state).values()}
    # LBFGS keeps flat vectors over all parameters under the first one.
    return Link(state, shapes.pop() if len(shapes) == 1 and "n_iter" not in state else None)


def _in_order(links: list[Link], model: list[Parameter]) -> list[list[Parameter]] | None:
    """Each entry's candidates if the group is a subsequence of the model's parameters."""

    def earliest(entries: Sequence[Link], positions: Iterator[int]) -> list[int | None]:
        return [next((index for index in positions if entry.allows(model[index])), None) for entry in entries]

    first = earliest(links, iter(range(len(model))))
    last = earliest(links[::-1], reversed(range(len(model))))[::-1]
    candidates = []
    for entry, low, high in zip(links, first, last, strict=True):
        if low is None or high is None:
            return None
        candidates.append([parameter for parameter in model[low : high + 1] if entry.allows(parameter)])
    return candidates


def _eliminate(links: list[Link]) -> None:
    """A parameter is in one group only, so one that is surely taken is no candidate elsewhere."""
    is_changing = True
    while is_changing:
        taken = {entry.likely[0] for entry in links if len(entry.likely) == 1}
        is_changing = False
        for entry in links:
            if len(entry.likely) > 1:
                free = [parameter for parameter in entry.likely if parameter not in taken]
                if 0 < len(free) < len(entry.likely):
                    entry.likely, is_changing = free, True

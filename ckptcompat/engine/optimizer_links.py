"""Works out which parameter each entry of an optimizer's state belongs to.

The file does not say: an optimizer lists its parameters by position. But moments have their parameter's
shape, and a group lists its parameters in the model's order. An entry keeps every candidate that these
two facts allow, so a caller can tell a certain link from a doubtful one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ckptcompat.engine.section import Section, leaf_of
from ckptcompat.engine.target import Target
from ckptcompat.tree import Shape, Tensor

_BUFFERS = frozenset({"running_mean", "running_var"})
# State that is one number, whatever the parameter's shape.
SCALAR_STATE = frozenset({"step", "eta", "mu", "mu_product"})


@dataclass(eq=False)
class Parameter:
    section: Section
    old_key: str
    old_shape: Shape
    # None if a rule dropped it.
    new_key: str | None
    new_shape: Shape


@dataclass(eq=False)
class Link:
    state: dict[Any, Any]
    # None if the state does not show it, as when the parameter was never stepped.
    shape: Shape | None
    # The candidates by shape or name alone, and those that the order leaves.
    possible: Sequence[Parameter] = ()
    likely: Sequence[Parameter] = ()

    def allows(self, parameter: Parameter) -> bool:
        return self.shape in (None, parameter.old_shape)


def moments(state: dict[Any, Any]) -> dict[Any, Tensor]:
    return {
        name: value for name, value in state.items() if isinstance(value, Tensor) and name not in SCALAR_STATE
    }


def parameters_of(section: Section, target: Target | None) -> list[Parameter]:
    """The entries that may be parameters, in their order in the file. A tied one counts once."""
    new_keys = {old: new for new, old in section.original_key.items()}
    found: dict[Any, Parameter] = {}
    for key, tensor in section.node.items():
        if not isinstance(tensor, Tensor) or not (tensor.dtype.is_floating or tensor.dtype.is_complex):
            continue
        new_key = new_keys.get(key)
        slot = target.slots.get(new_key) if target and new_key else None
        if slot.is_parameter if slot else leaf_of(key) not in _BUFFERS:
            new_shape = section.entries[new_key].shape if new_key else tensor.shape
            found.setdefault(tensor.identity, Parameter(section, key, tensor.shape, new_key, new_shape))
    return list(found.values())


def link(optimizer: dict[Any, Any], models: list[list[Parameter]]) -> list[list[Link]]:
    """For each parameter group, a link for each of its entries."""
    groups = [
        [_unlinked(optimizer, param) for param in group["params"]] for group in optimizer["param_groups"]
    ]
    everything = [parameter for model in models for parameter in model]
    by_shape: dict[Shape | None, list[Parameter]] = {None: everything}
    by_name: dict[str, list[Parameter]] = {}
    for parameter in everything:
        by_shape.setdefault(parameter.old_shape, []).append(parameter)
        by_name.setdefault(parameter.old_key, []).append(parameter)

    for group, links in zip(optimizer["param_groups"], groups, strict=True):
        names = group.get("param_names")
        if (
            isinstance(names, list)
            and len(names) == len(links)
            and all(str(name) in by_name for name in names)
        ):
            for entry, name in zip(links, names, strict=True):
                entry.possible = entry.likely = [p for p in by_name[str(name)] if entry.allows(p)]
            continue
        # One optimizer usually serves one model, but may serve several in a row.
        readings = [found for model in models if (found := _in_order(links, model))]
        readings = readings or [found for found in [_in_order(links, everything)] if found]
        for index, entry in enumerate(links):
            entry.possible = by_shape.get(entry.shape, [])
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

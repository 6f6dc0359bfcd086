"""Works out which parameter each entry of an optimizer's state belongs to.

The file does not say: an optimizer lists its parameters by position. But moments have their parameter's
shape, and a group lists its parameters in the model's order. An entry keeps every candidate that these
two facts allow, so a caller can tell a certain match from a doubtful one.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ckptcompat.core.keys import without_segments
from ckptcompat.core.optimizer_kinds import moment_shape
from ckptcompat.core.tree import Shape, Tensor
from ckptcompat.engine.optimizers.parameters import OldParameter

Wanted = TypeVar("Wanted")
Found = TypeVar("Found")


@dataclass(eq=False)
class StateMatch:
    """One entry of a parameter group, and the parameters that it may stand for."""

    state: dict[Any, Any]
    # None if the state does not show it, as when the parameter was never stepped.
    shape: Shape | None
    # The candidates by shape or name alone, and those that the order leaves.
    possible: Sequence[OldParameter] = ()
    likely: Sequence[OldParameter] = ()
    # Its group can be read as listing parameters in the order of the file's keys.
    is_in_file_order: bool = False

    def allows(self, parameter: OldParameter) -> bool:
        return self.shape in (None, parameter.old_shape)


def names_of(group: dict[Any, Any]) -> list[str] | None:
    """A group's parameters by name: `param_names` since 2.6, or `params` in a distributed checkpoint."""
    names = group.get("param_names", group["params"])
    is_named = isinstance(names, list) and len(names) == len(group["params"]) > 0
    return names if is_named and all(isinstance(name, str) for name in names) else None


def match_states(
    optimizer: dict[Any, Any], by_model: list[list[OldParameter]], wrappers: Container[str]
) -> list[list[StateMatch]]:
    """For each parameter group, a match for each of its entries."""
    groups = [[_unmatched(optimizer, x) for x in group["params"]] for group in optimizer["param_groups"]]
    everything = [parameter for parameters in by_model for parameter in parameters]
    by_shape: dict[Shape | None, list[OldParameter]] = {None: everything}
    by_name: dict[str, list[OldParameter]] = {}
    for parameter in everything:
        by_shape.setdefault(parameter.old_shape, []).append(parameter)
        by_name.setdefault(without_segments(parameter.old_key, wrappers), []).append(parameter)

    for group, matches in zip(optimizer["param_groups"], groups, strict=True):
        names = [without_segments(name, wrappers) for name in names_of(group) or ()]
        if names and all(name in by_name for name in names):
            for match, name in zip(matches, names, strict=True):
                match.possible = match.likely = [p for p in by_name[name] if match.allows(p)]
            continue
        # One optimizer usually serves one model, but may serve several in a row.
        readings = [found for parameters in by_model if (found := _in_order(matches, parameters))]
        if len(readings) == 1 and any(len(candidates) > 1 for candidates in readings[0]):
            # A frozen teacher or average that was dropped is far less likely to be the one that was trained.
            drafts = {parameter.draft for parameter in readings[0][0]}
            kept = [parameter for parameter in everything if parameter.new_key and parameter.draft in drafts]
            if len(kept) == len(matches) and (exact := _in_order(matches, kept)):
                readings = [exact]
        if not readings and (found := _in_order(matches, everything)):
            readings = [found]
        for index, match in enumerate(matches):
            match.possible, match.is_in_file_order = by_shape.get(match.shape, []), bool(readings)
            match.likely = [p for reading in readings for p in reading[index]] or match.possible
    _eliminate([match for matches in groups for match in matches])
    return groups


def _unmatched(optimizer: dict[Any, Any], param: Any) -> StateMatch:
    state = optimizer["state"].get(param) if isinstance(param, int | str | Tensor) else None
    state = state if isinstance(state, dict) else {}
    return StateMatch(state, moment_shape(state))


def earliest_in_order(
    wanted: Iterable[Wanted], pool: Iterable[Found], fits: Callable[[Wanted, Found], bool]
) -> list[Found] | None:
    """For each wanted item, the first of the pool that fits it and comes after the last one taken."""
    rest = iter(pool)
    found = [next((item for item in rest if fits(one, item)), None) for one in wanted]
    taken = [item for item in found if item is not None]
    return taken if len(taken) == len(found) else None


def _in_order(matches: list[StateMatch], pool: list[OldParameter]) -> list[list[OldParameter]] | None:
    """Each entry's candidates if the group is a subsequence of the pool."""
    places = range(len(pool))
    first = earliest_in_order(matches, places, lambda match, index: match.allows(pool[index]))
    last = earliest_in_order(matches[::-1], places[::-1], lambda match, index: match.allows(pool[index]))
    if first is None or last is None:
        return None
    spans = zip(matches, first, reversed(last), strict=True)
    return [list(filter(match.allows, pool[low : high + 1])) for match, low, high in spans]


def _eliminate(matches: list[StateMatch]) -> None:
    """Strike a parameter that is surely one entry's from the candidates of the others."""
    is_changing = True
    while is_changing:
        taken = {match.likely[0] for match in matches if len(match.likely) == 1}
        is_changing = False
        for match in matches:
            if len(match.likely) > 1:
                free = [parameter for parameter in match.likely if parameter not in taken]
                if 0 < len(free) < len(match.likely):
                    match.likely, is_changing = free, True

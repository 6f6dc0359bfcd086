"""Works out which parameter each entry of an optimizer's state belongs to.

Saved names say so. Without them an optimizer lists its parameters by position. But moments have their
parameter's shape, a group usually lists its parameters in the model's order, and a live optimizer was most
likely built as the saved one was. An entry keeps every candidate that these facts allow, so a caller can
tell a certain match from a doubtful one.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from ckptcompat.core.keys import join, without_segments
from ckptcompat.core.optimizer_kinds import class_name_of, moment_shape, shows_shapes
from ckptcompat.core.tree import Shape, Tensor
from ckptcompat.engine.optimizers.live import LiveGroup
from ckptcompat.engine.optimizers.parameters import OldParameter, ParameterMap

Shapes = tuple[Shape | None, ...]
# For each entry of a group, the parameters that it may stand for.
Reading = list[Sequence[OldParameter]]


@dataclass(eq=False)
class StateMatch:
    """One entry of a parameter group, and the parameters that it may stand for."""

    state: dict[Any, Any]
    # None if the state does not show it, as when the parameter was never stepped.
    shape: Shape | None
    # The candidates by shape or name alone, and those that the order leaves. Entries may share these lists.
    possible: Sequence[OldParameter] = ()
    likely: Sequence[OldParameter] = ()

    def allows(self, parameter: OldParameter) -> bool:
        return self.shape in (None, parameter.old_shape)


@dataclass(eq=False)
class GroupMatch:
    """One parameter group of a saved optimizer."""

    saved: dict[Any, Any]
    entries: list[StateMatch]
    live: LiveGroup | None = None
    # What told its parameters, if not the order of the keys.
    is_named: bool = False
    is_as_live: bool = False

    @property
    def shapes(self) -> Shapes:
        return tuple(entry.shape for entry in self.entries)

    @property
    def has_state(self) -> bool:
        return any(entry.state for entry in self.entries)

    @property
    def resolved(self) -> list[OldParameter] | None:
        """Its parameters, if each is certain."""
        is_certain = all(len(entry.likely) == 1 for entry in self.entries)
        return [entry.likely[0] for entry in self.entries] if is_certain else None


class Pool:
    """Parameters in an order, of which a group is taken to be a subsequence."""

    def __init__(self, parameters: list[OldParameter]) -> None:
        self.place = {parameter: index for index, parameter in enumerate(parameters)}
        self.by_shape: dict[Shape | None, list[OldParameter]] = {None: parameters}
        for parameter in parameters:
            self.by_shape.setdefault(parameter.old_shape, []).append(parameter)

    def holds(self, groups: Iterable[GroupMatch]) -> bool:
        """Whether every group can have listed its parameters in this order."""
        for group in groups:
            if group.is_named and (named := group.resolved):
                places = [self.place.get(parameter, -1) for parameter in named]
                if -1 in places or places != sorted(places):
                    return False
            elif self._earliest(group.shapes) is None:
                return False
        return True

    def reading(self, shapes: Shapes) -> Reading | None:
        if (earliest := self._earliest(shapes)) is None:
            return None
        reading: Reading = []
        end = len(self.place)
        for shape, first in zip(shapes[::-1], earliest[::-1], strict=True):
            alike = self.by_shape[shape]
            reading.append(found := alike[first : bisect_left(alike, end, key=self.place.__getitem__)])
            end = self.place[found[-1]]
        return reading[::-1]

    def _earliest(self, shapes: Shapes) -> list[int] | None:
        """For each shape, the first of that shape that comes after the last one taken."""
        found, taken = [], -1
        for shape in shapes:
            alike = self.by_shape.get(shape, [])
            found.append(index := bisect_right(alike, taken, key=self.place.__getitem__))
            if index == len(alike):
                return None
            taken = self.place[alike[index]]
        return found


def names_of(group: dict[Any, Any]) -> list[str] | None:
    """A group's parameters by name: `param_names` since 2.6, or `params` in a distributed checkpoint."""
    names = group.get("param_names", group["params"])
    is_named = isinstance(names, list) and len(names) == len(group["params"]) > 0
    return names if is_named and all(isinstance(name, str) for name in names) else None


def unmatched_groups(optimizer: dict[Any, Any], maps: list[ParameterMap]) -> list[GroupMatch]:
    def entry(param: Any) -> StateMatch:
        state = optimizer["state"].get(param) if isinstance(param, int | str | Tensor) else None
        state = state if isinstance(state, dict) else {}
        return StateMatch(state, moment_shape(state))

    groups = [GroupMatch(group, [*map(entry, group["params"])]) for group in optimizer["param_groups"]]
    entries = [entry for group in groups for entry in group.entries]
    known = (shape for parameters in maps for shape in parameters.shapes)
    if not class_name_of(optimizer) and not shows_shapes((entry.shape for entry in entries), known):
        for each in entries:
            each.shape = None
    return groups


def match_by_name(groups: list[GroupMatch], maps: list[ParameterMap], wrappers: Container[str]) -> None:
    """Names are those that the model gives, or one of its layers: `Adam(model.head.named_parameters())`."""
    names = {g: tuple(without_segments(name, wrappers) for name in names_of(g.saved) or ()) for g in groups}
    if not any(names.values()):
        return
    by_key: dict[str, list[OldParameter]] = {}
    layers_with: dict[str, set[str]] = {}
    for parameter in (parameter for parameters in maps for parameter in parameters.before):
        for key in dict.fromkeys(without_segments(key, wrappers) for key in parameter.old_keys):
            by_key.setdefault(key, []).append(parameter)
            segments = key.split(".")
            for cut in range(len(segments)):
                layers_with.setdefault(".".join(segments[cut:]), set()).add(".".join(segments[:cut]))

    @cache
    def layers(names: tuple[str, ...]) -> frozenset[str]:
        return frozenset(set.intersection(*(layers_with.get(name, set()) for name in names)))

    @cache
    def reading(names: tuple[str, ...], shapes: Shapes, within: frozenset[str]) -> Reading:
        found = ([p for layer in sorted(within) for p in by_key[join(layer, name)]] for name in names)
        pairs = zip(found, shapes, strict=True)
        return [[p for p in dict.fromkeys(each) if shape in (None, p.old_shape)] for each, shape in pairs]

    named = [group for group in groups if names[group] and layers(names[group])]
    named = [group for group in named if not group.live or group.live.is_named_by_key]
    every_name = [name for group in named for name in names[group]]
    # Names that repeat come from several layers. Otherwise one layer for all groups is the likeliest.
    shared = layers(tuple(every_name)) if named and len(set(every_name)) == len(every_name) else None
    for group in named:
        within = shared or layers(names[group])
        own = {without_segments(name, wrappers) for name in group.live.names} if group.live else set()
        if "" in within and own and own != set(names[group]):  # The live names are another layer's.
            within = frozenset([""])
        group.is_named = True
        for entry, found in zip(group.entries, reading(names[group], group.shapes, within), strict=True):
            entry.possible = entry.likely = found
        if group.live and group.resolved is None:
            _narrow_to_live(group, names[group], wrappers)


def _narrow_to_live(group: GroupMatch, names: tuple[str, ...], wrappers: Container[str]) -> None:
    """Of the layers that have parameters of these names, take the one that the live group is for."""
    origins = group.live.origins if group.live else []
    keys = {without_segments(parameter.old_key, wrappers): parameter for parameter in origins}
    for layer in (key.removesuffix(names[0]) for key in keys if f".{key}".endswith(f".{names[0]}")):
        if all(layer + name in keys for name in names):
            _take(group, [keys[layer + name] for name in names])
            return


def match_by_order(groups: list[GroupMatch], orders: list[list[OldParameter]]) -> None:
    """Match the groups that names did not. `orders` has the parameters of each model."""
    pools, together = [*map(Pool, orders)], Pool([parameter for order in orders for parameter in order])
    kept = [Pool([parameter for parameter in order if parameter.new_key]) for order in orders]

    @cache
    def reading(shapes: Shapes) -> Reading:
        # One optimizer usually serves one model, but may serve several in a row.
        found = {index: each for index, pool in enumerate(pools) if (each := pool.reading(shapes))}
        if len(found) == len(groups) == 1 and len((survivors := kept[min(found)]).place) == len(shapes):
            # A frozen teacher or average that was dropped is far less likely to be the one that was trained.
            return survivors.reading(shapes) or found[min(found)]
        if found:
            return [[p for each in column for p in each] for column in zip(*found.values(), strict=True)]
        return together.reading(shapes) or [together.by_shape.get(shape, []) for shape in shapes]

    # With live groups, the first model is theirs.
    taken = {origin for group in groups if group.live for origin in group.live.origins}
    gone = [parameter for parameter in orders[0] if parameter.new_key is None and parameter not in taken]
    for group in groups:
        if group.is_named:
            continue
        if group.live and None not in group.live.members:
            fitting = {(*x,) for x in group.live.guesses(together.place, gone) if allows(group, x)}
            group.is_as_live = len(fitting) == 1 and _take(group, [*fitting.pop()])
        if not group.is_as_live:
            for entry, found in zip(group.entries, reading(group.shapes), strict=True):
                entry.possible, entry.likely = together.by_shape.get(entry.shape, []), found
    _eliminate([entry for group in groups for entry in group.entries])


def allows(group: GroupMatch, parameters: list[OldParameter]) -> bool:
    return len(parameters) == len(group.entries) and all(map(StateMatch.allows, group.entries, parameters))


def _take(group: GroupMatch, parameters: list[OldParameter]) -> bool:
    """Make these the group's parameters, if its entries allow them."""
    if not allows(group, parameters):
        return False
    for entry, parameter in zip(group.entries, parameters, strict=True):
        entry.possible = entry.likely = [parameter]
    return True


def candidates_of(entries: Iterable[StateMatch]) -> set[OldParameter]:
    return {
        parameter for likely in {id(e.likely): e.likely for e in entries}.values() for parameter in likely
    }


def _eliminate(entries: list[StateMatch]) -> None:
    """Strike a parameter that is surely one entry's from the candidates of the others."""
    taken = {entry.likely[0] for entry in entries if len(entry.likely) == 1}
    while taken:
        entries = [entry for entry in entries if len(entry.likely) > 1]
        lists = {id(entry.likely): entry.likely for entry in entries}
        free = {key: [p for p in likely if p not in taken] or likely for key, likely in lists.items()}
        for entry in entries:
            entry.likely = free[id(entry.likely)]
        taken = {likely[0] for likely in free.values() if len(likely) == 1}

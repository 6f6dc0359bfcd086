"""Tensors that FSDP saved flat: all their values are there, and the file does not prove their shapes."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard

from ckptcompat.core import conversions
from ckptcompat.core.keys import leaf_of
from ckptcompat.core.reports import Change
from ckptcompat.core.runs import JoinedStorage, Run
from ckptcompat.core.tree import Shape, StoredTensor

FLAT_KEY = "_flat_param"
_WRAPPER = "_fsdp_wrapped_module"


class FlatStorage(JoinedStorage):
    """Marks such a tensor, for the planner to shape once it has a model."""

    def __init__(self, runs: Sequence[Run], ranks: int, owner: str) -> None:
        super().__init__(sum(run.length for run in runs), lambda: runs, owner)
        # Over how many it was spread. FSDP pads it to a multiple of that.
        self.ranks = ranks


def is_saved_flat(value: Any) -> TypeGuard[StoredTensor]:
    return isinstance(value, StoredTensor) and isinstance(value.storage, FlatStorage)


def wrapped_layers(weights: dict[Any, Any]) -> list[str]:
    """The layers that FSDP1 wrapped. It takes its segment out of the keys, and leaves it in `_metadata`."""
    metadata = getattr(weights, "_metadata", None)
    layers = metadata if isinstance(metadata, dict) else ()
    return [layer for layer in layers if isinstance(layer, str) and leaf_of(layer) == _WRAPPER]


def states_by_group(optimizer: dict[Any, Any]) -> list[list[dict[Any, Any]]]:
    """Each parameter's state, which is empty if it has none."""

    def state_of(param: Any) -> dict[Any, Any]:
        state = optimizer["state"].get(param) if isinstance(param, int | str) else None
        return state if isinstance(state, dict) else {}

    return [[*map(state_of, group["params"])] for group in optimizer["param_groups"]]


def length_of(state: dict[Any, Any]) -> int | None:
    """The number of elements in each flat moment of a state."""
    return next((value.numel for value in state.values() if is_saved_flat(value)), None)


def give_shape(state: dict[Any, Any], shape: Shape) -> None:
    state.update({name: value.reshaped(shape) for name, value in state.items() if is_saved_flat(value)})


def shape_by_order(optimizer: dict[Any, Any], shapes: Sequence[Shape]) -> bool:
    """Shape flat moments as if each group listed some of these parameters in order. False if one cannot."""
    free = dict(enumerate(shapes))
    found: list[tuple[dict[Any, Any], Shape]] = []
    for states in states_by_group(optimizer):
        lengths = [*map(length_of, states)]
        if not any(lengths):
            continue
        # Where the lengths allow it, a group is of one kind: weight decay parts matrices from vectors.
        pools = ({i: x for i, x in free.items() if (len(x) > 1) == kind} for kind in (True, False))
        readings = (list(_in_order(lengths, pool)) for pool in (*pools, free))
        if not (places := next((x for x in readings if len(x) == len(lengths)), None)):
            return False
        found += zip(states, map(free.pop, places), strict=True)
    for state, shape in found:
        give_shape(state, shape)
    return True


def doubt_of_order(key: str) -> Change:
    """What to report of the states at `key`, once they have been shaped by order."""
    message = "FSDP saved the moments flat: shaped them as if each group listed its parameters in order"
    return conversions.RANKS.change(message, key)


def _in_order(lengths: list[int | None], pool: dict[int, Shape]) -> Iterator[int]:
    """For each length, the next place in the pool that has it. None stands for any."""
    rest = iter(pool.items())
    for length in lengths:
        place = next((place for place, shape in rest if length in (None, math.prod(shape))), None)
        if place is None:
            return
        yield place

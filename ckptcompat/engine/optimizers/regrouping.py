"""Rebuilds one parameter group of an optimizer's state for the parameters that the rules left."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from ckptcompat.core.dtypes import DTYPES
from ckptcompat.core.optimizer_kinds import ADAGRAD, LBFGS, moments
from ckptcompat.core.tree import Tensor
from ckptcompat.engine.optimizers.matching import StateMatch
from ckptcompat.engine.optimizers.parameters import NewParameter, OldParameter
from ckptcompat.tensors.lazy import filled, numbers, reshaped


@dataclass
class RegroupResult:
    # The keys whose moments are now in another place or another form.
    reordered: list[str] = field(default_factory=list)
    # The parameters whose state was left out, and those that start without any.
    gone: list[str] = field(default_factory=list)
    fresh: list[str] = field(default_factory=list)
    # LBFGS's, which is of no use once any parameter has changed.
    has_lost_history: bool = False


def regroup(
    optimizer: dict[Any, Any],
    group: dict[Any, Any],
    matches: dict[OldParameter, StateMatch],
    after: list[NewParameter],
) -> RegroupResult:
    """Make a group, and its entries in the optimizer's state, those of the parameters `after`."""
    states, result = optimizer["state"], RegroupResult()
    old_ids = dict(zip(matches, group["params"], strict=True))
    is_keyed_by_name = all(isinstance(param, str) for param in group["params"])
    unused_ids = _unused_ids(optimizer)
    for param in group["params"]:
        states.pop(param, None)

    survivors = [s.origins[0] for s in after if s.lineage.is_direct]
    in_old_order = [parameter for parameter in matches if parameter.new_key]
    pairs = zip(survivors, in_old_order, strict=False)
    result.reordered = [now.new_key or "" for now, before in pairs if now is not before]
    used = {origin for new in after for origin in new.origins}
    result.gone = [parameter.old_key for parameter in matches if parameter not in used]

    new_ids = []
    for new in after:
        if new.lineage.is_direct:
            state, param = matches[new.origins[0]].state, old_ids[new.origins[0]]
        else:
            state, param = _carried(new, matches), next(unused_ids)
            if state:
                result.reordered.append(new.key)
            else:
                result.fresh.append(new.key)
                state = _initial_state(group, new)
        new_ids.append(new.key if is_keyed_by_name else param)
        if state:
            states[new_ids[-1]] = state

    group["params"] = new_ids
    if "param_names" in group:
        group["param_names"] = [new.key for new in after]
    is_flat = LBFGS.has_options(group) and any(match.state for match in matches.values())
    if (result.reordered or result.gone or result.fresh) and (is_flat or "global_state" in states):
        states.clear()
        return RegroupResult(has_lost_history=True)
    return result


def _unused_ids(optimizer: dict[Any, Any]) -> Iterator[int]:
    taken = (x for group in optimizer["param_groups"] for x in group["params"] if isinstance(x, int))
    return count(max(taken, default=-1) + 1)


def _carried(new: NewParameter, matches: dict[OldParameter, StateMatch]) -> dict[Any, Any]:
    """The state of a parameter made from others. Empty if their moments cannot go the same way."""
    carry, origins = new.lineage.carry, new.origins
    if not carry or len(origins) != len(new.lineage.origins) or not all(p in matches for p in origins):
        return {}
    found = {key: moments(matches[p].state) for key, p in zip(new.lineage.origins, origins, strict=True)}
    names = {frozenset(each) for each in found.values()}
    if len(names) != 1 or not all(matches[p].shape == p.old_shape for p in origins):
        return {}
    carried = {name: carry({key: each[name] for key, each in found.items()}) for name in names.pop()}
    # An optimizer steps its counters in place, so no two parameters may share one.
    first = matches[origins[0]].state
    state = {name: _own_copy(value) for name, value in first.items() if name not in carried}
    return state | {name: reshaped(moment, new.shape) for name, moment in sorted(carried.items())}


def _own_copy(value: Any) -> Any:
    return filled(value.dtype, value.shape, numbers(value)[0]) if isinstance(value, Tensor) else value


def _initial_state(group: dict[Any, Any], new: NewParameter) -> dict[Any, Any]:
    """The state before any step. Adagrad alone makes one when it is built, and needs it."""
    if not ADAGRAD.has_options(group):
        return {}
    start = group.get("initial_accumulator_value", 0)
    return {"step": 0, "sum": filled(DTYPES["float32"], new.shape, start if isinstance(start, float) else 0)}

"""Rebuilds one parameter group of an optimizer's state for the parameters that the rules left."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from ckptcompat.core.dtypes import DTYPES
from ckptcompat.core.tree import Tensor
from ckptcompat.engine.optimizers.matching import Link, moments
from ckptcompat.engine.optimizers.parameters import Parameter, Successor
from ckptcompat.tensors.lazy import filled, numbers, reshaped

_GONE = "left out the state of parameters that are gone"
_FRESH = "these parameters start without moments, since the file has none that could be theirs"
_HISTORY = "left out the history of LBFGS, whose flat vectors do not fit the new parameters"


@dataclass
class Outcome:
    # The keys whose moments are now in another place or another form.
    reordered: list[str] = field(default_factory=list)
    losses: dict[str, list[str]] = field(default_factory=dict)


def regroup(
    optimizer: dict[Any, Any], group: dict[Any, Any], links: dict[Parameter, Link], after: list[Successor]
) -> Outcome:
    states, outcome = optimizer["state"], Outcome()
    old_ids = dict(zip(links, group["params"], strict=True))
    is_keyed_by_name = all(isinstance(param, str) for param in group["params"])
    unused_ids = _unused_ids(optimizer)
    for param in group["params"]:
        states.pop(param, None)

    survivors = [s.origins[0] for s in after if s.lineage.is_direct]
    in_old_order = [parameter for parameter in links if parameter.new_key]
    outcome.reordered = [
        new.new_key or "" for new, old in zip(survivors, in_old_order, strict=False) if new is not old
    ]
    used = {origin for successor in after for origin in successor.origins}
    if gone := [parameter.old_key for parameter in links if parameter not in used]:
        outcome.losses[_GONE] = gone

    new_ids = []
    for successor in after:
        if successor.lineage.is_direct:
            state, param = links[successor.origins[0]].state, old_ids[successor.origins[0]]
        else:
            state, param = _carried(successor, links), next(unused_ids)
            if state:
                outcome.reordered.append(successor.key)
            else:
                outcome.losses.setdefault(_FRESH, []).append(successor.key)
                state = _initial_state(group, successor)
        new_ids.append(successor.key if is_keyed_by_name else param)
        if state:
            states[new_ids[-1]] = state

    group["params"] = new_ids
    if "param_names" in group:
        group["param_names"] = [successor.key for successor in after]
    is_flat = "history_size" in group and any(entry.state for entry in links.values())
    if (outcome.reordered or outcome.losses) and (is_flat or "global_state" in states):
        states.clear()
        return Outcome(losses={_HISTORY: []})
    return outcome


def _unused_ids(optimizer: dict[Any, Any]) -> Iterator[int]:
    taken = (
        param for group in optimizer["param_groups"] for param in group["params"] if isinstance(param, int)
    )
    return count(max(taken, default=-1) + 1)


def _carried(successor: Successor, links: dict[Parameter, Link]) -> dict[Any, Any]:
    """Empty if the moments cannot go the way that the parameter went."""
    carry, origins = successor.lineage.carry, successor.origins
    if not carry or len(origins) != len(successor.lineage.origins) or not all(p in links for p in origins):
        return {}
    found = {key: moments(links[p].state) for key, p in zip(successor.lineage.origins, origins, strict=True)}
    names = {frozenset(each) for each in found.values()}
    if len(names) != 1 or not all(links[p].shape == p.old_shape for p in origins):
        return {}
    carried = {name: carry({key: each[name] for key, each in found.items()}) for name in names.pop()}
    # An optimizer steps its counters in place, so no two parameters may share one.
    state = {name: _own_copy(value) for name, value in links[origins[0]].state.items() if name not in carried}
    return state | {name: reshaped(moment, successor.shape) for name, moment in sorted(carried.items())}


def _own_copy(value: Any) -> Any:
    return filled(value.dtype, value.shape, numbers(value)[0]) if isinstance(value, Tensor) else value


def _initial_state(group: dict[Any, Any], successor: Successor) -> dict[Any, Any]:
    """Adagrad alone makes its state when it is built, and not at its first step."""
    if "lr_decay" not in group:
        return {}
    start = group.get("initial_accumulator_value", 0)
    return {
        "step": 0,
        "sum": filled(DTYPES["float32"], successor.shape, start if isinstance(start, float) else 0),
    }

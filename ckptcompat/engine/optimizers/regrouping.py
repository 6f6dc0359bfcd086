"""Rebuilds one parameter group of an optimizer's state for the parameters that the rules left."""

from collections.abc import Container
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from ckptcompat.core.dtypes import DTYPES
from ckptcompat.core.keys import without_segments
from ckptcompat.core.optimizer_kinds import ADAGRAD, LBFGS, is_elementwise, moments
from ckptcompat.core.tree import Tensor
from ckptcompat.engine.optimizers.matching import GroupMatch, StateMatch, names_of
from ckptcompat.engine.optimizers.parameters import NewParameter, OldParameter
from ckptcompat.tensors.lazy import filled, numbers, reshaped


@dataclass
class RegroupResult:
    # Those whose saved name changed.
    renamed: list[OldParameter] = field(default_factory=list)
    # The keys whose moments are now in another place, or in another form.
    reordered: list[str] = field(default_factory=list)
    has_carried: bool = False
    # The parameters whose state was left out, and those that start without any.
    gone: list[str] = field(default_factory=list)
    fresh: list[str] = field(default_factory=list)
    # LBFGS's, which is of no use once any parameter has changed.
    has_lost_history: bool = False


class Regrouper:
    def __init__(self, optimizer: dict[Any, Any], wrappers: Container[str]) -> None:
        self._wrappers, self._states = wrappers, optimizer["state"]
        # One group's new name may be another's old one.
        self._old_ids = {
            x for group in optimizer["param_groups"] for x in group["params"] if isinstance(x, int | str)
        }
        self._unused_ids = count(max((x for x in self._old_ids if isinstance(x, int)), default=-1) + 1)

    def regroup(
        self, matched: GroupMatch, matches: dict[OldParameter, StateMatch], after: list[NewParameter]
    ) -> RegroupResult:
        """Make a group, and its entries in the optimizer's state, those of the parameters `after`."""
        group, states, result = matched.saved, self._states, RegroupResult()
        old_ids = dict(zip(matches, group["params"], strict=True))
        is_keyed_by_name = all(isinstance(param, str) for param in group["params"])
        for param in group["params"]:
            if not isinstance(param, str) or param in self._old_ids:
                states.pop(param, None)

        survivors = [s.origins[0] for s in after if s.lineage.is_direct]
        in_old_order = [parameter for parameter in matches if parameter.new_key]
        pairs = zip(survivors, in_old_order, strict=False)
        result.reordered = [now.new_key or "" for now, before in pairs if now is not before]
        used = {origin for new in after for origin in new.origins}
        result.gone = [parameter.old_key for parameter in matches if parameter not in used]

        old_names = dict(zip(matches, names_of(group) or (), strict=False))
        names = [self._name(new, old_names, matched.is_named) for new in after]
        new_ids: list[Any] = []
        for new, name in zip(after, names, strict=True):
            if new.lineage.is_direct:
                state, param = matches[new.origins[0]].state, old_ids[new.origins[0]]
                result.renamed += [new.origins[0]] if old_names.get(new.origins[0], name) != name else []
            else:
                state, param = _carried(new, matches), next(self._unused_ids)
                (result.reordered if state else result.fresh).append(new.key)
                result.has_carried |= bool(state)
                state = state or _initial_state(group, new)
            new_ids.append(name if is_keyed_by_name else param)
            if state:
                states[new_ids[-1]] = state
        self._old_ids.difference_update(new_ids)

        group["params"] = new_ids
        if "param_names" in group:
            group["param_names"] = names
        is_flat = LBFGS.has_options(group) and matched.has_state
        if (result.reordered or result.gone or result.fresh) and (is_flat or "global_state" in states):
            states.clear()
            return RegroupResult(result.renamed, has_lost_history=True)
        return result

    def _name(self, new: NewParameter, old_names: dict[OldParameter, str], is_named: bool) -> str:
        """Its name as the saved ones are given: by the model, by one of its layers, or by the author."""
        if not (new.origins and (old := old_names.get(origin := new.origins[0]))):
            return new.key
        if not is_named:
            return old
        bare = without_segments(old, self._wrappers)
        keys = [without_segments(key, self._wrappers) for key in origin.old_keys]
        if bare in keys:
            return new.key
        depth = keys[0].count(".") - bare.count(".")
        return (
            old
            if new.key.endswith(f".{bare}")
            else without_segments(new.key, self._wrappers).split(".", depth)[-1]
        )


def _carried(new: NewParameter, matches: dict[OldParameter, StateMatch]) -> dict[Any, Any]:
    """The state of a parameter made from others. Empty if their moments cannot go the same way."""
    carry, origins = new.lineage.carry, new.origins
    if not carry or len(origins) != len(new.lineage.origins) or not all(p in matches for p in origins):
        return {}
    found = {key: moments(matches[p].state) for key, p in zip(new.lineage.origins, origins, strict=True)}
    names = {frozenset(each) for each in found.values()}
    if len(names) != 1 or not all(is_elementwise(matches[p].state, p.old_shape) for p in origins):
        return {}
    carried = {name: carry({key: each[name] for key, each in found.items()}) for name in names.pop()}
    # An expert that is seldom routed to has counted fewer steps than its optimizer has taken.
    furthest = max((matches[parameter].state for parameter in origins), key=_steps)
    # An optimizer steps its counters in place, so no two parameters may share one.
    state = {name: _own_copy(value) for name, value in furthest.items() if name not in carried}
    return state | {name: reshaped(moment, new.shape) for name, moment in sorted(carried.items())}


def _steps(state: dict[Any, Any]) -> float:
    step = state.get("step")
    step = numbers(step)[0] if isinstance(step, Tensor) and step.numel == 1 else step
    return step if isinstance(step, int | float) else 0


def _own_copy(value: Any) -> Any:
    return filled(value.dtype, value.shape, numbers(value)[0]) if isinstance(value, Tensor) else value


def _initial_state(group: dict[Any, Any], new: NewParameter) -> dict[Any, Any]:
    """The state before any step. Adagrad alone makes one when it is built, and needs it."""
    if not ADAGRAD.has_options(group):
        return {}
    start = group.get("initial_accumulator_value", 0)
    return {"step": 0, "sum": filled(DTYPES["float32"], new.shape, start if isinstance(start, float) else 0)}

"""LBFGS keeps one state for all its parameters: flat vectors, and a history of pairs of them."""

import math
from typing import Any

from ckptcompat.core.optimizer_kinds import is_flat
from ckptcompat.tensors.lazy import computed, is_real, numbers, values
from ckptcompat.transforms.base import Transform
from ckptcompat.transforms.edit import Edit
from ckptcompat.transforms.patterns import Bindings

_GLOBAL = "global_state"


def _find(edit: Edit) -> tuple[Any, dict[str, Any], dict[str, Any]] | None:
    """The key of the state, the state and the one parameter group."""
    match edit.get("state"), edit.get("param_groups"):
        case dict(states), [{"history_size": int(), "params": [int(), *_]} as group]:
            for key, state in states.items():
                if isinstance(state, dict) and is_flat(state):
                    return key, state, group
    return None


def _replace(edit: Edit, old_key: Any, new_key: Any, state: dict[str, Any]) -> bool:
    others = {key: old for key, old in edit.get("state").items() if key != old_key}
    edit.put("state", others | {new_key: state})
    return True


def _history(state: dict[str, Any]) -> list[tuple[Any, Any]]:
    match state.get("old_dirs"), state.get("old_stps"):
        case list(first), list(second) if len(first) == len(second):
            pairs = list(zip(first, second, strict=True))
            if all(is_real(one) and is_real(other) and one.shape == other.shape for one, other in pairs):
                return pairs
    return []


def _as_number(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_number(item) for item in value]
    return numbers(value)[0] if is_real(value) and value.shape == () else value


class MoveState(Transform, verb="move-lbfgs-state"):
    """Moves the state from a key of its own to that of the first parameter, or back."""

    to_parameter: bool = True

    def apply(self, edit: Edit) -> bool:
        if not (found := _find(edit)) or (found[0] == _GLOBAL) != self.to_parameter:
            return False
        key, state, group = found
        if self.to_parameter:
            return _replace(edit, key, group["params"][0], state)
        return _replace(edit, key, _GLOBAL, {name: _as_number(value) for name, value in state.items()})

    def inverse(self) -> Transform:
        return MoveState(not self.to_parameter)

    def describe(self, bindings: Bindings) -> str:
        return f"moved the state {'from' if self.to_parameter else 'to'} the key {_GLOBAL}"


class OrderHistory(Transform, verb="order-lbfgs-history"):
    """Puts the gradients' changes, y, into `old_dirs` and the steps, s, into `old_stps`, or the reverse.

    The file's age cannot tell which is which, but `H_diag` can: it is `y . s / y . y` of the last pair.
    """

    gradients_first: bool = True
    summary = "swapped old_dirs and old_stps"

    def apply(self, edit: Edit) -> bool:
        if not (found := _find(edit)) or not (history := _history(found[1])):
            return False
        key, state, _ = found
        scale = _as_number(state.get("H_diag"))
        last = history[-1] if self.gradients_first else reversed(history[-1])
        y, s = (values(vector).double().flatten() for vector in last)
        if not isinstance(scale, float) or not (y.any() and s.any()):
            return False
        is_right = math.isclose(scale, y @ s / (y @ y), rel_tol=1e-3)
        is_swapped = math.isclose(scale, y @ s / (s @ s), rel_tol=1e-3)
        if is_right and is_swapped:
            edit.undecided_because = "its last step and its last change of the gradient are equally long"
        swapped = state | {"old_dirs": state["old_stps"], "old_stps": state["old_dirs"]}
        return is_swapped and _replace(edit, key, key, swapped)

    def inverse(self) -> Transform:
        return OrderHistory(not self.gradients_first)


class ComputeRo(Transform, verb="compute-lbfgs-ro"):
    """Makes `ro` one number for each pair of the history, or else a scratch list of the full length."""

    as_history: bool = True

    def apply(self, edit: Edit) -> bool:
        if not (found := _find(edit)) or "old_dirs" not in found[1]:
            return False
        key, state, group = found
        history, ro = _history(state), state.get("ro")
        if not self.as_history:
            if not isinstance(ro, list) or not len(ro) < group["history_size"] <= 1_000_000:
                return False
            scratch = [None] * group["history_size"]
            return _replace(edit, key, key, state | {"ro": ro + scratch[len(ro) :], "al": scratch})
        if isinstance(ro, list) and len(ro) == len(history) and None not in ro:
            return False
        ro = [computed(y.dtype, (), lambda y, s: 1 / (y * s).sum(), y, s) for y, s in history]
        return _replace(edit, key, key, state | {"ro": ro})

    def inverse(self) -> Transform:
        return ComputeRo(not self.as_history)

    def describe(self, bindings: Bindings) -> str:
        return "computed ro from the history" if self.as_history else "padded ro to the full history size"

"""Finds and checks the saved state for a live optimizer and scheduler.

torch matches optimizer state to parameters by position, and checks neither shapes nor the class.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ckptcompat.engine.contents import Located
from ckptcompat.engine.optimizer_links import SCALAR_STATE
from ckptcompat.engine.optimizers import ORDER_STEP
from ckptcompat.errors import IncompatibleError, UsageError
from ckptcompat.reports import Change, Finding, Grade
from ckptcompat.text import dotted
from ckptcompat.tree import Tensor

# Options that torch added later, and fills in itself when a saved state lacks them.
_LATE_OPTIONS = frozenset(
    {"amsgrad", "capturable", "centered", "decoupled_weight_decay", "differentiable", "foreach", "fused"}
    | {"initial_accumulator_value", "maximize", "nesterov"}
)
_LATE_SCHEDULER_FIELDS = frozenset({"verbose", "default_min_lr"})


def pick(kind: str, candidates: list[Located], objection: Callable[[Located], str]) -> Located:
    """The only candidate without an objection."""
    objections = {dotted(located[0]): objection(located) for located in candidates}
    fitting = [located for located in candidates if not objections[dotted(located[0])]]
    if len(fitting) > 1:
        names = ", ".join(repr(dotted(path)) for path, _ in fitting)
        raise UsageError(f"several saved states fit the {kind}", f"Name one with select_{kind}=: {names}.")
    if not fitting:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in objections.items())
        cause = f"no saved state fits the {kind} ({reasons})" if reasons else f"it holds no {kind} state"
        next_step = f"Build the {kind} as the training run did, or load the weights alone."
        raise IncompatibleError(cause, next_step, [Finding(f"{kind}-mismatch", (*objections,), cause)])
    return fitting[0]


class OptimizerFit:
    def __init__(self, optimizer: torch.optim.Optimizer, model: nn.Module, changes: list[Change]) -> None:
        self.optimizer, self.changes = optimizer, changes
        self.names = {id(parameter): name for name, parameter in model.named_parameters()}

    def objection(self, located: Located) -> str:
        path, saved = located
        sizes = [len(group["params"]) for group in saved["param_groups"]]
        live_sizes = [len(group["params"]) for group in self.optimizer.param_groups]
        if sizes != live_sizes:
            return f"its groups hold {sizes} parameters, not {live_sizes}"
        for group, live in zip(saved["param_groups"], self.optimizer.param_groups, strict=True):
            reason = self._class_objection(group) or self._order_objection(dotted(path), group, live)
            if reason := reason or self._shape_objection(saved["state"], group, live):
                return reason
        return ""

    def assumptions(self, located: Located) -> list[Change]:
        path, saved = located
        is_adam = type(self.optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        groups = saved["param_groups"]
        if is_adam and any(g.get("weight_decay") and "decoupled_weight_decay" not in g for g in groups):
            message = f"took it for the state of {type(self.optimizer).__name__}"
            hint = "Before 2.7 Adam and AdamW saved the same keys, though their weight decay differs."
            return [Change("optimizer/class", Grade.ASSUMED, message, dotted(path), hint=hint)]
        return []

    def arrange(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Put a materialized state into the order and the shapes of the live parameters."""
        for group, live in zip(saved["param_groups"], self.optimizer.param_groups, strict=True):
            group["params"] = self._ids(group, live)
            if self._is_named(group, live):
                group["param_names"] = self._live_names(live)
            for param, parameter in zip(group["params"], live["params"], strict=True):
                state = saved["state"].get(param, {})
                for name in state.keys() - SCALAR_STATE if "n_iter" not in state else ():
                    if (
                        isinstance(state[name], torch.Tensor)
                        and state[name].numel() == parameter.numel() == 1
                    ):
                        state[name] = state[name].reshape(parameter.shape)
        return saved

    def _class_objection(self, group: dict[str, Any]) -> str:
        own = type(self.optimizer)
        late = _LATE_OPTIONS | ({"momentum"} if own is torch.optim.RMSprop and "alpha" in group else set())
        if lacking := sorted(self.optimizer.defaults.keys() - group.keys() - late):
            return f"it lacks {', '.join(lacking)}, which {own.__name__} needs"
        decoupled = self.optimizer.defaults.get("decoupled_weight_decay", own is torch.optim.AdamW)
        if group.get("weight_decay") and group.get("decoupled_weight_decay", decoupled) != decoupled:
            return "it differs in whether weight decay is decoupled, as Adam does from AdamW"
        return ""

    def _order_objection(self, path: str, group: dict[str, Any], live: dict[str, Any]) -> str:
        if self._is_named(group, live):
            return ""
        about_order = [change for change in self.changes if change.rule == ORDER_STEP and change.path == path]
        if undecided := [change for change in about_order if not change.applied]:
            return undecided[0].message
        used = set(map(id, live["params"]))
        in_model_order = [name for key, name in self.names.items() if key in used]
        if about_order and in_model_order != [name for name in self._live_names(live) if name]:
            return "parameters changed places, and the optimizer does not list them in the model's order"
        return ""

    def _shape_objection(self, states: dict[Any, Any], group: dict[str, Any], live: dict[str, Any]) -> str:
        for param, parameter in zip(self._ids(group, live), live["params"], strict=True):
            state = states.get(param, {}) if isinstance(param, int | str) else None
            if not isinstance(state, dict):
                return "its state is malformed"
            shapes = {
                v.shape for name, v in state.items() if isinstance(v, Tensor) and name not in SCALAR_STATE
            }
            # Factored and flattened moments have shapes of their own.
            if len(shapes) == 1 and "n_iter" not in state and tuple(parameter.shape) not in shapes:
                (shape,) = shapes
                if not (shape in ((), (1,)) and parameter.numel() == 1):
                    name = self.names.get(id(parameter), "a parameter")
                    return (
                        f"{name} is {list(parameter.shape)}, but the moments in its place are {list(shape)}"
                    )
        return ""

    def _live_names(self, live: dict[str, Any]) -> list[str]:
        return [self.names.get(id(parameter), "") for parameter in live["params"]]

    def _is_named(self, group: dict[str, Any], live: dict[str, Any]) -> bool:
        saved = group.get("param_names")
        return isinstance(saved, list) and sorted(map(str, saved)) == sorted(self._live_names(live))

    def _ids(self, group: dict[str, Any], live: dict[str, Any]) -> list[Any]:
        if not self._is_named(group, live):
            return list(group["params"])
        by_name = dict(zip(group["param_names"], group["params"], strict=True))
        return [by_name[name] for name in self._live_names(live)]


def scheduler_objection(scheduler: Any, located: Located) -> str:
    saved, live = (
        {str(key) for key in state if str(key)[:1] != "_"} for state in (located[1], scheduler.state_dict())
    )
    if differing := sorted((saved ^ live) - _LATE_SCHEDULER_FIELDS):
        return f"it differs from {type(scheduler).__name__} in having or lacking {', '.join(differing)}"
    return ""

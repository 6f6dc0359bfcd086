"""Checks a saved state against a live optimizer.

torch matches optimizer state to parameters by position, and checks neither shapes nor the class.
"""

from collections import Counter
from typing import Any

import torch
from torch import nn

from ckptcompat.core import optimizer_kinds as kinds
from ckptcompat.core.keys import without_segments
from ckptcompat.core.parts import DictAt
from ckptcompat.core.reports import Change, Grade
from ckptcompat.core.text import dotted, summarize_keys
from ckptcompat.engine import steps
from ckptcompat.engine.optimizers.matching import names_of
from ckptcompat.engine.plan import Plan
from ckptcompat.engine.rules.loading import builtin_rules


class OptimizerFit:
    """Judges the saved states of a plan for one live optimizer."""

    def __init__(self, optimizer: torch.optim.Optimizer, model: nn.Module, plan: Plan) -> None:
        self.optimizer, self.changes = optimizer, plan.changes
        self.names = {id(parameter): name for name, parameter in model.named_parameters()}
        self._wrappers = builtin_rules().wrappers
        bare = {name: without_segments(name, self._wrappers) for name in self.names.values()}
        self._other_models = {
            dotted(path): {without_segments(key, self._wrappers) for key in node}
            for path, node in plan.parts.state_dicts
        }
        uses = Counter(bare.values())
        self._spelling = {short: name for name, short in bare.items() if uses[short] == 1}

    def objection(self, candidate: DictAt) -> str:
        """Why a saved state does not fit. Empty if it does."""
        path, saved = candidate
        sizes = [len(group["params"]) for group in saved["param_groups"]]
        live_sizes = [len(group["params"]) for group in self.optimizer.param_groups]
        if sizes != live_sizes:
            return f"its groups hold {sizes} parameters, not {live_sizes}"
        for group, live in zip(saved["param_groups"], self.optimizer.param_groups, strict=True):
            reason = self._class_objection(group, saved) or self._order_objection(dotted(path), group, live)
            if reason := reason or self._shape_objection(saved["state"], group, live):
                return reason
        return ""

    def assumptions(self, candidate: DictAt) -> list[Change]:
        path, saved = candidate
        is_adam = type(self.optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        groups = saved["param_groups"]
        if is_adam and any(g.get("weight_decay") and "decoupled_weight_decay" not in g for g in groups):
            message = f"took it for the state of {type(self.optimizer).__name__}"
            hint = "Before 2.7 Adam and AdamW saved the same keys, though their weight decay differs."
            return [Change(steps.CLASS.id, Grade.ASSUMED, message, dotted(path), hint=hint)]
        return []

    def arrange(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Put a materialized state into the order and the shapes of the live parameters."""
        for group, live in zip(saved["param_groups"], self.optimizer.param_groups, strict=True):
            has_names = "param_names" in group and self._is_named(group, live)
            group["params"] = self._ids(group, live)
            if has_names:
                group["param_names"] = self._live_names(live)
            for param, parameter in zip(group["params"], live["params"], strict=True):
                state = saved["state"].get(param, {})
                if parameter.numel() == 1 and not kinds.is_flat(state):
                    for name in state.keys() - kinds.SCALAR_STATE:
                        if isinstance(state[name], torch.Tensor) and state[name].numel() == 1:
                            state[name] = state[name].reshape(parameter.shape)
        return saved

    def _class_objection(self, group: dict[str, Any], saved: dict[str, Any]) -> str:
        own = type(self.optimizer)
        late = set(kinds.LATE_OPTIONS)
        if own is torch.optim.RMSprop and "alpha" in group:
            late.add("momentum")
        if "maximize" in group or "foreach" in group:  # From a release that had them all.
            late -= {"amsgrad", "centered", "nesterov"}
        if lacking := sorted(self.optimizer.defaults.keys() - group.keys() - late):
            return f"it lacks {', '.join(lacking)}, which {own.__name__} needs"
        if own.__module__.startswith("torch.optim"):
            options = kinds.EXCLUSIVE_OPTIONS.intersection(group) - self.optimizer.defaults.keys()
            if foreign := options | kinds.foreign_moments(own.__name__, saved):
                return f"it has {', '.join(sorted(foreign))}, which {own.__name__} does not"
        decoupled = self.optimizer.defaults.get("decoupled_weight_decay", own is torch.optim.AdamW)
        if group.get("weight_decay") and group.get("decoupled_weight_decay", decoupled) != decoupled:
            return "it differs in whether weight decay is decoupled, as Adam does from AdamW"
        return ""

    def _order_objection(self, path: str, group: dict[str, Any], live: dict[str, Any]) -> str:
        if self._is_named(group, live):
            return ""
        if (saved := self._saved_names(group)) and all(self._live_names(live)):
            others = summarize_keys(name for name in saved if name not in self._live_names(live))
            return f"a group of it is for {others}, which the same group of the optimizer lacks"
        names = {without_segments(name, self._wrappers) for name in names_of(group) or ()}
        owners = [owner for owner, keys in self._other_models.items() if names <= keys]
        if names and owners and not self._saved_names(group):
            return f"its parameters are those of {owners[0]!r}"
        about_order = [c for c in self.changes if c.rule == steps.ORDER.id and c.path == path]
        if undecided := [change for change in about_order if not change.applied]:
            return undecided[0].message
        used = set(map(id, live["params"]))
        in_model_order = [name for key, name in self.names.items() if key in used]
        if about_order and in_model_order != [name for name in self._live_names(live) if name]:
            return "parameters changed places, and the optimizer does not list them in the model's order"
        return ""

    def _shape_objection(self, states: dict[Any, Any], group: dict[str, Any], live: dict[str, Any]) -> str:
        for param, parameter in zip(self._ids(group, live), live["params"], strict=True):
            if not isinstance(param, int | str):
                return "it lists parameters as PyTorch did before 0.1.7, with no link to their moments"
            if not isinstance(state := states.get(param, {}), dict):
                return "its state is malformed"
            shape = kinds.moment_shape(state)
            if shape is None or (shape in ((), (1,)) and parameter.numel() == 1):
                continue
            if shape != tuple(parameter.shape):
                name = self.names.get(id(parameter), "a parameter")
                return f"{name} is {list(parameter.shape)}, but the moments in its place are {list(shape)}"
        return ""

    def _live_names(self, live: dict[str, Any]) -> list[str]:
        return [self.names.get(id(parameter), "") for parameter in live["params"]]

    def _saved_names(self, group: dict[str, Any]) -> list[str] | None:
        """The group's names as the model spells them. None unless it has names, and all are the model's."""
        bare = (without_segments(name, self._wrappers) for name in names_of(group) or ())
        names = [self._spelling.get(name, "") for name in bare]
        return names if names and all(names) else None

    def _is_named(self, group: dict[str, Any], live: dict[str, Any]) -> bool:
        return sorted(self._saved_names(group) or ()) == sorted(self._live_names(live)) != []

    def _ids(self, group: dict[str, Any], live: dict[str, Any]) -> list[Any]:
        if not self._is_named(group, live):
            return list(group["params"])
        by_name = dict(zip(self._saved_names(group) or (), group["params"], strict=True))
        return [by_name[name] for name in self._live_names(live)]

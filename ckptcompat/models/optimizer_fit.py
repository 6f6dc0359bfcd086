"""Checks a saved state against a live optimizer, once the plan has put it into that one's order.

torch matches optimizer state to parameters by position, and checks neither shapes nor the class.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch

from ckptcompat.core import optimizer_kinds as kinds
from ckptcompat.core.errors import IncompatibleError
from ckptcompat.core.parts import DictAt
from ckptcompat.core.reports import Change, Finding, Grade
from ckptcompat.core.text import dotted, summarize_keys
from ckptcompat.core.training_spec import OptimizerSpec
from ckptcompat.core.tree import Shape, Tensor, containers
from ckptcompat.engine import steps
from ckptcompat.tensors.bridge import is_lazy
from ckptcompat.tensors.casts import grade_of_cast
from ckptcompat.tensors.dtensors import is_dtensor, local_of

_NO_OPTIONS = {"params", "param_names"} | kinds.SCHEDULER_OPTIONS


class OptimizerFit:
    """Judges the saved states of a plan for one live optimizer."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        spec: OptimizerSpec,
        changes: list[Change],
        weights: dict[str, Any],
    ) -> None:
        self.optimizer, self.changes, self.name = optimizer, changes, type(optimizer).__name__
        self.is_torchs = spec.classes[0].startswith("torch.optim.")
        self.defaults: dict[str, Any] = getattr(optimizer, "defaults", {})
        self.parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.keys = [key for group in spec.groups for key in group]
        # A lazy layer takes its shape from the file.
        filled = {key: value.shape for key, value in weights.items() if isinstance(value, Tensor)}
        self.shapes: list[Shape | None] = [
            filled.get(key) if is_lazy(parameter) else tuple(parameter.shape)
            for key, parameter in zip(self.keys, self.parameters, strict=True)
        ]

    def objection(self, candidate: DictAt) -> str:
        """Why a saved state does not fit. Empty if it does."""
        path, saved = candidate
        own = (
            c for c in self.changes if c.rule in (steps.ORDER.id, steps.OWNER.id) and c.path == dotted(path)
        )
        doubt = next((change.message for change in own if not change.applied), "")
        if objection := self._size_objection(saved):
            return objection
        of_class = (self._class_objection(group, live) for group, live in self._groups(saved))
        if self.is_torchs and (needed := kinds.unknown_moments(self.name, saved)[1]):
            return f"it lacks {', '.join(needed)}, which {self.name} needs"
        return next(filter(None, of_class), "") or doubt or self.shape_objection(saved)

    def assumptions(self, candidate: DictAt) -> Iterator[Change]:
        path, saved = candidate
        groups, message = saved["param_groups"], f"took it for the state of {self.name}"
        is_adam = type(self.optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        if is_adam and any(g.get("weight_decay") and "decoupled_weight_decay" not in g for g in groups):
            hint = "Before 2.7 Adam and AdamW saved the same keys, though their weight decay differs."
            yield Change(steps.CLASS.id, Grade.ASSUMED, message, dotted(path), hint=hint)
        differing = {name for group in groups for name in self._lacking(group)}
        if self.is_torchs:
            differing |= kinds.unknown_moments(self.name, saved)[0]
        else:
            differing |= {
                x for group, live in self._groups(saved) for x in _extra(group, live) & kinds.CORE_OPTIONS
            }
        if differing:
            message += ", though only one of the two has these"
            yield Change(
                steps.CLASS.id, Grade.ASSUMED, message, dotted(path), tuple(sorted(map(str, differing)))
            )
        if kept := {
            name: None for group, live in self._groups(saved) for name in _other_kernels(group, live)
        }:
            message = (
                "the optimizer keeps its own values of these options, which the training run had otherwise"
            )
            hint = "Another kernel may round differently. Build it as that run did to resume bit for bit."
            yield Change(steps.KERNEL.id, Grade.ASSUMED, message, dotted(path), tuple(kept), hint)

    def adapt(self, saved: dict[str, Any], path: str) -> list[Change]:
        """Make a materialized state ready for the live parameters. Refuse one that a cast would ruin."""
        for group, live in self._groups(saved):
            if (
                _other_kernels(group, live)
                and isinstance(live.get("lr"), float)
                and torch.is_tensor(group.get("lr"))
            ):
                group["lr"] = float(group["lr"])  # Only some kernels take a tensor.
            group |= {name: live[name] for name in self._lacking(group) if name in live}
            group |= {name: live[name] for name in kinds.KERNEL_OPTIONS if name in live}
            group |= {name: live[name] for name in kinds.SCHEDULER_OPTIONS & (live.keys() - group.keys())}
        casts: dict[Grade | None, list[str]] = {}
        for key, parameter, shape, state in zip(
            self.keys, self.parameters, self.shapes, _states(saved), strict=True
        ):
            if shape in ((), (1,)) and self.is_torchs and not (kinds.is_flat(state) or is_dtensor(parameter)):
                moments = (n for n in state.keys() - kinds.SCALAR_STATE if torch.is_tensor(state[n]))
                state |= {name: state[name].reshape(shape) for name in moments if state[name].numel() == 1}
            if parameter.is_floating_point():
                nested = containers({name: value for name, value in state.items() if name != "step"})
                values = (
                    v for _, node in nested for v in (node.values() if isinstance(node, dict) else node)
                )
                others = (v for v in values if torch.is_tensor(v) and v.dtype != parameter.dtype)
                for grade in {grade_of_cast(local_of(tensor), parameter.dtype) for tensor in others}:
                    casts.setdefault(grade, []).append(key or "a parameter")
        return self._judge_casts(casts, path)

    def _judge_casts(self, casts: dict[Grade | None, list[str]], path: str) -> list[Change]:
        overflows, rounded = casts.get(None, []), casts.get(Grade.LOSSY, [])
        if (
            getattr(type(self.optimizer), "load_state_dict", None)
            is not torch.optim.Optimizer.load_state_dict
        ):
            # Such an optimizer may keep float32 moments for its half-precision parameters.
            message = f"these parameters' moments overflow if {self.name} casts them to the model's dtype"
            return (
                [Change(steps.CAST.id, Grade.UNDECIDED, message, path, tuple(overflows))] if overflows else []
            )
        if overflows:
            cause = f"the moments of these parameters do not fit their dtype: {summarize_keys(overflows)}"
            next_step = "Resume with the dtype that the moments have, or load the weights alone."
            raise IncompatibleError(cause, next_step, [Finding("dtype-overflow", tuple(overflows), cause)])
        message = "cast the moments to their parameters' dtype"
        return [Change(steps.CAST.id, Grade.LOSSY, message, path, tuple(rounded))] if rounded else []

    def _groups(self, saved: dict[str, Any]) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        return zip(saved["param_groups"], self.optimizer.param_groups, strict=True)

    def _lacking(self, group: dict[str, Any]) -> list[str]:
        late = set(kinds.LATE_OPTIONS)
        if type(self.optimizer) is torch.optim.RMSprop and "alpha" in group:
            late.add("momentum")
        if "maximize" in group or "foreach" in group:  # From a release that had them all.
            late -= {"amsgrad", "centered", "nesterov"}
        return sorted(self.defaults.keys() - group.keys() - late)

    def _class_objection(self, group: dict[str, Any], live: dict[str, Any]) -> str:
        # Other libraries add options too. Then the saved ones are all among the live ones.
        lacking = self._lacking(group)
        if lacking and (self.is_torchs or _extra(group, live) or kinds.CORE_OPTIONS.intersection(lacking)):
            return f"it lacks {', '.join(lacking)}, which {self.name} needs"
        if self.is_torchs and (foreign := kinds.EXCLUSIVE_OPTIONS.intersection(group) - live.keys()):
            return f"it has {', '.join(sorted(foreign))}, which {self.name} does not"
        is_adamw = isinstance(self.optimizer, torch.optim.AdamW)
        decoupled = live.get("decoupled_weight_decay", is_adamw)
        if group.get("weight_decay") and group.get("decoupled_weight_decay", decoupled) != decoupled:
            return "it differs in whether weight decay is decoupled, as Adam does from AdamW"
        return ""

    def shape_objection(self, saved: dict[str, Any]) -> str:
        """Why its moments cannot be those of the parameters in their places, whatever its class."""
        if objection := self._size_objection(saved):
            return objection
        if not all(
            isinstance(param, int | str) for group in saved["param_groups"] for param in group["params"]
        ):
            return "it lists parameters as PyTorch did before 0.1.7, with no link to their moments"
        if not all(isinstance(state, dict) for state in _states(saved)):
            return "its state is malformed"
        if isinstance(self.optimizer, torch.optim.LBFGS):
            return self._length_objection(saved)
        shown = [*map(kinds.moment_shape, _states(saved))]
        if not self.is_torchs and any("rank" in group for group in saved["param_groups"]):
            return ""  # Its moments are those of a projection, as in GaLore.
        is_strict = self.is_torchs or kinds.shows_shapes(shown, (s for s in self.shapes if s is not None))
        for key, shape, found, state in zip(self.keys, self.shapes, shown, _states(saved), strict=True):
            if found is None or shape is None or found == shape or {found, shape} == {(), (1,)}:
                continue
            if is_strict or not any(_may_summarize(t, shape) for t in kinds.moments(state).values()):
                return (
                    f"{key or 'a parameter'} is {list(shape)}, but the moments in its place are {list(found)}"
                )
        return ""

    def _size_objection(self, saved: dict[str, Any]) -> str:
        sizes = [len(group["params"]) for group in saved["param_groups"]]
        live_sizes = [len(group["params"]) for group in self.optimizer.param_groups]
        if sizes != live_sizes:
            return f"its groups hold {_sizes(sizes)} parameters, not {_sizes(live_sizes)}"
        return ""

    def _length_objection(self, saved: dict[str, Any]) -> str:
        sizes = zip(self.parameters, self.shapes, strict=True)
        length = sum(math.prod(shape or ()) * (2 if p.is_complex() else 1) for p, shape in sizes)
        for state in _states(saved):
            if isinstance(direction := state.get("d"), Tensor) and direction.numel != length:
                return f"its history is of {direction.numel:,} values, but the parameters hold {length:,}"
        return ""


def _sizes(sizes: list[int]) -> str:
    return str(sizes) if len(sizes) <= 10 else f"{sum(sizes):,} (in {len(sizes):,} groups)"


def _states(saved: dict[str, Any]) -> Iterator[Any]:
    """The state of each parameter, in the order of the groups."""
    return (saved["state"].get(param, {}) for group in saved["param_groups"] for param in group["params"])


def _extra(group: dict[str, Any], live: dict[str, Any]) -> set[str]:
    return group.keys() - live.keys() - _NO_OPTIONS


def _other_kernels(group: dict[str, Any], live: dict[str, Any]) -> list[str]:
    def meaning(name: str, value: object) -> object:
        return value if name == "foreach" else bool(value)  # Only there is None a choice of its own.

    shared = (name for name in kinds.KERNEL_OPTIONS if name in group and name in live)
    return [name for name in shared if meaning(name, group[name]) != meaning(name, live[name])]


def _may_summarize(tensor: Tensor, shape: Shape) -> bool:
    """Whether it could be kept for a parameter of this shape: flattened, or for some of its axes."""
    return tensor.numel == math.prod(shape) or set(tensor.shape) <= {1, *shape, math.prod(shape[1:])}

"""Finds and checks the saved state for a live optimizer, scheduler and gradient scaler."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch

from ckptcompat.core.conversions import LEFT_OUT
from ckptcompat.core.errors import IncompatibleError, UsageError
from ckptcompat.core.parts import DictAt, is_optimizer
from ckptcompat.core.reports import Change, Finding, Grade
from ckptcompat.core.text import dotted
from ckptcompat.core.training_spec import OptimizerSpec, SchedulerSpec, TrainingSpec
from ckptcompat.core.tree import Select, TreePath, containers
from ckptcompat.engine import steps
from ckptcompat.engine.optimizers.owners import nearness
from ckptcompat.engine.plan import Plan
from ckptcompat.models import scheduler_fit
from ckptcompat.models.optimizer_fit import OptimizerFit
from ckptcompat.models.revival import Reviver
from ckptcompat.models.sharding.shards import Shards
from ckptcompat.models.training import Training


class Resumption:
    """Chooses the saved state of each live object, and reads it."""

    def __init__(
        self,
        plan: Plan,
        training: Training,
        spec: TrainingSpec,
        reviver: Reviver,
        shards: Shards,
        read: list[Change],
    ) -> None:
        self._plan, self._reviver, self._shards = plan, reviver, shards
        # Why reading left out a whole entry, by its key.
        self._lost = {c.keys[0]: c.message for c in read if c.rule == LEFT_OUT.id and len(c.keys) == 1}
        # Each live object with the state that it is to load, where those were saved, and what was assumed.
        self.states: list[tuple[Any, dict[str, Any]]] = []
        self.paths: list[TreePath] = []
        self.changes: list[Change] = []
        optimizer = self._optimizer(training.optimizer, spec.optimizer) if spec.optimizer else None
        if spec.scheduler:
            self._scheduler(training.scheduler, spec.scheduler, training.select_scheduler, optimizer)
        if training.scaler is not None and training.scaler.state_dict():  # A disabled one takes nothing.
            self._scaler(training.scaler)

    def _optimizer(self, optimizer: Any, spec: OptimizerSpec) -> DictAt:
        if live := _own_layout(optimizer):
            found = self._pick(
                "optimizer", self._like(live, spec.select), lambda x: self._layout_objection(live, x)
            )
            self._shards.refuse_own_layout(optimizer, found[1], found[0])
            self._take(optimizer, found[0], self._reviver.state(found[1], live, found[0]))
            return found
        fit = OptimizerFit(
            optimizer, spec, self._plan.changes, self._plan.fit.matched if self._plan.fit else {}
        )
        found = self._pick("optimizer", _selected(self._plan.parts.optimizers, spec.select), fit.objection)
        self.changes += fit.assumptions(found)
        self._take(optimizer, found[0], state := self._optimizer_state(optimizer, *found))
        self.changes += fit.adapt(state, dotted(found[0]))
        return found

    def _layout_objection(self, live: dict[Any, Any], candidate: DictAt) -> str:
        if candidate[1].keys() != live.keys():
            return f"it does not have the entries {', '.join(map(str, live))}"
        is_same = self._plan.keeps_parameters
        return (
            "" if is_same else "the parameters changed, and a state in a layout of its own cannot follow them"
        )

    def _scheduler(
        self, scheduler: Any, spec: SchedulerSpec, select: Select | None, optimizer: DictAt | None
    ) -> None:
        def objection(candidate: DictAt) -> str:
            if optimizer and select is None:
                return scheduler_fit.objection(spec, live, candidate[1]) or scheduler_fit.other_owner(
                    candidate, optimizer, self._plan.parts.optimizers
                )
            return scheduler_fit.objection(spec, live, candidate[1])

        live, known = scheduler.state_dict(), self._plan.parts.schedulers
        if select is None and spec.classes[0].startswith("torch.optim."):
            candidates = known
        else:
            candidates = self._like(live, select, known) or known or self._called("sched")
        path, saved = self._pick("scheduler", candidates, objection)
        self._take(
            scheduler, path, self._reviver.state(saved, getattr(scheduler, "__dict__", {}) | live, path)
        )
        if fields := scheduler_fit.differing_fields(live, saved):
            message = (
                f"took it for the state of {type(scheduler).__name__}, though only one of the two has these"
            )
            self.changes.append(
                Change(steps.CLASS.id, Grade.ASSUMED, message, dotted(path), tuple(sorted(fields)))
            )
        if optimizer is None and scheduler_fit.is_elsewhere(scheduler, saved):
            message = (
                "the scheduler has moved the learning rate, but the rate itself is the optimizer's state"
            )
            hint = "Pass optimizer= too, or load it yourself."
            self.changes.append(Change(steps.RATE.id, Grade.UNDECIDED, message, dotted(path), hint=hint))

    def _scaler(self, scaler: Any) -> None:
        saved = self._plan.parts.scalers
        if not saved and (empty := [path for path, node in self._called("scaler") if not node]):
            message = "the saved scaler was disabled, so this one starts from its initial scale"
            self.changes.append(Change(steps.SCALER.id, Grade.ASSUMED, message, dotted(empty[0])))
        else:
            path, state = self._pick("scaler", saved, lambda _: "")
            self._take(scaler, path, self._reviver.state(state, scaler.state_dict(), path))

    def _dicts(self) -> list[DictAt]:
        return [(path, node) for path, node in containers(self._plan.root) if isinstance(node, dict)]

    def _called(self, word: str) -> list[DictAt]:
        return [(path, node) for path, node in self._dicts() if word in dotted(path[-1:]).lower()]

    def _like(
        self, live: dict[Any, Any], select: Select | None, known: Sequence[DictAt] = ()
    ) -> list[DictAt]:
        """The selected dict, or those with the keys of a live state. Only torch's have telltale fields."""
        members = {id(node) for _, node in self._plan.parts.inner_schedulers}
        dicts = [(path, node) for path, node in self._dicts() if id(node) not in members]
        alike = [(path, node) for path, node in dicts if node and node.keys() == live.keys()]
        return alike if select is None else _selected(dicts, select, choices=[*known, *alike])

    def _pick(self, kind: str, candidates: list[DictAt], objection: Callable[[DictAt], str]) -> DictAt:
        """The only candidate without an objection, or of several, the one saved beside the weights."""
        objections = {dotted(candidate[0]): objection(candidate) for candidate in candidates}
        fitting = [candidate for candidate in candidates if not objections[dotted(candidate[0])]]
        if not fitting:
            reasons = "; ".join(f"{name}: {reason}" for name, reason in list(objections.items())[:10])
            cause = f"no saved state fits the {kind} ({reasons})" if reasons else f"it holds no {kind} state"
            next_step = f"Build the {kind} as the training run did, or load the weights alone."
            if not candidates:
                next_step = "Name the file or folder that has it, or load the weights alone."
            if not candidates and kind in self._lost:
                cause, next_step = f"{cause}: reading {self._lost[kind]}", "Load the weights alone."
                raise IncompatibleError(cause, next_step, [Finding(f"{kind}-mismatch", (), cause)])
            if kind == "optimizer" and any(
                c.rule == steps.ORDER.id and not c.applied for c in self._plan.changes
            ):
                next_step += " If its order is the saved one, take its state from ckptcompat.load(source)."
            if kind != "scaler" and len(candidates) != 1:
                next_step += (
                    f" If you know its state, or its member of an archive, name it with select_{kind}=."
                )
            raise IncompatibleError(cause, next_step, [Finding(f"{kind}-mismatch", (*objections,), cause)])
        weights = self._plan.selected.path if self._plan.selected else ()
        most = max(nearness(path, weights) for path, _ in fitting)
        nearest = [found for found in fitting if nearness(found[0], weights) == most]
        if any(node != nearest[0][1] for _, node in nearest):
            names = ", ".join(repr(dotted(path)) for path, _ in nearest[:10])
            how = (
                "Load one yourself from ckptcompat.load"
                if kind == "scaler"
                else f"Name one with select_{kind}="
            )
            raise UsageError(f"several saved states fit the {kind}", f"{how}: {names}.")
        return nearest[0]

    def _take(self, holder: Any, path: TreePath, state: dict[Any, Any]) -> None:
        self.states.append((holder, state))
        self.paths.append(path)

    def _optimizer_state(self, optimizer: Any, path: TreePath, saved: dict[Any, Any]) -> dict[Any, Any]:
        pairs = enumerate(zip(saved["param_groups"], optimizer.param_groups, strict=True))
        groups = [self._reviver.state(*pair, (*path, "param_groups", index)) for index, pair in pairs]
        ids = (param for group in saved["param_groups"] for param in group["params"])
        live = dict(zip(ids, (p for group in optimizer.param_groups for p in group["params"]), strict=True))
        # What an optimizer keeps once it has stepped shows the classes of the objects in its state.
        kept = {key: getattr(optimizer, "state", {}).get(parameter, {}) for key, parameter in live.items()}
        others = {key: state for key, state in saved["state"].items() if key not in kept}
        result = self._reviver.state(saved | {"state": others, "param_groups": []}, {}, path)
        placed = self._shards.moments(saved["state"], live)
        for key, state in saved["state"].items():
            if key in kept:
                split = placed.get(key, {})
                rest = self._shards.apart({name: x for name, x in state.items() if name not in split})
                result["state"][key] = (
                    dict(state) | self._reviver.state(rest, kept[key], (*path, "state", key)) | split
                )
        return result | {"param_groups": groups}


def _own_layout(optimizer: Any) -> dict[Any, Any] | None:
    """An optimizer's state, if it does not have torch's two entries."""
    if getattr(type(optimizer), "state_dict", None) is not torch.optim.Optimizer.state_dict and hasattr(
        optimizer, "state_dict"
    ):
        with suppress(RuntimeError):  # ZeroRedundancyOptimizer has none until the ranks have joined theirs.
            state = optimizer.state_dict()
            return state if isinstance(state, dict) and not is_optimizer(state) else None
    return None


def _selected(
    candidates: list[DictAt], select: Select | None, choices: list[DictAt] | None = None
) -> list[DictAt]:
    chosen = [(path, node) for path, node in candidates if select in (None, path, dotted(path))]
    if select is not None and not chosen:
        names = dict.fromkeys(repr(dotted(path)) for path, _ in (candidates if choices is None else choices))
        raise UsageError(
            f"there is no such saved state as {select!r}", f"The choices are: {', '.join(names) or 'none'}."
        )
    return chosen

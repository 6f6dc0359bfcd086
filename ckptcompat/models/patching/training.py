"""The `load_state_dict` of optimizers and schedulers under the patch."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ckptcompat.core import originals
from ckptcompat.core.errors import IncompatibleError
from ckptcompat.core.parts import CheckpointParts, find_parts, is_optimizer
from ckptcompat.core.reports import Change, Finding, Grade
from ckptcompat.core.text import describe_exception, dotted
from ckptcompat.core.tree import TreePath
from ckptcompat.engine import steps
from ckptcompat.engine.optimizers.following import follow_parameters
from ckptcompat.engine.optimizers.rules import rewrite_training
from ckptcompat.models import scheduler_fit
from ckptcompat.models.bypass import unpatched
from ckptcompat.models.optimizer_fit import OptimizerFit
from ckptcompat.models.patching.files import SavedFile, fingerprint, samples
from ckptcompat.models.patching.owners import (
    Owner,
    as_one,
    foreseen_owners,
    loaded_owners,
    origins,
    parameters_of,
)
from ckptcompat.models.patching.session import Load, Session, dated, own_work
from ckptcompat.models.patching.weights import WeightLoads
from ckptcompat.models.rebuilding.known import SCHEDULER_METHODS
from ckptcompat.models.rebuilding.stand_ins import Inert
from ckptcompat.models.revival import Reviver
from ckptcompat.models.training import Training
from ckptcompat.tensors.bridge import Materializer, borrow

# An override, a wrapper or a chain passes on a state that is migrated already.
_loading: ContextVar[tuple[bool, ...]] = ContextVar("loading", default=())


class _Unfollowable(IncompatibleError, ValueError):
    """Torch raises ValueError for a state that does not fit, and programs catch that."""


class _Early(NamedTuple):
    """An optimizer that got its state from a file, and whose models may get their weights only later."""

    file: SavedFile
    path: TreePath
    # Samples of its state right after the load.
    mark: str
    # For the parameters whose state has moved already, the keys in the file that it has followed.
    followed: dict[int, tuple[str, ...]]


@dataclass
class _Verdict:
    migrated: Mapping[Any, Any] | None = None
    changes: list[Change] = field(default_factory=list)
    has_moved: bool = False
    objection: str = ""


class TrainingLoads:
    def __init__(self, session: Session, weights: WeightLoads) -> None:
        self._session, self._weights = session, weights
        self._early: Any = WeakIdKeyDictionary()
        # For each set of parameters that an optimizer was loaded for, a hash of their ids.
        self._loaded: deque[int] = deque(maxlen=64)

    def load(self, holder: Any, state: Mapping[Any, Any], load: Load) -> Any:
        is_for_optimizer = isinstance(holder, Optimizer)
        if is_for_optimizer in _loading.get() or (is_for_optimizer and not is_optimizer(dict(state))):
            return load(state)
        token = _loading.set((*_loading.get(), is_for_optimizer))
        try:
            return (self._optimizer if is_for_optimizer else self._scheduler)(holder, state, load)
        finally:
            _loading.reset(token)

    def catch_up(self, model: nn.Module) -> None:
        """Have the optimizers that were loaded before this model follow its weights now."""
        if not (self._early and (last := self._weights.last.get(model)) and last.trail):
            return
        for optimizer, early in [*self._early.items()]:
            owners = loaded_owners(optimizer, early.file, self._weights)
            if not any(owner is model for owner, _ in owners):
                continue
            if _mark(optimizer) != early.mark:  # It has trained since.
                del self._early[optimizer]
                continue
            if any(early.followed.get(number, keys) != keys for number, keys in origins(owners).items()):
                del self._early[optimizer]
                cause = "the optimizer's state was arranged for other weights than the model has now got"
                change = Change(steps.ORDER.id, Grade.UNDECIDED, cause, hint="Load the optimizer last.")
                if last.trail.saved.file is early.file:
                    raise _refusal(cause, change.hint, early.file)
                self._session.announce(early.file.name, [change])
            elif waiting := [owner for owner in owners if early.followed.keys().isdisjoint(origins([owner]))]:
                state = optimizer.state_dict()
                verdict = self._judge(optimizer, state, (early.file, early.path), waiting, with_rules=False)
                self._session.announce(early.file.name, verdict.changes)
                if verdict.migrated is not None:
                    with unpatched():
                        optimizer.load_state_dict(dict(verdict.migrated))
                    followed, mark = early.followed | origins(waiting), _mark(optimizer)
                    self._early[optimizer] = early._replace(mark=mark, followed=followed)

    def _optimizer(self, optimizer: Optimizer, state: Mapping[Any, Any], load: Load) -> Any:
        found = self._session.files.state_of(state)
        if (members := hash(tuple(parameters_of(optimizer)))) not in self._loaded:
            self._loaded.append(members)
            found = found or self._from_outside(optimizer, state)
        if not found and _has_every_option(optimizer, state):
            return load(state)
        owners = loaded_owners(optimizer, found[0], self._weights) if found else []
        from_its_file = [owner for owner in owners if found and owner[1].saved.file is found[0]]
        is_settled = origins(from_its_file).keys() >= parameters_of(optimizer).keys()
        if found and not owners:
            owners = foreseen_owners(optimizer, found[0], self._weights)
        verdict = self._judge(optimizer, state, found, owners, with_rules=True)
        name, before = found[0].name if found else type(optimizer).__name__, optimizer.param_groups
        self._session.announce(name, verdict.changes)
        result = load(state if verdict.migrated is None else verdict.migrated)
        if not verdict.objection:  # Options that the class has gained, and does not fill in itself.
            for old, group in zip(before, optimizer.param_groups, strict=False):
                gained = getattr(optimizer, "defaults", {}).keys() & old.keys() - group.keys()
                group.update({option: old[option] for option in gained})
        if found and not is_settled:
            followed = origins(owners) if verdict.has_moved else {}
            self._early[optimizer] = _Early(*found, _mark(optimizer), followed)
        elif found:
            self._early.pop(optimizer, None)
        return result

    def _from_outside(
        self, optimizer: Optimizer, state: Mapping[Any, Any]
    ) -> tuple[SavedFile, TreePath] | None:
        """A file for a state that was read past the patch. One that this program has made needs no change."""
        if getattr(optimizer, "state", None) or not state["state"]:
            return None
        with own_work():
            return SavedFile(type(optimizer).__name__, dated(borrow(state))), ()

    def _judge(
        self,
        optimizer: Optimizer,
        state: Mapping[Any, Any],
        found: tuple[SavedFile, TreePath] | None,
        owners: list[Owner],
        with_rules: bool,
    ) -> _Verdict:
        try:
            return self._verdict(optimizer, state, found, owners, with_rules)
        except _Unfollowable:
            raise
        except Exception as error:  # An author's optimizer may keep anything, and may well load it.
            message = f"this state goes to the optimizer unchecked, since {describe_exception(error)}"
            return _Verdict(None, [Change(steps.CLASS.id, Grade.UNDECIDED, message)], objection=message)

    def _verdict(
        self,
        optimizer: Optimizer,
        state: Mapping[Any, Any],
        found: tuple[SavedFile, TreePath] | None,
        owners: list[Owner],
        with_rules: bool,
    ) -> _Verdict:
        settings, path = self._session.settings, found[1] if found else ()
        with own_work(), originals.remembered() as kept:
            checkpoint = borrow({**state, "state": dict(state.get("state", {}))})
            if not is_optimizer(node := checkpoint.root):
                return _Verdict()
            age = (found[0].provenance if found else dated(checkpoint)).age
            model, *drafts = as_one(optimizer, owners) if owners else (nn.Module(),)
            parts = CheckpointParts([(draft.path, draft.node) for draft in drafts], [(path, node)])
            # The program has said whose state it is.
            live = Training(optimizer, select_optimizer=path).describe(model)
            assert live.optimizer is not None
            changes = follow_parameters(parts, drafts, settings.rules.wrappers, live.optimizer)
            has_moved = any(change.applied for change in changes) and not _is_same(node, state)
            is_migrated = any(change.applied for _, trail in owners for change in trail.changes)
            fit = OptimizerFit(optimizer, live.optimizer, changes, {})
            if has_moved and not is_migrated and (guess := _guessed_move(changes, fit, state)):
                verdict = self._verdict(optimizer, state, found, [], with_rules)
                return replace(verdict, changes=[guess, *verdict.changes])
            if with_rules:
                changes += rewrite_training(parts, age, settings, set(), live)
            objection = fit.objection((path, node))
            doubts = [c for c in changes if c.rule == steps.ORDER.id and not c.applied]
            # Where torch would have refused the weights, nobody counts on what it does with the moments.
            if doubts and found and is_migrated:
                next_step = f"{doubts[0].hint} Or start with a new optimizer.".lstrip()
                raise _refusal(f"no saved state fits the optimizer: {doubts[0].message}", next_step, found[0])
            if objection and not doubts and _sizes(node["param_groups"]) == _sizes(optimizer.param_groups):
                changes.append(_of_another_class(optimizer, objection, path))
            if not any(change.applied for change in changes):
                return _Verdict(None, changes, objection=objection)
            migrated = Reviver(kept, Materializer(), []).state(node, {}, path)
            return _Verdict(migrated, changes, has_moved, objection)

    def _scheduler(self, scheduler: Any, state: Mapping[Any, Any], load: Load) -> Any:
        found = self._session.files.state_of(state)
        live = vars(scheduler)
        if not found and all(type(state.get(k)) is type(v) for k, v in live.items() if k != "optimizer"):
            return load(state)
        with own_work(), originals.remembered() as kept:
            checkpoint, path = borrow(_with_named_functions(state)), found[1] if found else ()
            parts = find_parts(checkpoint.root)
            age = (found[0].provenance if found else dated(checkpoint)).age
            spec = Training(scheduler=scheduler).describe(nn.Module())
            changes = rewrite_training(parts, age, self._session.settings, set(), spec)
            if any(change.applied for change in changes):
                state = Reviver(kept, Materializer(), []).state(checkpoint.root, {}, path)
        assert spec.scheduler is not None
        is_torchs = found and spec.scheduler.classes[0].startswith("torch.optim.")
        if is_torchs and (
            reason := scheduler_fit.objection(spec.scheduler, scheduler.state_dict(), dict(state))
        ):
            changes.append(_of_another_class(scheduler, reason, path))
        # A stand-in would replace a field or hide a method, and fail only at the next step.
        if inert := [
            k for k, v in state.items() if isinstance(v, Inert) and callable(getattr(scheduler, k, None))
        ]:
            state = {key: value for key, value in state.items() if key not in inert}
            message = "kept the live function, which may not be the one that was saved"
            changes.append(Change(steps.OBJECT.id, Grade.ASSUMED, message, dotted(path), tuple(inert)))
        self._session.announce(found[0].name if found else type(scheduler).__name__, changes)
        return load(state)


def _guessed_move(changes: list[Change], fit: OptimizerFit, state: Mapping[Any, Any]) -> Change | None:
    """A notice in the place of a move that nothing proves, if torch's own result may be right.

    The program may list its parameters by hand, in an order that the model has only now come to share.
    """
    moves = [change for change in changes if change.rule == steps.ORDER.id and change.applied]
    if all(move.grade is Grade.EXACT for move in moves):
        return None
    if fit.shape_objection(borrow(dict(state)).root):
        return None
    message = "the model orders its parameters otherwise than the file, and the moments stay in their places"
    hint = (
        "That is wrong if the optimizer was built from model.parameters(). "
        "Then load both with ckptcompat.load_state_dict(model, file, optimizer=), which moves them."
    )
    keys = tuple(key for move in moves for key in move.keys)
    return Change(steps.ORDER.id, Grade.UNDECIDED, message, moves[0].path, keys, hint)


def _with_named_functions(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """Rules know a saved curve by its dotted name, which is how a file that is read as data gives it."""
    named = dict(state)
    for key in named.keys() & {"scale_fn", "anneal_func"}:
        if isinstance(value := named[key], Inert):
            named[key] = value.__absent__.name
        elif getattr(value, "__name__", None) in SCHEDULER_METHODS:
            named[key] = f"{value.__module__}.{value.__qualname__}"
    if isinstance(members := named.get("_schedulers"), list):
        named["_schedulers"] = [_with_named_functions(x) if isinstance(x, Mapping) else x for x in members]
    return named


def _mark(optimizer: Optimizer) -> str:
    """It changes with each step. Not from `state_dict`, which runs hooks and may wait for other ranks."""
    kept = (getattr(optimizer, "state", {}).get(parameter) for parameter in parameters_of(optimizer).values())
    return repr([[*samples(entry)] for entry in kept if isinstance(entry, Mapping)])


def _sizes(groups: list[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]


def _has_every_option(optimizer: Optimizer, state: Mapping[Any, Any]) -> bool:
    """Whether its groups are as today's class writes them."""
    options = getattr(optimizer, "defaults", {}).keys()
    return all(options <= group.keys() for group in state["param_groups"])


def _is_same(node: dict[Any, Any], state: Mapping[Any, Any]) -> bool:
    return fingerprint(Materializer().tree(node)) == fingerprint(state)


def _of_another_class(holder: object, reason: str, path: TreePath) -> Change:
    message = f"this may not be the state of this {type(holder).__name__}: {reason}"
    return Change(steps.CLASS.id, Grade.UNDECIDED, message, dotted(path))


def _refusal(cause: str, next_step: str, file: SavedFile) -> IncompatibleError:
    error = _Unfollowable(cause, next_step, [Finding("optimizer-mismatch", (), cause)])
    error.file = file.name
    return error

"""Refuses a load that DeepSpeed would undo. It is not imported here: a program that uses it has done so."""

import sys
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from ckptcompat.core.errors import IncompatibleError
from ckptcompat.core.reports import Finding
from ckptcompat.core.text import summarize_keys
from ckptcompat.models.describe import state_of
from ckptcompat.models.instances import instances_of

# Where DeepSpeed's optimizers list the parameters of which they keep master copies.
_MASTERED = "bit16_groups", "bf16_groups", "fp16_groups"
_BEFORE_INITIALIZE = (
    "Build the model anew, and load its weights before deepspeed.initialize. "
    "DeepSpeed takes moments only from its own checkpoints: resume one with engine.load_checkpoint."
)
_GATHERED = (
    "Before deepspeed.initialize, load inside "
    "`with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):`, on every rank."
)


def refuse_mastered(model: nn.Module, keys: Collection[str]) -> None:
    """Frozen weights and buffers have no master copy, so those alone can be loaded."""
    if "deepspeed" not in sys.modules:
        return
    mastered, live = _mastered(), state_of(model)
    if held := [key for key in keys if id(live.get(key)) in mastered]:
        raise _undone(held)


def refuse_partitioned(model: nn.Module, optimizer: Any) -> None:
    """What shows before any key is matched."""
    if "deepspeed" not in sys.modules:
        return
    wrappers = [engine.optimizer for engine in _engines() if _groups_of(engine.optimizer)]
    theirs = {id(layer) for wrapper in wrappers for layer in _layers(wrapper)}
    if any(_groups_of(layer) or id(layer) in theirs for layer in _layers(optimizer)):
        cause = "DeepSpeed has flattened this optimizer's parameters, and keeps their state itself"
        raise _refusal(cause, _BEFORE_INITIALIZE, [], "optimizer-mismatch")
    named: dict[str, Any] = dict(model.named_parameters())
    if away := [name for name, p in named.items() if hasattr(p, "ds_id") and p.shape != p.ds_shape]:
        mastered = _mastered()
        if held := [name for name in named if id(named[name]) in mastered]:
            raise _undone(held)
        raise _refusal(f"DeepSpeed has partitioned {summarize_keys(away)} over the ranks", _GATHERED, away)


def _engines() -> list[Any]:
    """The live ones. Under stage 0 nothing on a model shows that an engine holds it."""
    base = getattr(sys.modules["deepspeed"], "DeepSpeedEngine", None)
    found = instances_of(base) if isinstance(base, type) else []
    return [x for x in found if hasattr(x, "optimizer") and not vars(x).get("_destroyed")]


def _mastered() -> set[int]:
    return {id(p) for engine in _engines() for group in _groups_of(engine.optimizer) for p in group}


def _groups_of(optimizer: Any) -> list[Any]:
    if not any(kind.__module__.startswith("deepspeed.") for kind in type(optimizer).__mro__):
        return []
    return [group for name in _MASTERED for group in vars(optimizer).get(name) or ()]


def _layers(optimizer: Any) -> Iterator[Any]:
    """An optimizer and those that it wraps."""
    seen = set()
    while optimizer is not None and id(optimizer) not in seen:
        seen.add(id(optimizer))
        yield optimizer
        optimizer = getattr(optimizer, "__dict__", {}).get("optimizer")


def _undone(keys: list[str]) -> IncompatibleError:
    cause = f"the next step of a DeepSpeed engine would restore its master copies of {summarize_keys(keys)}"
    return _refusal(cause, _BEFORE_INITIALIZE, keys)


def _refusal(cause: str, next_step: str, keys: list[str], kind: str = "layout-mismatch") -> IncompatibleError:
    return IncompatibleError(cause, next_step, [Finding(kind, tuple(keys), cause)])

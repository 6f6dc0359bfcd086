"""The live objects that a load fills besides the model."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ckptcompat.core.errors import UsageError
from ckptcompat.core.training_spec import OptimizerSpec, SchedulerSpec, TrainingSpec
from ckptcompat.core.tree import Select
from ckptcompat.models.describe import state_of


@dataclass(frozen=True)
class Training:
    """The live objects to load into besides the model, and the saved states meant for them."""

    optimizer: torch.optim.Optimizer | None = None
    scheduler: Any = None
    select_optimizer: Select | None = None
    select_scheduler: Select | None = None
    scaler: Any = None

    @property
    def holders(self) -> list[Any]:
        return [holder for holder in (self.optimizer, self.scheduler, self.scaler) if holder is not None]

    def check(self) -> None:
        for name in ("optimizer", "scheduler", "scaler"):
            holder, needed = getattr(self, name), "param_groups" if name == "optimizer" else "state_dict"
            is_usable = hasattr(holder, needed) and hasattr(holder, "load_state_dict")
            if holder is not None and (isinstance(holder, type) or not is_usable):
                cause = f"{name}= cannot take a {type(holder).__name__}"
                raise UsageError(cause, f"Pass one {name} that is built.")
            if holder is None and getattr(self, f"select_{name}", None) is not None:
                raise UsageError(f"select_{name}= has nothing to load into", f"Add {name}=.")

    def describe(self, model: nn.Module) -> TrainingSpec:
        optimizer = None
        if self.optimizer is not None:
            # A wrapper's hooks may leave its own name out of the state dict's keys.
            keys = {
                id(value): key
                for key, value in reversed([*state_of(model).items(), *model.named_parameters()])
            }
            groups = [[keys.get(id(p), "") for p in group["params"]] for group in self.optimizer.param_groups]
            names = [group.get("param_names", []) for group in self.optimizer.param_groups]
            optimizer = OptimizerSpec(class_names(self.optimizer), groups, names, self.select_optimizer)
        return TrainingSpec(optimizer, None if self.scheduler is None else _scheduler_spec(self.scheduler))


def _scheduler_spec(scheduler: object) -> SchedulerSpec:
    return SchedulerSpec(
        class_names(scheduler), tuple(map(_scheduler_spec, getattr(scheduler, "_schedulers", ())))
    )


def class_names(value: object) -> tuple[str, ...]:
    return tuple(f"{cls.__module__}.{cls.__qualname__}" for cls in type(value).__mro__)

"""What the planner knows of the live optimizer and scheduler that a checkpoint is meant for."""

from typing import NamedTuple

from ckptcompat.core.tree import Select


class OptimizerSpec(NamedTuple):
    # The dotted names of its class and of that class's bases, the class first.
    classes: tuple[str, ...]
    # Each group's parameters by their keys in the model. Empty for one that is not the model's.
    groups: list[list[str]]
    # Each group's own `param_names`, if it was given any.
    names: list[list[str]]
    select: Select | None


class SchedulerSpec(NamedTuple):
    classes: tuple[str, ...]
    # Those of a SequentialLR or a ChainedScheduler.
    members: tuple["SchedulerSpec", ...]


class TrainingSpec(NamedTuple):
    optimizer: OptimizerSpec | None = None
    scheduler: SchedulerSpec | None = None

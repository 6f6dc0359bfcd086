"""The groups of the optimizer that a saved state is to be loaded into, in terms of the file's parameters."""

from typing import NamedTuple

from ckptcompat.core.training_spec import OptimizerSpec
from ckptcompat.engine.optimizers.parameters import NewParameter, OldParameter, ParameterMap


class LiveGroup(NamedTuple):
    # None for a parameter that is not the model's.
    members: list[NewParameter | None]
    # Its own `param_names`, if it was given any.
    names: list[str]
    is_in_model_order: bool

    @property
    def origins(self) -> list[OldParameter]:
        return list(dict.fromkeys(origin for new in self.members if new for origin in new.origins))


def live_groups(optimizer: OptimizerSpec, fitted: ParameterMap) -> list[LiveGroup]:
    by_position = {fitted.position[new.key]: new for new in fitted.after if new.key in fitted.position}
    groups = []
    for keys, names in zip(optimizer.groups, optimizer.names, strict=True):
        positions = [fitted.position.get(key, -1) for key in keys]
        known = [position for position in positions if position >= 0]
        groups.append(LiveGroup([*map(by_position.get, positions)], names, known == sorted(known)))
    return groups

"""The groups of the optimizer that a saved state is to be loaded into, in terms of the file's parameters."""

from collections.abc import Container, Iterator
from typing import NamedTuple

from ckptcompat.core.keys import leaf_of, without_segments
from ckptcompat.core.training_spec import OptimizerSpec
from ckptcompat.engine.optimizers.parameters import NewParameter, OldParameter, ParameterMap


class LiveGroup(NamedTuple):
    # None for a parameter that is not the model's.
    members: list[NewParameter | None]
    # Its own `param_names`, if it was given any, and whether they are its keys. A slice renumbers its layers.
    names: list[str]
    is_named_by_key: bool
    is_in_model_order: bool
    # By their keys, as a script does that sorts `named_parameters()`.
    is_sorted: bool

    @property
    def origins(self) -> list[OldParameter]:
        return list(dict.fromkeys(origin for new in self.members if new for origin in new.origins))

    @property
    def is_sorted_anew(self) -> bool:
        """Whether renames have changed the order in which its keys sort."""
        return self.is_sorted and self.origins != sorted(self.origins, key=lambda p: p.old_key)

    def guesses(
        self, place: dict[OldParameter, int], gone: list[OldParameter]
    ) -> Iterator[list[OldParameter]]:
        """The parameters that it had, if the same code built it for the old model. `gone` were dropped."""
        origins = self.origins
        if not (self.is_in_model_order or self.is_sorted):
            yield origins
            return
        kinds = {(leaf_of(p.old_key), len(p.old_shape)) for p in origins}
        places = [place[parameter] for parameter in origins] or [-1]
        span = range(min(places), max(places))
        alike = [p for p in gone if (leaf_of(p.old_key), len(p.old_shape)) in kinds]
        for others in ([], alike, [p for p in alike if place[p] in span]):
            yield sorted(
                origins + others, key=lambda p: (place[p] if self.is_in_model_order else 0, p.old_key)
            )


def live_groups(optimizer: OptimizerSpec, fitted: ParameterMap, wrappers: Container[str]) -> list[LiveGroup]:
    def is_key(name: str, key: str) -> bool:
        short, long = sorted((f".{without_segments(text, wrappers)}" for text in (name, key)), key=len)
        return not key or long.endswith(short)

    by_position = {fitted.position[new.key]: new for new in fitted.after if new.key in fitted.position}
    groups = []
    for keys, names in zip(optimizer.groups, optimizer.names, strict=True):
        positions = [fitted.position.get(key, -1) for key in keys]
        known = [position for position in positions if position >= 0]
        members, is_in_order = [*map(by_position.get, positions)], known == sorted(known)
        is_sorted = not is_in_order and keys == sorted(keys)
        groups.append(LiveGroup(members, names, all(map(is_key, names, keys)), is_in_order, is_sorted))
    return groups

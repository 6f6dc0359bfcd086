"""The ranks that hold one model, which load it together or refuse together."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import distributed, nn

from ckptcompat.core.errors import CheckpointError, UsageError
from ckptcompat.core.text import describe_exception
from ckptcompat.core.tree import containers
from ckptcompat.models import fsdp1
from ckptcompat.models.describe import state_of
from ckptcompat.tensors.dtensors import is_dtensor


class Ranks:
    """Without process groups, a process on its own."""

    def __init__(self, groups: list[Any] | None = None) -> None:
        self._groups = groups or []
        self.own = distributed.get_rank() if groups else 0

    @property
    def is_alone(self) -> bool:
        return not self._groups

    def exchange(self, step: str, value: Any = None) -> dict[int, Any]:
        """Every rank's value for this step. If another has failed on its way here, this raises its error."""
        told = self._gather(step, value)
        steps = {name for name, _ in told.values()}
        if steps == {step}:
            return {rank: said for rank, (_, said) in told.items()}
        self._groups = []  # All know of it, so none waits any longer.
        for rank, (_, said) in told.items():
            if isinstance(said, CheckpointError):
                said.cause = f"on rank {rank}, {said.cause}"
                raise said
        cause = "only some of the ranks were given an optimizer"
        raise UsageError(cause, "Make the same call on every rank.")

    def tell_of(self, error: Exception) -> None:
        """It takes the place of whichever step the others come to next."""
        if not isinstance(error, CheckpointError):
            error = CheckpointError(f"the load raised {describe_exception(error)}", "See that rank's output.")
        self._gather("failure", copy.copy(error))

    def _gather(self, step: str, value: Any) -> dict[int, tuple[str, Any]]:
        groups, self._groups = self._groups, []  # A group that has failed is not asked again.
        told = {self.own: (step, value)}
        for group in groups:
            others: list[Any] = [None] * distributed.get_world_size(group)
            # It takes the device that the group's backend needs.
            distributed.all_gather_object(others, told, group)
            told = {rank: said for other in others for rank, said in other.items()}
        self._groups = groups
        return dict(sorted(told.items()))


@contextmanager
def together(model: nn.Module, source: object) -> Iterator[Ranks]:
    """If the block fails on one of the model's ranks, it fails on all."""
    is_started = distributed.is_available() and distributed.is_initialized()
    is_joint = is_started and isinstance(model, nn.Module) and not _holds_shards(source)
    ranks = Ranks(_groups_of(model) if is_joint else [])
    try:
        yield ranks
    except Exception as error:
        ranks.tell_of(error)
        raise
    ranks.exchange("end")


def members_of(mesh: Any) -> tuple[int, ...]:
    return tuple(sorted(mesh.mesh.flatten().tolist()))


def _holds_shards(source: object) -> bool:
    """Whether it is this rank's own state, which it may load while the others do something else."""
    nodes = containers(dict(source)) if isinstance(source, Mapping) else ()
    return any(any(map(is_dtensor, node.values())) for _, node in nodes if isinstance(node, dict))


def _groups_of(model: nn.Module) -> list[Any]:
    """Process groups that, one after another, reach every rank of the model's meshes and no other."""
    if fsdp1.is_involved(model):  # It has collectives of its own, at each look at its state dict.
        return []
    meshes = {id(x.device_mesh): x.device_mesh for x in state_of(model).values() if is_dtensor(x)}
    groups: list[Any] = []
    reached: set[int] = set()
    for mesh in sorted(meshes.values(), key=lambda mesh: -mesh.size()):
        if mesh.get_coordinate() is not None and not reached.issuperset(members := members_of(mesh)):
            reached.update(members)
            groups += [mesh.get_group(axis) for axis in range(mesh.ndim) if mesh.size(axis) > 1]
    return groups

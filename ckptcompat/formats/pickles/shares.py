"""One rank's share of a tensor. Only the reader that joins ranks gets one: for any other it is refused."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from ckptcompat.core.tree import Shape, StoredTensor, Tensor


class Place(NamedTuple):
    """Where a rank stands among those that hold a tensor."""

    # Its number in the whole run, if the file shows it, and how many the run had at least.
    rank: int | None
    world_size: int
    # Its index and their number along each axis of the mesh by which the tensor is cut.
    cuts: tuple[tuple[int, int], ...]


@dataclass(frozen=True, eq=False, slots=True)
class Share(Tensor):
    """It has the shape of the whole tensor."""

    # The name of its class in torch.
    kind: str
    place: Place
    # What the rank holds, by where that starts in the whole. None is empty.
    boxes: tuple[tuple[Shape, StoredTensor], ...]

    layout = "share"

    @property
    def parts(self) -> tuple[StoredTensor, ...]:
        return tuple(tensor for _, tensor in self.boxes)

    @property
    def identity(self) -> Hashable:
        return tuple(tensor.identity for tensor in self.parts) or id(self)


# While shares are accepted: what has been worked out of each mesh, by its record.
_meshes: ContextVar[dict[Any, Any] | None] = ContextVar("meshes", default=None)


@contextmanager
def accepted() -> Iterator[None]:
    token = _meshes.set({})
    try:
        yield
    finally:
        _meshes.reset(token)


def meshes() -> dict[Any, Any] | None:
    return _meshes.get()

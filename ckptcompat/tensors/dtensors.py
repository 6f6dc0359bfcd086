"""What one rank holds of a DTensor. Nothing here waits for another rank."""

import math
from typing import TYPE_CHECKING, Any

import torch

from ckptcompat.core.meshes import Cut, box_at, cutting_order

if TYPE_CHECKING:
    from ckptcompat.core.boxes import Box


def is_dtensor(value: object) -> bool:
    """By its name, since the import is slow, and has moved between releases."""
    return type(value).__name__ == "DTensor" and isinstance(value, torch.Tensor)


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """The values on this rank, in their own memory."""
    local: torch.Tensor = getattr(tensor, "_local_tensor") if is_dtensor(tensor) else tensor  # noqa: B009
    return local


def box_of(tensor: Any) -> "Box | None":
    """Where this rank's values lie in the whole. None if they are no box of it, as partial sums are not."""
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    if (place := mesh.get_coordinate()) is None:
        return tuple(range(0) for _ in shape) or None
    if any(
        not (x.is_replicate() or type(x).__name__ in ("Shard", "_StridedShard")) for x in tensor.placements
    ):
        return None
    cuts = [
        None if x.is_replicate() else Cut(x.dim % len(shape), getattr(x, "split_factor", 1))
        for x in tensor.placements
    ]
    stated = getattr(tensor._spec, "shard_order", None) or ()
    if (order := cutting_order(cuts, sizes := tuple(mesh.shape), stated)) is None:
        return None
    box, local = box_at(place, sizes, order, shape), local_of(tensor)
    shape = tuple(map(len, box))
    # An empty shard may have any shape.
    return box if shape == local.shape or math.prod(shape) == local.numel() == 0 else None

"""What one rank holds of a DTensor. Nothing here waits for another rank."""

import math
from typing import TYPE_CHECKING, Any

import torch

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
    mesh, box = tensor.device_mesh, [range(length) for length in tensor.shape]
    if (place := mesh.get_coordinate()) is None:
        return tuple(range(0) for _ in box) or None
    if (cuts := _cuts(tensor)) is None:
        return None
    for axis, dimensions in cuts.items():
        for dimension in dimensions:
            length = -(-len(box[axis]) // mesh.size(dimension))
            box[axis] = box[axis][place[dimension] * length :][:length]
    shape, local = tuple(map(len, box)), local_of(tensor)
    # An empty shard may have any shape.
    return tuple(box) if shape == local.shape or math.prod(shape) == local.numel() == 0 else None


def _cuts(tensor: Any) -> dict[int, list[int]] | None:
    """For each axis, the mesh's dimensions in the order in which they divide it."""
    cuts: dict[int, list[int]] = {}
    for dimension, placement in reversed([*enumerate(tensor.placements)]):
        if placement.is_replicate():
            continue
        if type(placement).__name__ not in ("Shard", "_StridedShard"):
            return None
        order = cuts.setdefault(placement.dim % tensor.ndim, [])
        # A strided shard divides what later dimensions have already cut into `split_factor` pieces.
        pieces = [math.prod(map(tensor.device_mesh.size, order[:count])) for count in range(len(order) + 1)]
        if (factor := getattr(placement, "split_factor", 1)) not in pieces:
            return None
        order.insert(pieces.index(factor), dimension)
    return cuts

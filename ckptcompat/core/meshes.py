"""Which box of a DTensor lies at which place of a device mesh."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ckptcompat.core.tree import Shape

# For each dimension of the tensor that is cut, the axes of the mesh that cut it, in turn.
CuttingOrder = dict[int, list[int]]


class Cut(NamedTuple):
    """A `Shard`, or with a `split_factor` a `_StridedShard`."""

    dim: int
    split_factor: int = 1


def cutting_order(
    cuts: Sequence[Cut | None], sizes: Shape, stated: Iterable[tuple[int, Sequence[int]]] = ()
) -> CuttingOrder | None:
    """`cuts` and `sizes` go by the mesh's axes; `stated` is torch's `shard_order`. None if they conflict."""
    order: CuttingOrder = {}
    for axis, cut in reversed([*enumerate(cuts)]):
        if cut and sizes[axis] > 1:
            axes = order.setdefault(cut.dim, [])
            # A strided shard cuts what later axes have cut already, into `split_factor` pieces.
            pieces = [math.prod(sizes[earlier] for earlier in axes[:turn]) for turn in range(len(axes) + 1)]
            if cut.split_factor not in pieces:
                return None
            axes.insert(pieces.index(cut.split_factor), axis)
    if any(cut and cut.split_factor > 1 and size > 1 for cut, size in zip(cuts, sizes, strict=True)):
        return order
    for dim, listed in stated:
        axes = [axis for axis in listed if sizes[axis] > 1]
        if sorted(axes) != sorted(order.get(dim, [])):
            return None
        order[dim] = axes
    return order


def box_at(coordinate: Sequence[int], sizes: Shape, order: CuttingOrder, shape: Shape) -> tuple[range, ...]:
    box = [range(length) for length in shape]
    for dim, axes in order.items():
        for axis in axes:  # As `torch.chunk` cuts, which may leave the last ranks nothing.
            step = -(-len(box[dim]) // sizes[axis])
            box[dim] = box[dim][coordinate[axis] * step :][:step]
    return tuple(box)

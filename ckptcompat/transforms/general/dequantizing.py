"""The verb that turns quantized weights into floating-point ones."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from ckptcompat.core.dtypes import DTYPES
from ckptcompat.core.tree import Shape, Tensor
from ckptcompat.tensors.lazy import computed, filled, is_plain
from ckptcompat.transforms.base import OfKey
from ckptcompat.transforms.edit import Edit
from ckptcompat.transforms.patterns import Pattern

if TYPE_CHECKING:
    import torch

_RESULT = DTYPES["float32"]


class Dequantize(OfKey, verb="dequantize"):
    """Multiplies 8-bit values by their scale. Without `scale`, it takes torch's own quantized tensors."""

    scale: Pattern | None = None
    # How many values along each of the last axes share a scale. By default the scales divide them evenly.
    block: Shape | None = None
    # For the tuple in which torch packs a layer: the keys of its weight and its bias.
    to: tuple[Pattern, ...] | None = None
    summary = "dequantized {key}"

    def __post_init__(self) -> None:
        if self.block is not None and not (self.scale and self.block and all(self.block)):
            raise ValueError("block needs a scale, and lengths above 0")
        if self.to is not None and (self.scale or len(self.to) != 2):
            raise ValueError("to names a weight and a bias, and goes without a scale")

    def apply(self, edit: Edit) -> bool:
        value = edit.get(self.key)
        if self.to:
            return self._unpack(edit, value, *self.to)
        if self.scale is None:
            if is_torchs := is_quantized(value):
                edit.derive([self.key], {self.key: _dequantized(value)})
            return is_torchs
        scale = as_scale(edit.get(self.scale))
        if not (layout := scale_layout(value, scale, self.block)):
            return False
        product = computed(_RESULT, value.shape, partial(_scaled, *layout), value, scale)
        edit.put(self.scale, scale)  # Only tensors can be derived from.
        edit.derive([self.key, self.scale], {self.key: product})
        return True

    def _unpack(self, edit: Edit, packed: Any, weight: Pattern, bias: Pattern) -> bool:
        if not is_packed(packed) or bias in edit:
            return False
        edit.move(self.key, weight)
        edit.put(weight, _dequantized(packed[0]) if is_quantized(packed[0]) else packed[0])
        if packed[1] is not None:
            edit.put(bias, packed[1])
        return True


def as_scale(value: Any) -> Any:
    """A scale that was saved as a number becomes a tensor."""
    return filled(DTYPES["float64"], (), value) if isinstance(value, float) else value


def is_quantized(value: Any) -> bool:
    """Whether it is one of torch's tensors that hold their own scale."""
    return isinstance(value, Tensor) and value.dtype.is_quantized


def is_packed(value: Any) -> bool:
    """Whether it is the weight and the bias of one of torch's quantized Linear layers."""
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], Tensor)


def scale_layout(weight: Any, scale: Any, block: Shape | None = None) -> tuple[Shape, Shape] | None:
    """The scale's shape with an axis for each of the weight's, and how many values share one along each."""
    if not (is_plain(weight) and is_plain(scale) and weight.numel and scale.numel):
        return None
    if not (weight.dtype.name.startswith(("float8", "int8")) and scale.dtype.is_floating):
        return None
    rank, saved = len(weight.shape), () if scale.numel == 1 else scale.shape
    if max(len(saved), len(block or ())) > rank:
        return None
    if len(saved) < rank and saved != weight.shape[: len(saved)]:  # Then it has one for each row.
        return None
    grid = (*saved, *[1] * (rank - len(saved)))
    even = tuple(length // scales for length, scales in zip(weight.shape, grid, strict=True))
    if block is None:
        fits = all(n * size == length for n, size, length in zip(grid, even, weight.shape, strict=True))
        return (grid, even) if fits else None
    sizes = (*[1] * (rank - len(block)), *block)
    fits = all(n == -(-length // size) for n, size, length in zip(grid, sizes, weight.shape, strict=True))
    return (grid, sizes) if fits else None


def _dequantized(tensor: Tensor) -> Tensor:
    return computed(_RESULT, tensor.shape, lambda whole: whole.dequantize(), tensor)


def _scaled(grid: Shape, sizes: Shape, weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    scale = scale.float().reshape(grid)
    for axis, size in enumerate(sizes):
        if grid[axis] > 1 and size > 1:
            scale = scale.repeat_interleave(size, axis).narrow(axis, 0, weight.shape[axis])
    return weight.float().mul_(scale)

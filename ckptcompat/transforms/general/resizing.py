"""The verb for an embedding or a head that has gained or lost rows."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from ckptcompat.core.dtypes import DTYPES
from ckptcompat.core.text import count
from ckptcompat.core.tree import Shape, Tensor
from ckptcompat.tensors.lazy import computed, is_real
from ckptcompat.transforms.base import OfKey
from ckptcompat.transforms.edit import Edit

if TYPE_CHECKING:
    import torch


class Resize(OfKey, verb="resize"):
    """Gives a tensor as many rows as the model's has. New rows keep the model's values."""

    summary = "resized {key}"

    def apply(self, edit: Edit) -> bool:
        tensor, expected = edit.get(self.key), edit.expected(self.key)
        if not (is_real(tensor) and tensor.shape and expected and (shape := expected.shape)):
            return False
        if (axis := axis_of_rows(tensor.shape, shape)) is None:
            return False
        if (added := shape[axis] - tensor.shape[axis]) < 0:
            step = partial(_first_rows, axis, shape)
            edit.derive([self.key], {self.key: step(tensor)}, {self.key: step})
            edit.loss = f"which gives up the last {count(-added, 'row')}"
            return True
        if not expected.value:
            return False
        own = expected.value()
        wide = max(tensor.dtype, own.dtype, DTYPES["float32"], key=lambda dtype: dtype.itemsize)
        dtype = own.dtype if own.dtype == tensor.dtype else wide  # So that neither side is rounded.
        # No moments follow: what an untrained row starts with depends on the optimizer.
        edit.derive([self.key], {self.key: computed(dtype, shape, partial(_extended, axis), tensor, own)})
        edit.loss = f"with the model's own values in the last {count(added, 'row')}"
        return True


def axis_of_rows(saved: Shape, built: Shape) -> int | None:
    """The one axis in which they differ, if it is the first. Leading axes of length 1 do not count."""
    if len(saved) != len(built) or saved == built:
        return None
    axis = next(axis for axis in range(len(saved)) if (saved[axis], built[axis]) != (1, 1))
    return axis if saved[axis + 1 :] == built[axis + 1 :] else None


def _first_rows(axis: int, shape: Shape, tensor: Tensor) -> Tensor:
    return computed(tensor.dtype, shape, lambda whole: whole.narrow(axis, 0, shape[axis]), tensor)


def _extended(axis: int, saved: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
    import torch

    return torch.cat([saved, own.tensor_split([saved.shape[axis]], axis)[1]], axis)

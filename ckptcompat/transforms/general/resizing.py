"""The verb for an embedding or a head that has gained or lost rows."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from ckptcompat.core.dtypes import DTYPES
from ckptcompat.core.text import count
from ckptcompat.core.tree import Tensor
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
        if shape == tensor.shape or shape[1:] != tensor.shape[1:]:
            return False
        if (added := shape[0] - tensor.shape[0]) < 0:
            step = partial(_first_rows, shape[0])
            edit.derive([self.key], {self.key: step(tensor)}, {self.key: step})
            edit.loss = f"which gives up the last {count(-added, 'row')}"
            return True
        if not expected.value:
            return False
        own = expected.value()
        wide = max(tensor.dtype, own.dtype, DTYPES["float32"], key=lambda dtype: dtype.itemsize)
        dtype = own.dtype if own.dtype == tensor.dtype else wide  # So that neither side is rounded.
        # No moments follow: what an untrained row starts with depends on the optimizer.
        edit.derive([self.key], {self.key: computed(dtype, shape, _extended, tensor, own)})
        edit.loss = f"with the model's own values in the last {count(added, 'row')}"
        return True


def _first_rows(rows: int, tensor: Tensor) -> Tensor:
    return computed(tensor.dtype, (rows, *tensor.shape[1:]), lambda whole: whole[:rows], tensor)


def _extended(saved: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
    import torch

    return torch.cat([saved, own[len(saved) :]])

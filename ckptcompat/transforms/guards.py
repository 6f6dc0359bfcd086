"""Transforms that change nothing, but tell a rule's case from one that only resembles it."""

from __future__ import annotations

from dataclasses import dataclass

from ckptcompat.transforms.base import Transform
from ckptcompat.transforms.edit import Edit
from ckptcompat.transforms.patterns import Pattern
from ckptcompat.tree import Tensor


class _Guard(Transform):
    def inverse(self) -> Transform:
        return self


@dataclass(frozen=True)
class ExpectNorm(_Guard):
    """`key` must have a shape that weight norm could give to the norm of `of`."""

    key: Pattern
    of: Pattern
    # The norm is meant to be that of the whole tensor, not one for each slice.
    whole: bool = False

    def apply(self, edit: Edit) -> bool:
        norm, direction = edit.get(edit.key(self.key)), edit.get(edit.key(self.of))
        if not (isinstance(norm, Tensor) and isinstance(direction, Tensor)):
            return False
        if self.whole and norm.shape == direction.shape == (1,):
            edit.doubt = "for a tensor of one element, dim=0 and dim=None give the same shapes"
        if norm.shape in ((), (1,)):
            return True
        if len(norm.shape) != len(direction.shape):
            return False
        kept = [(n, length) for n, length in zip(norm.shape, direction.shape, strict=True) if n != 1]
        return len(kept) <= 1 and all(n == length for n, length in kept)


@dataclass(frozen=True)
class ExpectOnly(_Guard):
    """Any key besides `keys` suggests that another class wrote the dict, and leaves the rule undecided."""

    keys: tuple[str, ...]

    def apply(self, edit: Edit) -> bool:
        if others := [str(key) for key in edit.entries if key not in self.keys]:
            edit.doubt = f"{', '.join(others[:3])} suggests a class of the author's own"
        return True

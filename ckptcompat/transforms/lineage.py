"""Where a rewritten entry came from, so that an optimizer's moments can go the same way."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ckptcompat.core.tree import Shape, Tensor
from ckptcompat.tensors.lazy import reshaped


class Lineage(NamedTuple):
    # Its keys in the file; none if a rule made it up.
    origins: tuple[str, ...]
    # From a moment of each origin to its own. None if moments cannot follow.
    carry: Callable[[Mapping[str, Tensor]], Tensor] | None = None
    # It is its one origin, perhaps renamed, reshaped or cast.
    is_direct: bool = False

    @classmethod
    def of_key(cls, key: str) -> Lineage:
        return cls((key,), lambda moments: moments[key], is_direct=True)

    @classmethod
    def derived(cls, parents: Sequence[tuple[Lineage, Shape]], step: Callable[..., Tensor] | None) -> Lineage:
        """The lineage of a tensor made from others. `step` makes its moments from theirs, in their shapes."""
        origins = tuple(dict.fromkeys(origin for parent, _ in parents for origin in parent.origins))
        inputs = [(parent.carry, shape) for parent, shape in parents if parent.carry]
        if step is None or len(inputs) < len(parents):
            return cls(origins)
        return cls(
            origins, lambda moments: step(*(reshaped(carry(moments), shape) for carry, shape in inputs))
        )


NEW = Lineage(())

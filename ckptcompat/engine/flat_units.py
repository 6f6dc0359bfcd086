"""Where FSDP1 put each of a model's parameters.

A flat parameter holds those of one wrapped layer, its unit, end to end in the model's order. Units inside it
have their own.
"""

import math
from collections.abc import Container, Hashable, Iterable
from typing import NamedTuple

from ckptcompat.core.keys import layers_above, without_segments
from ckptcompat.core.model_spec import ModelSpec
from ckptcompat.core.runs import JoinedStorage, Run
from ckptcompat.core.tree import Shape, StoredTensor, contiguous_stride

# With `use_orig_params`, each parameter starts at a multiple of 16 bytes, in the type that is computed in.
_ALIGNMENTS = 2, 4, 8


class Member(NamedTuple):
    # Several if it is tied.
    keys: list[str]
    shape: Shape
    start: int

    def cut_from(self, whole: StoredTensor) -> StoredTensor:
        """In a storage of its own, so that no output holds the padding or ties the members together."""
        size = whole.dtype.itemsize
        run = Run(whole.storage, self.start * size, math.prod(self.shape) * size)
        storage = JoinedStorage(run.length, lambda: [run], self.keys[0])
        return StoredTensor(whole.dtype, self.shape, storage, 0, contiguous_stride(self.shape))


class Unit(NamedTuple):
    members: list[Member]
    is_frozen: bool

    @property
    def length(self) -> int:
        return self.members[-1].start + math.prod(self.members[-1].shape) if self.members else 0

    def aligned(self, length: int, ranks: int) -> "Unit | None":
        """With the gaps that give a flat parameter this length, if there is just one way."""
        if self.length == length:
            return self
        ways = (_laid_out(self.members, alignment) for alignment in _ALIGNMENTS)
        units = (self._replace(members=members) for members in ways)
        fitting = {tuple(m.start for m in x.members): x for x in units if padded(x.length, ranks) == length}
        return fitting.popitem()[1] if len(fitting) == 1 else None


class BareModel:
    """A model under keys without the segments of wrappers."""

    def __init__(self, model: ModelSpec, wrappers: Container[str]) -> None:
        self.spec, self._wrappers = model, wrappers
        self.entries = {self.bare(key): entry for key, entry in model.entries.items()}

    def bare(self, key: str) -> str:
        return without_segments(key, self._wrappers)

    def units(self, wrapped: Iterable[str], ignored: Container[str] = ()) -> dict[str, Unit]:
        """By layer, in the order in which the wrapped model's `parameters()` gave them."""
        layers = dict.fromkeys(map(self.bare, wrapped))
        in_order = [layer for layer in map(self.bare, self.spec.layers) if layer in layers]
        ties: dict[str, dict[Hashable, Member]] = {layer: {} for layer in (*in_order, *layers)}
        for key, entry in self.entries.items():
            layer = next((layer for layer in layers_above(key) if layer in ties), None)
            if layer is not None and entry.is_parameter and key not in ignored:
                ties[layer].setdefault(entry.tie, Member([], entry.shape or (), 0)).keys.append(key)
        return {layer: self._unit([*members.values()]) for layer, members in ties.items()}

    def _unit(self, members: list[Member]) -> Unit:
        return Unit(_laid_out(members, 1), all(self.entries[member.keys[0]].is_frozen for member in members))


def padded(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


def _laid_out(members: list[Member], alignment: int) -> list[Member]:
    placed, end = [], 0
    for member in members:
        placed.append(member._replace(start=padded(end, alignment)))
        end = placed[-1].start + math.prod(member.shape)
    return placed

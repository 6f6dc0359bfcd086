"""Cuts parameters out of the flat buffers that ZeRO spreads over its ranks."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from ckptcompat.core.runs import JoinedStorage, Run, RunIndex
from ckptcompat.core.tree import Shape, StoredTensor, contiguous_stride
from ckptcompat.formats.cluster.deepspeed.model_file import Shapes

# Stages 1 and 2 pad a buffer by up to two elements for each rank. This leaves room for wider alignments.
_MOST_PADDING = 16


class DoesNotFit(ValueError):
    """The ranks' runs are not those of these parameters."""

    def __init__(self, ranks: Sequence[int] = ()) -> None:
        super().__init__()
        # Those to blame. Empty if it is all of them.
        self.ranks = ranks


def cut_end_to_end(flats: list[StoredTensor], shapes: Shapes, gaps: Sequence[int]) -> dict[str, StoredTensor]:
    """Stages 1 and 2: the parameters lie end to end, each with a gap after it, and so do the ranks."""
    _require_one_type(flats)
    itemsize, lengths = flats[0].dtype.itemsize, [flat.numel for flat in flats]
    spans = [
        math.prod(shape) + gap for shape, gap in zip(shapes.values(), gaps or [0] * len(shapes), strict=True)
    ]
    # Padding that was not saved lies at the very end, so only the last ranks may be short.
    if short := [
        rank for rank, length in enumerate(lengths) if length < lengths[0] and any(lengths[rank + 1 :][:1])
    ]:
        raise DoesNotFit(short)
    if max(lengths) > lengths[0] or not 0 <= sum(lengths) - sum(spans) <= _MOST_PADDING * len(flats):
        raise DoesNotFit
    index = RunIndex(Run(flat.storage, flat.offset * itemsize, flat.nbytes) for flat in flats)
    tensors, start = {}, 0
    for (name, shape), span in zip(shapes.items(), spans, strict=True):
        runs = partial(index.within, start * itemsize, math.prod(shape) * itemsize)
        tensors[name] = _tensor(name, shape, flats[0], runs)
        start += span
    return tensors


def cut_interleaved(flats: list[StoredTensor], shapes: Shapes) -> dict[str, StoredTensor]:
    """Stage 3: each rank has an equal share of every parameter, whose last may be padded."""
    _require_one_type(flats)
    needed = sum(share_of(shape, len(flats)) for shape in shapes.values())
    if odd := [rank for rank, flat in enumerate(flats) if flat.numel != needed]:
        raise DoesNotFit(odd if len(odd) < len(flats) else ())
    tensors, start = {}, 0
    for name, shape in shapes.items():
        tensors[name] = _tensor(name, shape, flats[0], partial(_windows, flats, start, shape))
        start += share_of(shape, len(flats))
    return tensors


def share_of(shape: Shape, world_size: int) -> int:
    return -(-math.prod(shape) // world_size)


def _windows(flats: list[StoredTensor], start: int, shape: Shape) -> Iterator[Run]:
    itemsize, left, share = flats[0].dtype.itemsize, math.prod(shape), share_of(shape, len(flats))
    for flat in flats:
        if left <= 0:
            return
        yield Run(flat.storage, (flat.offset + start) * itemsize, min(share, left) * itemsize)
        left -= share


def _tensor(name: str, shape: Shape, like: StoredTensor, runs: "partial[Iterator[Run]]") -> StoredTensor:
    storage = JoinedStorage(math.prod(shape) * like.dtype.itemsize, runs, name)
    return StoredTensor(like.dtype, shape, storage, 0, contiguous_stride(shape))


def _require_one_type(flats: list[StoredTensor]) -> None:
    if odd := [
        rank for rank, flat in enumerate(flats) if flat.dtype != flats[0].dtype or not flat.is_contiguous
    ]:
        raise DoesNotFit(odd)

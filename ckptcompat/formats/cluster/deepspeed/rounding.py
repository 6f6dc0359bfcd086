"""Holds joined masters against the model file's weights, which are the masters rounded.

A few elements of each rank's piece of each parameter are enough: a wrong rank or offset spoils them all.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptcompat.core import conversions
from ckptcompat.core.dtypes import CAST_TARGETS, DType
from ckptcompat.core.reports import Change
from ckptcompat.core.runs import JoinedStorage, Run
from ckptcompat.core.tree import Storage, StoredTensor
from ckptcompat.files.zip.reader import peek

_SAMPLE = 256


@dataclass
class Comparison:
    """How many elements were sampled from each file's storage, and how many of those samples differ."""

    sampled: Counter[Storage] = field(default_factory=Counter)
    spoiled: Counter[Storage] = field(default_factory=Counter)
    # The parameters that differ anywhere.
    differing: dict[str, None] = field(default_factory=dict)

    def rejects(self, storages: list[Storage]) -> bool:
        """Whether most of these differs. A script may well clamp one weight after its last step."""
        return 2 * sum(self.spoiled[x] for x in storages) > sum(self.sampled[x] for x in storages)

    def notes(self) -> Iterator[Change]:
        if self.differing:
            message = "took the fp32 masters, though the model had other values, as after a change in place"
            yield conversions.RANKS.change(message, *(f"model.{name}" for name in self.differing))


def compare(masters: Mapping[str, StoredTensor], weights: Mapping[str, Any]) -> Comparison:
    result = Comparison()
    for name, master in masters.items():
        if not is_witness(weight := weights.get(name), master):
            continue
        assert isinstance(weight, StoredTensor)
        place = 0
        for run in _runs(master):
            length = run.length // master.dtype.itemsize
            count = min(length, _SAMPLE)
            for start in {0, length - count}:
                exact = _read(run.storage, run.start + start * master.dtype.itemsize, count, master.dtype)
                at = (weight.offset + place + start) * weight.dtype.itemsize
                result.sampled[run.storage] += count
                if not _rounds_to(exact, _read(weight.storage, at, count, weight.dtype), weight.dtype):
                    for storage in (run.storage, weight.storage):
                        storage.check()  # Damage is the likelier cause, and has a better message.
                    result.spoiled[run.storage] += count
                    result.differing[name] = None
            place += length
    return result


def is_witness(weight: Any, master: StoredTensor) -> bool:
    """Whether the model file has this parameter whole. A placeholder may have one element."""
    if not (isinstance(weight, StoredTensor) and weight.shape == master.shape and weight.numel > 1):
        return False
    are_real = weight.dtype.name in CAST_TARGETS and master.dtype.name in CAST_TARGETS
    return are_real and weight.is_contiguous and master.is_contiguous


def _runs(tensor: StoredTensor) -> Iterator[Run]:
    if isinstance(tensor.storage, JoinedStorage):
        yield from tensor.storage.runs()
    else:
        yield Run(tensor.storage, tensor.offset * tensor.dtype.itemsize, tensor.nbytes)


def _read(storage: Storage, start: int, count: int, dtype: DType) -> NDArray[Any]:
    data = peek(storage, start, count * dtype.itemsize)
    if dtype.name == "bfloat16":
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, f"<f{dtype.itemsize}")


def _rounds_to(exact: NDArray[Any], rounded: NDArray[Any], dtype: DType) -> bool:
    with np.errstate(all="ignore"):
        expected = exact.astype(rounded.dtype)
    if dtype.name == "bfloat16":  # To the nearest, and a tie to the even one.
        bits = expected.view(np.uint32)
        expected = ((bits + 0x7FFF + (bits >> 16 & 1)) & np.uint32(0xFFFF0000)).view(np.float32)
    return bool(((expected == rounded) | (np.isnan(exact) & np.isnan(rounded))).all())

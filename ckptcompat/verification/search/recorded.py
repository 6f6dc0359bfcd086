"""Finds a tensor among those that the original's layers took and gave, whatever the layers were called."""

import heapq
import math
from typing import NamedTuple

import torch

from ckptcompat.verification.closeness import compare, tolerances
from ckptcompat.verification.portable.sampling import sample_step, sums
from ckptcompat.verification.portable.tracing import to_array
from ckptcompat.verification.reference_file import LayerEvent, Reference, Sample

# This many values of each sample rule most of them out.
_PROBE = 128
_NEAREST = 12


class _Shelf(NamedTuple):
    """The samples of tensors of one size, taken with one step."""

    # Each with the position of its event.
    samples: list[tuple[int, Sample]]
    probes: torch.Tensor
    sizes: torch.Tensor


class Recorded:
    def __init__(self, reference: Reference, rtol: float | None, atol: float | None) -> None:
        self.reference, self.rtol, self.atol = reference, rtol, atol
        samples: dict[tuple[int, int], list[tuple[int, Sample]]] = {}
        for position, event in enumerate(reference.events):
            for sample in event.samples.values():
                size, values = math.prod(sample.shape), sample.values
                step = sample_step(size, "output" if event.is_output else "input", reference.layout)
                is_whole = values.shape == (len(range(0, size, step)),)
                if is_whole and values.is_floating_point() and bool(_probe(values).ne(0).any()):
                    samples.setdefault((size, step), []).append((position, sample))
        self._shelves: dict[int, dict[int, _Shelf]] = {}
        for (size, step), alike in samples.items():
            probes = torch.stack([_probe(sample.values) for _, sample in alike])
            self._shelves.setdefault(size, {})[step] = _Shelf(alike, probes, probes.norm(dim=1))

    def has_size(self, size: int) -> bool:
        return size in self._shelves

    def distance(self, tensor: torch.Tensor) -> float:
        """Roughly how far it is from the nearest sample, relative to that."""
        shelves = self._shelves.get(tensor.numel(), {}).items()
        return min(
            (float(_distances(tensor.flatten()[::step], x).min()) for step, x in shelves), default=math.inf
        )

    def nearest_sums(self, rows: list[torch.Tensor], columns: list[torch.Tensor]) -> list[tuple[int, int]]:
        """The rows and columns whose sums come nearest to a sample."""
        found = []
        for step, shelf in self._shelves.get(rows[0].numel(), {}).items():
            left, right = (
                torch.stack([_probe(x.flatten()[::step]) for x in side]) for side in (rows, columns)
            )
            for column, probe in enumerate(right):
                apart = (torch.cdist(left + probe, shelf.probes) / shelf.sizes).amin(1)
                found += [(distance, row, column) for row, distance in enumerate(apart.tolist())]
        return [(row, column) for _, row, column in heapq.nsmallest(_NEAREST, found)]

    def positions(self, tensor: torch.Tensor) -> list[int]:
        """The events that hold it, in call order."""
        found, (rtol, atol) = [], tolerances(tensor.dtype)
        rtol, atol = max(rtol, self.rtol or 0, 1e-2), max(atol, self.atol or 0)
        for step, shelf in self._shelves.get(tensor.numel(), {}).items():
            values = tensor.flatten()[::step]
            near = _distances(values, shelf) < 3 * rtol + atol * _PROBE / shelf.sizes
            for index in near.nonzero().flatten().tolist():
                position, sample = shelf.samples[index]
                if self._agree(values, sample.values) and self._has_sums(tensor, sample):
                    found.append(position)
        return sorted(found)

    def event(self, position: int) -> LayerEvent:
        return self.reference.events[position]

    def has_outputs(self, outputs: dict[str, torch.Tensor]) -> bool:
        paired = self.reference.paired(outputs)
        return all(
            name in paired and self._agree(paired[name], x) for name, x in self.reference.outputs.items()
        )

    def _has_sums(self, tensor: torch.Tensor, sample: Sample) -> bool:
        if sample.sums is None:
            return True
        return self._agree(torch.from_numpy(sums(to_array(tensor))).to(tensor.dtype), sample.sums)

    def _agree(self, actual: torch.Tensor, recorded: torch.Tensor) -> bool:
        return compare(actual, recorded, self.rtol, self.atol).matches


def _probe(values: torch.Tensor) -> torch.Tensor:
    return values[:: len(values) // _PROBE | 1].to("cpu", torch.float64).nan_to_num(0.0, 0.0, 0.0)


def _distances(values: torch.Tensor, shelf: _Shelf) -> torch.Tensor:
    return torch.linalg.vector_norm(shelf.probes - _probe(values), dim=1).div(shelf.sizes)  # type: ignore[no-any-return]

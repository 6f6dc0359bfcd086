"""Compares a run with a reference, layer by layer."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

import torch

from ckptcompat.core.reports import LayerComparison
from ckptcompat.verification.closeness import Comparison
from ckptcompat.verification.reference_file import LayerEvent, Sample

# Compares a tensor with the recorded one, given its place in the run.
Compare = Callable[[Hashable, torch.Tensor, torch.Tensor], Comparison]


@dataclass(frozen=True)
class FirstDifference:
    # The layer whose own code or weights made it.
    layer: str
    description: str
    # How many events came before it.
    position: int


def label(layer: str) -> str:
    return layer or "the model's own forward"


def compare_layers(
    actual: list[LayerEvent], recorded: list[LayerEvent], compare: Compare
) -> tuple[tuple[LayerComparison, ...], FirstDifference | None]:
    """Compare the calls of layers that both runs have, and find the first that differs."""
    counterparts = dict(_numbered(recorded))
    rows, first = [], None
    callers: list[LayerEvent] = []
    for position, (key, event) in enumerate(_numbered(actual)):
        if event.is_output:
            callers.pop()
        samples = counterparts[key].samples if key in counterparts else {}
        shared = [path for path in samples if path in event.samples]
        found = [
            x for path in shared for x in _compare((key, path), event.samples[path], samples[path], compare)
        ]
        worst = max(found, key=lambda comparison: (not comparison.matches, comparison.error), default=None)
        if worst and event.is_output:
            row = LayerComparison(event.layer, event.type, worst.error, worst.relative_error, worst.matches)
            rows.append(row)
        if worst and not worst.matches and not first:
            first = _difference(event, callers, position)
        if not event.is_output:
            callers.append(event)
    return tuple(rows), first


def _difference(event: LayerEvent, callers: list[LayerEvent], position: int) -> FirstDifference:
    if event.is_output or not callers:
        return FirstDifference(event.layer, f"in {label(event.layer)} ({event.type})", position)
    # All that had returned so far matched, so it arose between the layers.
    caller = callers[-1]
    description = f"in {label(caller.layer)} ({caller.type}), before it calls {event.layer}"
    return FirstDifference(caller.layer, description, position)


def _numbered(events: list[LayerEvent]) -> Iterator[tuple[tuple[str, bool, int], LayerEvent]]:
    calls: Counter[tuple[str, bool]] = Counter()
    for event in events:
        calls[event.layer, event.is_output] += 1
        yield (event.layer, event.is_output, calls[event.layer, event.is_output]), event


def _compare(place: Hashable, actual: Sample, recorded: Sample, compare: Compare) -> Iterator[Comparison]:
    if actual.shape != recorded.shape and not (actual.values.numel() == recorded.values.numel() <= 1):
        yield Comparison(False, "has another shape")
        return
    yield (sampled := compare(place, actual.values, recorded.values))
    if actual.sums is not None and recorded.sums is not None:
        summed = compare((place, "sums"), actual.sums, recorded.sums)
        if sampled.matches and not summed.matches:
            yield summed

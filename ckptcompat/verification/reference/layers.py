"""Compares a run with a reference, layer by layer."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from ckptcompat.core.reports import LayerComparison
from ckptcompat.verification.closeness import Comparison, compare
from ckptcompat.verification.reference_file import LayerEvent, Sample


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
    actual: list[LayerEvent], recorded: list[LayerEvent], rtol: float | None, atol: float | None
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
        found = [_compare(event.samples[path], samples[path], rtol, atol) for path in shared]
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


def _compare(actual: Sample, recorded: Sample, rtol: float | None, atol: float | None) -> Comparison:
    if actual.shape != recorded.shape and not (actual.values.numel() == recorded.values.numel() <= 1):
        return Comparison(False, "has another shape")
    return compare(actual.values, recorded.values, rtol, atol)

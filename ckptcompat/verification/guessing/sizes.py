"""Finds the size of an image or the length of a sequence, from a layer that takes only one."""

import re
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace

from ckptcompat.verification.guessing.sketch import STEPS, Shape, Sketch, shapes_in
from ckptcompat.verification.guessing.trials import Trial, Trials

# Pooling lets several sizes through. These are tried first, since the model was likely made for one of them.
_SIDES = 1, 2, 4, 8, 16, 28, 32, 48, 64, 84, 96, 128, 224, 256, 299, 384, 512, 1024
_LENGTHS = 1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8000, 16000, 32000, 64000, 160000
# For an error that does not say which way to go.
_USUAL_SIDES = 224, 32, 256, 128, 28, 96, 299, 384, 512, 16, 8
_USUAL_LENGTHS = 8, 32, 128, 1, 1024, 16000
_TOO_SMALL = re.compile(r"too small|can't be greater than|Padding size|smaller than|more than 1 spatial")

# Gives the sketch in which some lengths have this size.
Resize = Callable[[int], Sketch]


def is_too_small(trial: Trial) -> bool:
    return bool(_TOO_SMALL.search(trial.error))


def solved(trial: Trial, places: Sequence[int], trials: Trials) -> Iterator[Sketch]:
    """Close in on the size that mends `trial`. It looks at the result of each sketch that it has given."""
    for resize, size, ladder in _ways(trial.sketch, places):
        bracket = yield from _bisected(trial, resize, size, ladder, trials)
        if bracket and ladder is _SIDES:  # No square fits, so try oblongs.
            for height in (bracket, bracket * 3 // 4, bracket // 2, bracket // 4):
                base = resize(max(height, 1))
                yield from _bisected(trial, _resizing(base, places, 1), bracket, ladder, trials)


def usual(sketch: Sketch, places: Sequence[int]) -> Iterator[Sketch]:
    for resize, _, ladder in _ways(sketch, places):
        yield from map(resize, _USUAL_SIDES if ladder is _SIDES else _USUAL_LENGTHS)


def with_side(sketch: Sketch, side: int) -> Sketch:
    """With each image of this size."""
    places = [
        at for at, x in enumerate(sketch.arguments) if any(len(s.lengths) > 3 for s in shapes_in(x.value))
    ]
    return _resizing(sketch, places, 2)(side)


def _ways(sketch: Sketch, places: Sequence[int]) -> Iterator[tuple[Resize, int, Sequence[int]]]:
    """Each way to resize these arguments, with the present size and the sizes that are usual."""
    shapes = [shape for at in places for shape in shapes_in(sketch.arguments[at].value)]
    if grid := max(shapes, key=lambda shape: len(shape.lengths), default=None):
        lengths = grid.lengths
        is_square = len(lengths) > 2 and lengths[-1] == lengths[-2]
        is_channels_last = len(lengths) == 4 and not is_square and lengths[1] == lengths[2]
        if is_channels_last and isinstance(lengths[1], int):
            yield _resizing(sketch, places, 2, skip=1), lengths[1], _SIDES
        elif isinstance(lengths[-1], int) and STEPS not in lengths and len(lengths) > 1:
            if len(lengths) > 3 or is_square:
                yield _resizing(sketch, places, 2), lengths[-1], _SIDES
            if len(lengths) > 4:
                yield _resizing(sketch, places, 3), lengths[-1], _SIDES
            if len(lengths) < 4:
                yield _resizing(sketch, places, 1), lengths[-1], _LENGTHS
    if any(STEPS in shape.lengths for shape in shapes):
        yield (lambda steps: replace(sketch, steps=steps)), sketch.steps, _LENGTHS


def _resizing(sketch: Sketch, places: Sequence[int], count: int, skip: int = 0) -> Resize:
    """Sets `count` lengths before the last `skip`, in those of the shapes that have the most dimensions."""
    rank = max((len(s.lengths) for at in places for s in shapes_in(sketch.arguments[at].value)), default=0)

    def resized(shape: Shape, size: int) -> Shape:
        span = range(rank - skip - count, rank - skip) if len(shape.lengths) == rank else ()
        lengths = (size if at in span and isinstance(x, int) else x for at, x in enumerate(shape.lengths))
        return replace(shape, lengths=tuple(lengths))

    return lambda size: sketch.with_shapes(places, lambda shape: resized(shape, size))


def _bisected(
    base: Trial, resize: Resize, size: int, ladder: Sequence[int], trials: Trials
) -> Generator[Sketch, None, int | None]:
    """Returns the least size that is too large, if the one below it is too small."""
    low, high, seen = 0, ladder[-1] + 1, []
    while True:
        yield (sketch := resize(size))
        trial = trials.run(sketch)
        mismatch = trial.clue.mismatch if trial.clue else None
        if is_too_small(trial):
            low = size
        elif trial.is_too_large:
            high = size
        elif mismatch and (trial.progress == base.progress or _is_folded(trial) or _is_folded(base)):
            low, high = (size, high) if mismatch[0] < mismatch[1] else (low, size)
            seen.append(mismatch)
            if len(seen) > 2 and len(set(seen)) == 1 and high - low > 8:  # This size has no say in it.
                return None
        else:
            return None
        if high - low < 2:
            return high if low and high <= ladder[-1] else None
        rungs = [rung for rung in ladder if low < rung < high]
        # Upwards by two rungs at most, since large sizes are dear.
        size = (
            rungs[min(len(rungs) // 2, 1) if high > ladder[-1] else len(rungs) // 2]
            if rungs
            else (low + high) // 2
        )


def _is_folded(trial: Trial) -> bool:
    return bool(trial.clue and trial.clue.kind == "folded")

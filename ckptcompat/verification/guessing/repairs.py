"""The sketches that are worth trying after one that did not do."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import permutations

from ckptcompat.verification.guessing import sizes
from ckptcompat.verification.guessing.parameters import Signature
from ckptcompat.verification.guessing.sketch import ROWS, STEPS, Shape, Sketch, shapes_in, transposed
from ckptcompat.verification.guessing.trials import Trial, Trials
from ckptcompat.verification.guessing.watching import Clue
from ckptcompat.verification.inputs import RANGES

_NUMBER = re.compile(r"(?<![\w.])[1-9]\d{0,5}(?![\w]|\.\d)")


def learned(trial: Trial, trials: Trials) -> Iterator[Sketch]:
    """From what the failing call was given, and what it wanted."""
    sketch, clue, places = trial.sketch, trial.clue, _suspects(trial)
    everywhere = range(len(sketch.arguments))
    assert clue is not None
    if trial.is_too_large:
        yield from (replace(sketch, rows=rows) for rows in (2, 1) if rows < sketch.rows)
    elif clue.kind == "non-finite":
        yield sketch.with_shapes(everywhere, _inverted)
        yield from (sketch.with_shapes(everywhere, partial(_within, bounds)) for bounds in RANGES)
    elif clue.kind in ("transposed", "unbatched"):
        yield from _read_rightly(sketch, clue)
    else:
        if trial.misreading:
            yield from _read_rightly(sketch, trial.misreading)
        is_deep = any(len(shape.lengths) > 2 or shape.dtype for shape in _shapes(sketch, places))
        if clue.mismatch:
            yield from _exchanged(sketch, places, *clue.mismatch, only_widths=True)
        if sizes.is_too_small(trial) or (clue.mismatch and is_deep):
            yield from sizes.solved(trial, places, trials)
        if clue.mismatch:
            yield from _shared_out(sketch, places, *clue.mismatch)
        yield from _as_wanted(sketch, places, clue.wanted)
        if clue.mismatch:
            yield from _exchanged(sketch, places, *clue.mismatch)
            yield from sizes.solved(trial, places, trials)
        if re.search(r"batch.?size.*\b1\b", trial.error, re.IGNORECASE) and not clue.wanted:
            yield replace(sketch, rows=1)
        # An assertion of the model's own tends to name the length that it got and the one that it wants.
        numbers = list(dict.fromkeys(map(int, _NUMBER.findall(trial.error))))[:6]
        for got, wanted in permutations(numbers, 2):
            yield from _exchanged(sketch, places, got, wanted)


def _read_rightly(sketch: Sketch, clue: Clue) -> Iterator[Sketch]:
    places = sorted(clue.sources)
    if clue.kind == "transposed":
        sequences = [at for at, x in enumerate(sketch.arguments) if "mask" not in x.name]
        yield sketch.with_shapes(sequences, lambda x: transposed(x) if STEPS in x.lengths else x)
        yield sketch.with_shapes(places, transposed)
    else:
        yield sketch.with_shapes(places, _with_steps)
        yield from _as_wanted(sketch, places, clue.wanted)


def blind(trial: Trial, signature: Signature) -> Iterator[Sketch]:
    """For an error that teaches nothing: other values for each argument, other sizes, and more arguments."""
    sketch, places = trial.sketch, _suspects(trial)
    if not trial.error or trial.is_too_large:
        return
    # None leaves no trace in the call that it breaks.
    unseen = [at for at, x in enumerate(sketch.arguments) if not any(shapes_in(x.value))]
    order = list(
        dict.fromkeys([*unseen, *places[::-1]] if "None" in trial.error else [*places[::-1], *unseen])
    )
    if "None" in trial.error and not unseen:
        yield from signature.widened(sketch)
    if "IndexError" in trial.error:  # A table of positions may be shorter.
        yield from (replace(sketch, steps=steps) for steps in (8, 4))
    choices = {at: signature.values(sketch.arguments[at].name) for at in order}
    for turn in range(max(map(len, choices.values()), default=0)):
        yield from (sketch.with_value([at], values[turn]) for at, values in choices.items() if values[turn:])
        if turn == 2:
            yield from _reshaped(sketch, places)
            yield from sizes.usual(sketch, places)
    if len(places) > 1:
        yield from (sketch.with_value(places, shape) for shape in signature.entries)
    yield from signature.widened(sketch)
    stated = getattr(signature.model, "batch_size", None)
    yield from (replace(sketch, rows=rows) for rows in (stated, 1) if type(rows) is int and rows > 0)


def _suspects(trial: Trial) -> list[int]:
    sources = trial.clue.sources if trial.clue else ()
    return sorted(sources) or list(range(len(trial.sketch.arguments)))


def _shapes(sketch: Sketch, places: Sequence[int]) -> list[Shape]:
    return [shape for at in places for shape in shapes_in(sketch.arguments[at].value)]


def _groups(places: Sequence[int]) -> list[Sequence[int]]:
    """Each argument alone, and then all at once."""
    return [*([at] for at in reversed(places)), places]


def _as_wanted(sketch: Sketch, places: Sequence[int], wanted: list[Shape]) -> Iterator[Sketch]:
    for shape in wanted:
        for group in _groups(places):
            yield sketch.with_shapes(group, lambda _, shape=shape: shape)  # type: ignore[misc]


def _exchanged(
    sketch: Sketch, places: Sequence[int], got: int, wanted: int, *, only_widths: bool = False
) -> Iterator[Sketch]:
    """With one length in place of another. A width is a length that its shape has only once."""

    def exchange(shape: Shape) -> Shape:
        if only_widths and shape.lengths.count(got) > 1:
            return shape
        return replace(shape, lengths=tuple(wanted if x == got else x for x in shape.lengths))

    if wanted > 0:
        yield from (sketch.with_shapes(group, exchange) for group in _groups(places))
        if got == sketch.steps and wanted != sketch.rows and not only_widths:
            yield replace(sketch, steps=wanted)
        if got == sketch.rows and not only_widths and wanted != sketch.steps:
            yield replace(sketch, rows=wanted)
            yield from (sketch.with_shapes([at], partial(_rows_as, wanted)) for at in places[1:])


def _rows_as(length: int, shape: Shape) -> Shape:
    return replace(shape, lengths=tuple(length if x == ROWS else x for x in shape.lengths))


def _shared_out(sketch: Sketch, places: Sequence[int], got: int, wanted: int) -> Iterator[Sketch]:
    """For a layer that is given the arguments joined, to each other or to something else."""

    def widened(shape: Shape, by: int) -> Shape:
        at = 1 if len(shape.lengths) > 3 else len(shape.lengths) - 1
        if shape.dtype or isinstance(width := shape.lengths[at], str) or width + by < 1:
            return shape
        return replace(shape, lengths=(*shape.lengths[:at], width + by, *shape.lengths[at + 1 :]))

    for at in reversed(places):
        yield sketch.with_shapes([at], partial(widened, by=wanted - got))
    share, rest = divmod(wanted - got, len(places) or 1)
    evenly = sketch.with_shapes(places, partial(widened, by=share))
    yield evenly.with_shapes(places[:1], partial(widened, by=rest))


def _reshaped(sketch: Sketch, places: Sequence[int]) -> Iterator[Sketch]:
    for edit in (_with_steps, _without_steps, transposed, lambda x: replace(x, dtype="int64", bounds=None)):
        yield from (sketch.with_shapes(group, edit) for group in _groups(places))


def _with_steps(shape: Shape) -> Shape:
    is_flat = STEPS not in shape.lengths and shape.lengths[0] == ROWS and not shape.bounds
    return replace(shape, lengths=(ROWS, STEPS, *shape.lengths[1:])) if is_flat else shape


def _without_steps(shape: Shape) -> Shape:
    return replace(shape, lengths=tuple(x for x in shape.lengths if x != STEPS) or shape.lengths)


def _inverted(shape: Shape) -> Shape:
    """Some masks mark what is hidden."""
    return replace(shape, bounds=(0, 0)) if shape.bounds == (1, 1) else shape


def _within(bounds: tuple[float, float], shape: Shape) -> Shape:
    return shape if shape.dtype or shape.bounds else replace(shape, bounds=bounds)

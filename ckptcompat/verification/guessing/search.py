"""Tries inputs until one runs, always going on from the one that got furthest into the model."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, count

from ckptcompat.core.options import spell
from ckptcompat.core.reports import Finding
from ckptcompat.core.text import count as counted
from ckptcompat.verification.guess import Guess, no_input
from ckptcompat.verification.guessing import repairs, sizes
from ckptcompat.verification.guessing.examples import stated_inputs
from ckptcompat.verification.guessing.parameters import Signature
from ckptcompat.verification.guessing.sketch import USUAL_ROWS, Shape, Sketch, floats, integers, transposed
from ckptcompat.verification.guessing.trials import Trial, Trials

# How many passes may go into bettering an input that runs but is in doubt.
_PATIENCE = 40
# The sizes for which auxiliary heads, which run only in training, were made.
_TRAINING_SIDES = 224, 299


@dataclass(order=True)
class _Lead:
    """What is still to be tried after one trial. The best sorts first."""

    rank: tuple[int, int, int]
    trial: Trial = field(compare=False)
    # How many changes in a row have brought no progress.
    idle: int = field(compare=False)
    sketches: Iterator[Sketch] = field(compare=False)


def work_out(trials: Trials, batch_dim: int = 0) -> Guess | Finding:
    """An input for the model, or the finding that says what was tried. `batch_dim` is the caller's."""
    stated, signature = stated_inputs(trials.model), Signature(trials.model)
    starts = [*stated, signature.first_sketch]
    if batch_dim == 1:
        starts = [
            x.with_shapes(range(len(x.arguments)), transposed) for x in starts if x.batch_dim == 0
        ] + starts
    found = _search(trials, signature, starts)
    if found is None:
        return _failure(trials)
    sketch = (
        found.sketch if found.sketch in stated else _fit_for_training(_with_floats(found, trials), trials)
    )
    dim, is_misread = sketch.batch_dim, found.clue and found.clue.kind != "non-finite"
    # The model may have read the rows as something else, or take only this many.
    is_batch = dim is not None and not is_misread and sketch.rows > 1 and trials.run(_smaller(sketch)).ran
    if dim is None or not is_batch or batch_dim not in (0, dim):
        return Guess(sketch.texts, batch_dim, is_batch=False)
    return Guess(sketch.texts, dim, is_batch=True)


def _smaller(sketch: Sketch) -> Sketch:
    return replace(sketch, rows=2 if sketch.rows > 2 else 1)


def _search(trials: Trials, signature: Signature, starts: list[Sketch]) -> Trial | None:
    leads: list[_Lead] = []
    order, doubtful, deadline = count(), list[Trial](), None

    def follow(trial: Trial, idle: int) -> None:
        more = () if idle else repairs.blind(trial, signature)
        sketches = chain(repairs.learned(trial, trials), more)
        heapq.heappush(leads, _Lead((-trial.progress, idle, next(order)), trial, idle, sketches))

    while not trials.are_spent and len(trials.made) != deadline:
        # A start that runs, or lacks only memory, is bettered before the next is tried.
        is_close = bool(leads) and (leads[0].trial.ran or leads[0].trial.is_too_large)
        lead = leads[0] if leads and (is_close or not starts) else None
        if lead is None and (doubtful or not starts):
            break
        sketch = next(lead.sketches, None) if lead else starts.pop(0)
        if sketch is None:
            heapq.heappop(leads)
        elif not trials.has_tried(sketch):
            trial = trials.run(sketch)
            if trial.clue is None:
                return trial
            if trial.ran:
                doubtful.append(trial)
                deadline, starts = deadline or len(trials.made) + _PATIENCE, []
                if (
                    trial.clue.kind == "non-finite"
                ):  # Its shapes are right, so other leads have no more to give.
                    leads.clear()
                    if lead and lead.trial.clue == trial.clue:
                        leads.append(lead)
                        continue
            if lead is None or trial.ran or _is_further(trial, lead.trial):
                follow(trial, 0)
            elif lead.idle < 2 and trial.error != lead.trial.error:
                follow(trial, lead.idle + 1)
    return min(doubtful, key=lambda x: bool(x.clue and x.clue.kind != "non-finite"), default=None)


def _is_further(trial: Trial, earlier: Trial) -> bool:
    """One more argument makes more calls, even on the way to the very same error."""
    is_same = (trial.error, trial.location) == (earlier.error, earlier.location)
    return trial.progress > earlier.progress and not (is_same and trial.sketch.names != earlier.sketch.names)


def _with_floats(found: Trial, trials: Trials) -> Sketch:
    """Integers pass for floats in most arithmetic, so they stay only where floats do not run."""
    sketch = found.sketch
    for at, argument in enumerate(sketch.arguments):
        shape = argument.value
        if isinstance(shape, Shape) and shape == integers(*shape.lengths) and len(shape.lengths) > 1:
            other = sketch.with_value([at], floats(*shape.lengths))
            sketch = sketch if trials.run(other).clue else other
    return sketch


def _fit_for_training(sketch: Sketch, trials: Trials) -> Sketch:
    larger = [sizes.with_side(sketch, side) for side in _TRAINING_SIDES]
    if larger[0] == sketch or sketch.rows != USUAL_ROWS or trials.run(_smaller(sketch), training=True).ran:
        return sketch
    fitting = (x for x in larger if trials.run(_smaller(x), training=True).ran and not trials.run(x).clue)
    return next(fitting, sketch)


def _failure(trials: Trials) -> Finding:
    tried = list(trials.made.values())
    best = trials.fatal or max(tried, key=lambda trial: trial.progress)
    shown = spell(inputs=list(best.sketch.texts)) or "with no argument"
    message = (
        f"no input was given, and the model raised in {counted(len(tried), 'trial')} to work one out. "
        f"The guess that got furthest, {shown}, ended in {best.error}"
    )
    return no_input(message, best.location)

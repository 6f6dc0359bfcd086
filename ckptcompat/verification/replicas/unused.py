"""Parameters without a gradient: those that the loss never depends on, and those that some steps skip."""

from collections.abc import Iterator
from contextlib import suppress

from torch import nn

from ckptcompat.core.reports import Finding
from ckptcompat.models.broadcast import is_watched
from ckptcompat.verification.model_under_test import ModelUnderTest
from ckptcompat.verification.passes import MODEL_ERRORS
from ckptcompat.verification.replicas import warnings

# How many more steps are taken: always, and at most while there is a sign that steps differ.
_FEWEST_STEPS, _MOST_STEPS = 2, 16


def unused_or_skipped(tested: ModelUnderTest, model: nn.Module) -> Iterator[Finding]:
    """Warn of parameters that a backward pass on one device left without a gradient, not even zeros."""
    lacking = warnings.without_gradient(model)
    if not lacking or is_watched(model):
        return
    never = _never_reached(tested, set(lacking))
    if names := [name for name in lacking if name in never]:
        yield warnings.unused(names)
    if names := [name for name in lacking if name not in never]:
        yield warnings.skipped(names)


def _never_reached(tested: ModelUnderTest, lacking: set[str]) -> set[str]:
    """Those that other steps, with other random numbers and other random inputs, do not reach either."""
    never, in_eval_mode = set(lacking), _reached(tested, training=False, seed=1)
    for step in range(_MOST_STEPS):
        # Layer drop spares eval mode.
        may_differ = never != lacking or never & in_eval_mode
        if not never or (step >= _FEWEST_STEPS and not may_differ):
            break
        never -= _reached(tested, training=True, seed=step + 2)
    return never


def _reached(tested: ModelUnderTest, *, training: bool, seed: int) -> set[str]:
    with suppress(*MODEL_ERRORS):
        model = tested.fresh(training=training)
        return set(tested.gradients(tested.forward(model, tested.arguments(model, seed=seed), seed)))
    return set()

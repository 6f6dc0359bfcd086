"""Holds the files of one save against one another by the step that each shows.

A sound run may set its rate by hand or restart its optimizer, so a disagreement is flagged and not refused.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ckptcompat.core import conversions
from ckptcompat.core.errors import CheckpointError
from ckptcompat.core.parts import find_parts
from ckptcompat.core.reports import Change
from ckptcompat.formats.cluster.rank_files.likeness import last_step

_HINT = (
    "Unless the run itself did that, as by restarting its optimizer or setting the rate by hand, "
    "copy the folder again or use another checkpoint."
)


def doubts(root: Any, trainer_step: int | None) -> list[Change]:
    """Signs that a checkpoint mixes saves. `trainer_step` is that of a `trainer_state.json`."""
    parts = find_parts(root)
    if not isinstance(root, dict) or len(parts.optimizers) != 1:
        return []
    scheduler = parts.schedulers[0][1] if len(parts.schedulers) == 1 else {}
    signs = list(_by_rate(parts.optimizers[0][1]["param_groups"], scheduler.get("_last_lr")))
    with suppress(CheckpointError):  # Damage matters only to those who load the optimizer.
        signs += _by_step(root, trainer_step, scheduler)
    message = f"its files may be of different saves: {'; '.join(signs)}"
    return [conversions.STEPS.change(message, hint=_HINT)] if signs else []


def _by_step(root: dict[Any, Any], trainer_step: int | None, scheduler: dict[Any, Any]) -> Iterator[str]:
    match root:
        case {"global_steps": int(counted), "dp_world_size": _}:
            if trainer_step not in (None, counted):
                yield f"trainer_state.json is at step {trainer_step}, and DeepSpeed's model file at {counted}"
            skipped = root.get("skipped_steps")
            expected = counted - (skipped if isinstance(skipped, int) else 0)
            # Older releases step once to make the optimizer's state.
            if (taken := last_step(root)) is not None and not expected <= taken <= counted + 1:
                yield f"the optimizer has taken {taken:g} steps, and DeepSpeed's model file {expected}"
        case _ if trainer_step is not None and (taken := last_step(root)) is not None:
            # In float16, the optimizer and the scheduler skip the steps that overflow: some at the start,
            # and then one in 2,000.
            skipped = 20 + trainer_step // 1000 if scheduler.get("last_epoch", taken) == taken else 0
            if not trainer_step - skipped <= taken <= trainer_step:
                yield f"the optimizer has taken {taken:g} steps, and trainer_state.json is at {trainer_step}"


def _by_rate(groups: list[dict[Any, Any]], last_set: Any) -> Iterator[str]:
    if isinstance(last_set, list) and len(last_set) == len(groups):
        for rate, due in zip((group.get("lr") for group in groups), last_set, strict=True):
            if isinstance(rate, float) and isinstance(due, float) and not math.isclose(rate, due):
                yield f"the optimizer has the rate {rate:.9g}, and its scheduler last set {due:.9g}"
                return

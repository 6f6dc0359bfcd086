"""Loads a checkpoint into a freshly built model, and runs it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ckptcompat.engine.options import Choices, Names, Renames, RuleFiles
from ckptcompat.engine.selection import Select
from ckptcompat.errors import UsageError
from ckptcompat.loading import options_for
from ckptcompat.pipeline import Source
from ckptcompat.reports import VerificationReport

if TYPE_CHECKING:
    from torch import nn

_DEVICES = re.compile(r"auto|cpu|sim:[1-9]\d*|cuda:\d+(,cuda:\d+)*")


def verify(
    factory: str | Callable[[], nn.Module],
    source: Source | None = None,
    *,
    select: Select | None = None,
    inputs: Any = None,
    reference: str | os.PathLike[str] | None = None,
    devices: str = "auto",
    rtol: float | None = None,
    atol: float | None = None,
    apply: Names = (),
    skip_rules: Names = (),
    rules: RuleFiles = (),
    rename: Renames = (),
    drop: Names = (),
    allow_missing: Names = (),
) -> VerificationReport:
    """Build a model, load `source` into it after migrating in memory, and run it forward and backward.

    `factory` is `package.module:factory`, `file.py:factory` or a callable that returns a new model.
    `inputs` are the model's positional arguments: tensors, or shapes such as `"5x3x8x8:float32"`.
    `reference` is an `.npz` with an input and what the original computed from it.

    A model that does not fit or does not match is a verdict, not an exception. Exceptions are for wrong
    arguments and unreadable files. The caller's random state is left as it was.
    """
    if not (isinstance(devices, str) and _DEVICES.fullmatch(devices.replace(" ", ""))):
        raise UsageError(f"--devices {devices!r} is not a list of devices", "Give auto or cpu.")
    if inputs is not None and reference is not None:
        raise UsageError("a reference brings its own input", "Give either --input or --reference.")
    if source is None and select is not None:
        raise UsageError("--select needs a checkpoint", "Name one, or leave --select out.")
    if any(tolerance is not None and not 0 <= tolerance < float("inf") for tolerance in (rtol, atol)):
        raise UsageError("a tolerance must be a number, zero or more", "Check --rtol and --atol.")

    from ckptcompat.verification.run import Request, run

    choices = Choices.of(apply, skip_rules, rules, rename, drop, allow_missing)
    options = options_for(None, choices)
    return run(Request(factory, source, select, options, inputs, reference, devices, rtol, atol))

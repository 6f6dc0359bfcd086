"""Loads a checkpoint into a freshly built model, and runs it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ckptcompat.engine.options import Choices, Names, Renames, RuleFiles
from ckptcompat.engine.selection import Select
from ckptcompat.model_reports import VerificationReport
from ckptcompat.pipeline import Source
from ckptcompat.verification.request import DEFAULT_TIMEOUT, Request

if TYPE_CHECKING:
    from torch import nn


def verify(
    factory: str | Callable[..., nn.Module],
    source: Source | None = None,
    *,
    select: Select | None = None,
    inputs: Any = None,
    reference: str | os.PathLike[str] | None = None,
    devices: str = "auto",
    model_args: Mapping[str, Any] | None = None,
    batch_dim: int = 0,
    loss: str | Callable[[Any], Any] | None = None,
    ddp: int | None = None,
    require_gpus: int = 0,
    timeout: float | None = DEFAULT_TIMEOUT,
    rtol: float | None = None,
    atol: float | None = None,
    apply: Names = (),
    skip_rules: Names = (),
    rules: RuleFiles = (),
    rename: Renames = (),
    drop: Names = (),
    allow_missing: Names = (),
) -> VerificationReport:
    """Build a model, load `source` into it after migrating in memory, and run it alone and on replicas.

    `factory` is `package.module:factory`, `file.py:factory` or a callable that returns a new model; it is
    given `model_args`. `inputs` is a list of positional arguments or a mapping of keyword arguments, each
    a value or a shape such as `"5x3x8x8:float32"`; or a file or function that gives them. `reference` is
    an `.npz` with an input and what the original computed from it. `loss` turns the output into a number.

    A model that does not fit, does not match, hangs or crashes is a verdict, not an exception. Exceptions
    are for wrong arguments and unreadable files. The model runs in other processes, so the caller's
    objects, random state and torch stay as they were.
    """
    from ckptcompat.verification.stages import verify_apart

    request = Request(
        factory,
        source,
        select=select,
        choices=Choices.of(apply, skip_rules, rules, rename, drop, allow_missing),
        inputs=inputs,
        reference=reference,
        devices=devices,
        model_args=model_args,
        batch_dim=batch_dim,
        loss=loss,
        ddp=ddp,
        require_gpus=require_gpus,
        timeout=timeout,
        rtol=rtol,
        atol=atol,
    )
    return verify_apart(request)

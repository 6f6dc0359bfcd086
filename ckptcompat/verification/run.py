"""The order of a verification's checks."""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from ckptcompat.engine.options import Options
from ckptcompat.engine.selection import Select
from ckptcompat.errors import IncompatibleError, PartialLoadError
from ckptcompat.live.factories import Factory, build, name_of
from ckptcompat.live.install import Training, prepare_load
from ckptcompat.pipeline import Source
from ckptcompat.reports import MigrationReport, VerificationReport
from ckptcompat.verification import behaviour, weights
from ckptcompat.verification.inputs import make_inputs
from ckptcompat.verification.log import Log
from ckptcompat.verification.reference import Reference


@dataclass(frozen=True)
class Request:
    factory: Factory
    source: Source | None
    select: Select | None
    options: Options
    inputs: Any
    reference: str | os.PathLike[str] | None
    devices: str
    rtol: float | None
    atol: float | None


def run(request: Request) -> VerificationReport:
    reference = None if request.reference is None else Reference.read(request.reference)
    log, migration = Log(), None
    with _seeded(), torch.inference_mode(False), torch.enable_grad():
        model = build(request.factory)
        if not any(parameter.is_meta for parameter in model.parameters()):
            model.cpu()
        arguments = None if request.inputs is None else make_inputs(request.inputs, model)
        if request.source is None:
            log.passed("weights", "no checkpoint was given, so these are the freshly built weights")
        else:
            migration = _load(model, request.source, request, log)
        if request.source is None or migration:
            weights.check_finite(model, log)
            _run_model(
                model,
                [behaviour.reference_input(reference, model)] if reference else arguments,
                reference,
                request,
                log,
            )
    if reference is None:
        log.skipped("reference", "none was given, so equality with the original was not checked")
    if request.devices in ("auto", "cpu"):
        log.skipped("replicas", "no replica ran; every check above used the CPU alone")
    else:
        message = f"ckptcompat cannot run replicas on {request.devices}. Use --devices cpu"
        log.undecided("replicas", "replicas-unavailable", [request.devices], message)
    return VerificationReport(name_of(request.factory), log.checks, tuple(log.findings), ("cpu",), migration)


def _load(model: nn.Module, source: Source, request: Request, log: Log) -> MigrationReport | None:
    try:
        prepared = prepare_load(model, source, request.select, True, request.options, Training())
        prepared.install()
    except IncompatibleError as error:
        for finding in error.findings:
            log.failed("weights", finding.kind, finding.names, finding.message)
        if not error.findings:
            log.failed("weights", "incompatible", [], error.cause)
        return None
    except PartialLoadError as error:
        log.failed("weights", "model-error", ["load_state_dict"], error.cause)
        return None
    weights.check_loaded(model, prepared.state, log)
    for change in prepared.report.changes:
        if not change.applied:
            log.warn("undecided-change", change.keys, str(change))
    return prepared.report.migration


def _run_model(
    model: nn.Module, arguments: list[Any] | None, reference: Reference | None, request: Request, log: Log
) -> None:
    if arguments is None:
        message = "the model was not run. Give it an input, such as --input 5x3x8x8, or a --reference"
        log.undecided("forward", "no-input", ["forward"], message)
    elif result := behaviour.check_forward(model, arguments, reference, log):
        if reference:
            behaviour.check_reference(model, result, reference, (request.rtol, request.atol), log)
        behaviour.check_backward(model, arguments, log)


@contextmanager
def _seeded() -> Iterator[None]:
    """Make the run repeatable, and give the caller's random state back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            random.seed(0)
            np.random.seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)

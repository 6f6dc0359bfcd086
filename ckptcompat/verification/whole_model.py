"""Builds a checkpoint's own model and loads it, in the caller's process."""

import random
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from ckptcompat.core.errors import IncompatibleError, MigrationWarning, UsageError, errors_name_file
from ckptcompat.core.options.groups import RuleOptions
from ckptcompat.core.reports import MigrationReport, with_fix
from ckptcompat.engine import steps
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.files.inputs import InputFiles, source_name
from ckptcompat.models.bypass import unpatched
from ckptcompat.models.libraries.peft import NOT_IN_BASE
from ckptcompat.models.libraries.transformers import FROM_CONFIG
from ckptcompat.models.load import Training, installed_release, prepare
from ckptcompat.models.sources.blueprint import Saved
from ckptcompat.models.sources.builder import Builder
from ckptcompat.models.sources.factory import Factory
from ckptcompat.models.unfilled import Unfilled, has_gaps
from ckptcompat.pipeline.opening import Source, open_source, rewound
from ckptcompat.tensors.ambient import torch_defaults
from ckptcompat.verification import idle_keys


def built_and_loaded(
    factory: Factory, saved: Saved, model_args: Mapping[str, Any], options: RuleOptions
) -> tuple[nn.Module, MigrationReport]:
    PlanSettings.parse(installed_release(), options)  # So that a mistake in them is told before the work.
    name = source_name(saved.source)
    with (
        errors_name_file(name),
        _rereadable(saved.source) as source,
        _same_random_state(),
        torch_defaults(),
        unpatched(),
    ):
        builder = Builder(factory, model_args, replace(saved, source=source))
        changes = list(builder.blueprint.changes if builder.is_auto else ())
        try:
            model, report = (builder.is_auto and _quickly(builder, options)) or _in_full(builder, options)
        except IncompatibleError as error:
            if not (idle := idle_keys.find(builder, options, error)):
                raise
            model, report = _in_full(builder, idle_keys.allowing(options, idle))
            changes.append(idle_keys.change(idle))
    for layer in model.modules():
        vars(layer).pop(FROM_CONFIG, None)
        vars(layer).pop(NOT_IN_BASE, None)
    model.eval()  # An override may return nothing.
    for doubt in builder.findings:
        warnings.warn(f"{name}: {with_fix(doubt)}", MigrationWarning, stacklevel=4)
    changes += builder.blueprint.holding(report.changes) if builder.is_auto else report.changes
    return model, replace(report, source=name, changes=tuple(changes), built=builder.account)


def _quickly(builder: Builder, options: RuleOptions) -> tuple[nn.Module, MigrationReport] | None:
    """Without initialising the weights. None if anything in the model would have kept such values."""
    model = None
    with suppress(UsageError), Unfilled():  # Its code may have computed with them.
        model = builder()
    if model is None:
        return None
    report = _load(model, builder, options)
    return None if has_gaps(model) else (model, report)


def _in_full(builder: Builder, options: RuleOptions) -> tuple[nn.Module, MigrationReport]:
    model = builder()
    return model, _load(model, builder, options)


def _load(model: nn.Module, builder: Builder, options: RuleOptions) -> MigrationReport:
    assert builder.saved is not None
    source, select = rewound(builder.saved.source), builder.saved.select
    settings = PlanSettings.parse(installed_release(), options)
    with open_source(source, select, for_live=True) as opened:
        prepared = prepare(model, opened, select, True, settings, Training(), streams=True)
        prepared.install()
    report = prepared.report.migration
    if NOT_IN_BASE in vars(model):  # What the adapter's file lacks came from that of its base.
        lacking, rule = set(report.missing_keys), steps.LIBRARIES["peft"].id
        changes = (
            x for x in report.changes if not (x.rule == rule and x.keys and lacking.issuperset(x.keys))
        )
        return replace(report, changes=tuple(changes))
    return report


@contextmanager
def _rereadable(source: Source) -> Iterator[Source]:
    """The source is read several times from its start, which a pipe or a part of a stream does not allow."""
    stream: Any = source
    is_whole = not hasattr(stream, "read")
    with suppress(Exception):  # Each stream refuses in its own way.
        is_whole = is_whole or (stream.seekable() and stream.tell() == 0)
    if is_whole:
        yield source
        return
    with InputFiles() as files, tempfile.TemporaryFile() as copy:
        copy.writelines(files.adopt(stream).chunks())
        yield copy


@contextmanager
def _same_random_state() -> Iterator[None]:
    pythons, numpys = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)

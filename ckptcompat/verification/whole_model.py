"""Builds a checkpoint's own model and loads it, in the caller's process."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from ckptcompat.core.errors import UsageError, errors_name_file
from ckptcompat.core.options.groups import RuleOptions
from ckptcompat.core.reports import MigrationReport
from ckptcompat.engine import steps
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.files.inputs import source_name
from ckptcompat.models.bypass import unpatched
from ckptcompat.models.libraries.transformers import FROM_CONFIG
from ckptcompat.models.load import PreparedLoad, Training, installed_release, prepare
from ckptcompat.models.sources.blueprint import Saved
from ckptcompat.models.sources.builder import Builder
from ckptcompat.models.sources.factory import AUTO
from ckptcompat.models.unfilled import Unfilled, has_gaps
from ckptcompat.tensors.ambient import torch_defaults
from ckptcompat.verification import idle_keys


def built_and_loaded(
    saved: Saved, model_args: Mapping[str, Any], options: RuleOptions
) -> tuple[nn.Module, MigrationReport]:
    settings, builder = PlanSettings.parse(installed_release(), options), Builder(AUTO, model_args, saved)
    load = partial(_load, saved, settings)
    with errors_name_file(source_name(saved.source)), idle_keys.same_random_state(), torch_defaults(), unpatched():
        changes, model = builder.blueprint.changes, None
        with suppress(UsageError), Unfilled():  # Its code may have computed with those weights.
            model = builder()
        model = builder() if model is None else model
        idle = idle_keys.lacking(partial(load, model), builder)
        ...

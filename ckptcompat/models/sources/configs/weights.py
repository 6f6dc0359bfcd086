"""What the weights can tell about the model that their config describes."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ckptcompat.core.errors import IncompatibleError, UsageError
from ckptcompat.core.options import spell
from ckptcompat.core.parts import find_parts
from ckptcompat.core.reports import Change
from ckptcompat.core.selection import locate
from ckptcompat.core.tree import Tensor
from ckptcompat.engine import steps
from ckptcompat.engine.plan import Plan
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.files.inputs import names_in
from ckptcompat.models.describe import describe
from ckptcompat.models.load import installed_release
from ckptcompat.models.sources.blueprint import Blueprint, Recipe, Saved
from ckptcompat.models.sources.configs import guards
from ckptcompat.models.sources.configs.reading import Config, is_named_by_library
from ckptcompat.pipeline.opening import OpenCheckpoint

# Where another interpreter finds `verification/portable/libraries.py`.
_PORTABLE = "_ckptcompat_recorder.libraries"


class Weights:
    def __init__(self, saved: Saved, opened: OpenCheckpoint) -> None:
        self.saved = replace(saved, already=None)  # A plan changes the tree, so each reads its own.
        root, parts = opened.checkpoint.root, find_parts(opened.checkpoint.root)
        with opened.selecting(saved.select) as select:
            found = parts.state_dicts if select is None else [locate(root, select, parts)]
        largest = max((node for _, node in found), key=len, default={})
        # Their values can be read only until the blueprint is made.
        self.tensors = {key: value for key, value in largest.items() if isinstance(value, Tensor)}
        self._elements = sum(tensor.numel for tensor in self.tensors.values())

    @contextmanager
    def building(self, config: Config) -> Iterator[None]:
        """The block in which a library builds the model for these weights."""
        with guards.asking(config), guards.bounded(config, len(self.tensors), self._elements):
            yield

    def plan(self, model: nn.Module, *, strict: bool = True) -> Plan:
        with self.saved.opened() as opened:
            settings = PlanSettings.parse(installed_release())
            return opened.plan(settings, describe(model), self.saved.select, strict=strict, weights_only=True)

    def misfits(self, model: nn.Module) -> dict[str, int]:
        """How many keys are at odds with the model, by the kind of their finding."""
        try:
            with suppress(UsageError):  # Several state dicts fit.
                self.plan(model)
        except IncompatibleError as error:
            return {finding.kind: len(finding.names) for finding in error.findings} or {"incompatible": 1}
        return {}

    def check_owner(self, config: Config, blueprint: Blueprint) -> Iterator[Change]:
        """For weights under another name than the library's, which may only happen to lie there."""
        misfits = self.misfits(outline(blueprint.build))
        strange = misfits.get("unexpected-keys", 0) + misfits.get("shape-mismatch", 0)
        if not self.tensors or "no-state-dict" in misfits or 2 * strange > len(self.tensors):
            cause = f"the {config.path.name} beside it describes a {blueprint.name}, which has other weights"
            raise UsageError(cause, f"Name the model's class, as in {spell(model='models/net.py:Net')}.")
        folder = config.path.parent
        files = (folder / name for name in names_in(folder))
        if owner := next((x for x in files if os.path.isfile(x) and is_named_by_library(x)), None):  # noqa: PTH113
            message = f"took {config.path.name} to describe these weights as well as {owner.name}"
            yield steps.CONFIG.change(message, hint=f"Where they differ, give {spell('model_args')}.")


def outline(build: Callable[[], nn.Module]) -> Any:
    """The model without values, which takes no time or memory."""
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        return build()


def recipe(function: str, **settings: Any) -> Recipe | None:
    """None if the caller has passed something that is no plain value."""
    with suppress(TypeError, ValueError):
        return Recipe(f"{_PORTABLE}:{function}", {"text": json.dumps(settings)})
    return None

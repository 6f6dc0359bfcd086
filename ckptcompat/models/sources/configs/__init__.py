"""The model that a config beside the weights describes. Importing this imports no torch."""

from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

from ckptcompat.core.errors import CheckpointError
from ckptcompat.models.sources.blueprint import Blueprint, Saved
from ckptcompat.models.sources.configs.reading import config_beside, is_named_by_library
from ckptcompat.pipeline.opening import OpenCheckpoint


def find(saved: Saved, opened: OpenCheckpoint, model_args: Mapping[str, Any]) -> Blueprint | None:
    if opened.path is None:
        return None
    is_sure = is_named_by_library(opened.path)
    try:
        return _find(saved, opened, model_args, is_sure)
    except CheckpointError:
        from ckptcompat.models.sources import torchvision

        # The config may be that of other weights in the folder.
        if not is_sure and (recognised := torchvision.find(saved, opened, model_args)):
            return recognised
        raise


def _find(
    saved: Saved, opened: OpenCheckpoint, model_args: Mapping[str, Any], is_sure: bool
) -> Blueprint | None:
    assert opened.path is not None
    if (config := config_beside(opened.path)) is None:
        return None
    from ckptcompat.models.sources.configs import weights

    held = weights.Weights(saved, opened)
    # Each library has a module of its name here.
    blueprint: Blueprint = import_module(f"{__name__}.{config.library}").blueprint(config, held, model_args)
    doubts = [*config.notes(), *(() if is_sure else held.check_owner(config, blueprint))]
    return replace(blueprint, changes=(*blueprint.changes, *doubts))

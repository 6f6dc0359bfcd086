"""Gets the model from the checkpoint."""

from collections.abc import Mapping
from typing import Any

from ckptcompat.models.sources import configs, pickled, torchvision
from ckptcompat.models.sources.blueprint import Blueprint, Saved
from ckptcompat.models.sources.clues import unknown_model
from ckptcompat.models.sources.configs.reading import refuse_pipeline

# The surest first. Each gives None if it does not apply, and raises if it does but cannot build the model.
_SOURCES = pickled.find, configs.find, torchvision.find


def blueprint_of(saved: Saved, model_args: Mapping[str, Any]) -> Blueprint:
    refuse_pipeline(saved.source)
    with saved.opened() as opened:
        for find in _SOURCES:
            if found := find(saved, opened, model_args):
                return found
        raise unknown_model(opened, saved.select)

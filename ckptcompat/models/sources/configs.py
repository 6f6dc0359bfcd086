"""The model that a config beside the weights describes."""

from collections.abc import Mapping
from typing import Any

from ckptcompat.models.sources.blueprint import Blueprint, Saved
from ckptcompat.pipeline.opening import OpenCheckpoint


def find(saved: Saved, opened: OpenCheckpoint, model_args: Mapping[str, Any]) -> Blueprint | None:
    return None

"""Brings a pickled optimizer or scheduler up to today's torch, by the rules that migrate their state dicts."""

from typing import Any

from torch.optim import lr_scheduler

from ckptcompat.core.reports import Change
from ckptcompat.engine.provenance import Provenance

SCHEDULERS = lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau


def restore_optimizer(optimizer: Any, fields: dict[str, Any], provenance: Provenance) -> list[Change]:
    type(optimizer).__setstate__(optimizer, {"defaults": {}} | fields)
    return []


def restore_scheduler(scheduler: Any, fields: dict[str, Any], provenance: Provenance) -> list[Change]:
    vars(scheduler).update(fields)
    return []


def method(scheduler: Any, name: str) -> Any:
    return getattr(scheduler, name)

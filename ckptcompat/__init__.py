"""Open PyTorch checkpoints without running their code, migrate them, and verify the result.

The names exported here are the public interface. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING

from ckptcompat.core.errors import (
    CheckpointError,
    IncompatibleError,
    MigrationWarning,
    PartialLoadError,
    RecordingError,
    UnreadableError,
    UsageError,
    VerificationError,
    WriteError,
)
from ckptcompat.core.reports import (
    Change,
    Check,
    EmbeddedSource,
    Evidence,
    Finding,
    Grade,
    Layer,
    LayerComparison,
    LoadReport,
    MigrationReport,
    Origin,
    RecordingReport,
    Verdict,
    VerificationReport,
)

if TYPE_CHECKING:
    from ckptcompat.api.diff import Difference, DiffReport, Rename, diff
    from ckptcompat.api.inspect import CodeName, InspectionReport, Part, RecognisedModel, TensorInfo, inspect
    from ckptcompat.api.load import load, load_state_dict, migrate_state_dict
    from ckptcompat.api.load_model import load_model
    from ckptcompat.api.migrate import migrate
    from ckptcompat.api.migrate_all import BatchReport, Refusal, migrate_all
    from ckptcompat.api.patch_torch import patch_torch
    from ckptcompat.api.record import record
    from ckptcompat.api.rules import RuleInfo, rules
    from ckptcompat.api.run import run
    from ckptcompat.api.torch_load import torch_load
    from ckptcompat.api.unused_parameters import find_unused_parameters, keep_unused_gradients_none
    from ckptcompat.api.verify import verify
    from ckptcompat.zoo.api import check_zoo, init_zoo, list_zoo
    from ckptcompat.zoo.results import ModelResult, Pin, ZooInterrupted, ZooReport

__version__ = "0.2.0"

__all__ = [
    "BatchReport",
    "Change",
    "Check",
    "CheckpointError",
    "CodeName",
    "DiffReport",
    "Difference",
    "EmbeddedSource",
    "Evidence",
    "Finding",
    "Grade",
    "IncompatibleError",
    "InspectionReport",
    "Layer",
    "LayerComparison",
    "LoadReport",
    "MigrationReport",
    "MigrationWarning",
    "ModelResult",
    "Origin",
    "Part",
    "PartialLoadError",
    "Pin",
    "RecognisedModel",
    "RecordingError",
    "RecordingReport",
    "Refusal",
    "Rename",
    "RuleInfo",
    "TensorInfo",
    "UnreadableError",
    "UsageError",
    "Verdict",
    "VerificationError",
    "VerificationReport",
    "WriteError",
    "ZooInterrupted",
    "ZooReport",
    "check_zoo",
    "diff",
    "find_unused_parameters",
    "init_zoo",
    "inspect",
    "keep_unused_gradients_none",
    "list_zoo",
    "load",
    "load_model",
    "load_state_dict",
    "migrate",
    "migrate_all",
    "migrate_state_dict",
    "patch_torch",
    "record",
    "rules",
    "run",
    "torch_load",
    "verify",
]

# Imported on first use, so that each call pays only for its own part of the package.
_HOMES = {
    "api.migrate_all": ("BatchReport", "Refusal", "migrate_all"),
    "api.rules": ("RuleInfo", "rules"),
    "api.diff": ("Difference", "DiffReport", "Rename", "diff"),
    "api.inspect": ("CodeName", "InspectionReport", "Part", "RecognisedModel", "TensorInfo", "inspect"),
    "api.load": ("load", "load_state_dict", "migrate_state_dict"),
    "api.load_model": ("load_model",),
    "api.migrate": ("migrate",),
    "api.patch_torch": ("patch_torch",),
    "api.run": ("run",),
    "api.record": ("record",),
    "api.torch_load": ("torch_load",),
    "api.unused_parameters": ("find_unused_parameters", "keep_unused_gradients_none"),
    "api.verify": ("verify",),
    "zoo.api": ("check_zoo", "init_zoo", "list_zoo"),
    "zoo.results": ("ModelResult", "Pin", "ZooInterrupted", "ZooReport"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return globals().setdefault(
                    name, getattr(importlib.import_module(f"{__name__}.{home}"), name)
                )
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

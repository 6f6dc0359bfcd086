"""Open PyTorch checkpoints without running their code, migrate them, and verify the result.

The names exported here are the public interface. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING

from ckptcompat.errors import (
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

if TYPE_CHECKING:
    from ckptcompat.batch import BatchReport, Refusal, migrate_all
    from ckptcompat.catalogue import RuleInfo, rules
    from ckptcompat.comparison import Difference, DiffReport, Rename, diff
    from ckptcompat.inspection import CodeName, InspectionReport, Part, TensorInfo, inspect
    from ckptcompat.loading import load, load_state_dict, migrate_state_dict
    from ckptcompat.migration import migrate
    from ckptcompat.model_reports import (
        Check,
        LayerComparison,
        LoadReport,
        RecordingReport,
        VerificationReport,
    )
    from ckptcompat.recording import record
    from ckptcompat.reports import (
        Change,
        EmbeddedSource,
        Evidence,
        Finding,
        Grade,
        Layer,
        MigrationReport,
        Origin,
        Verdict,
    )
    from ckptcompat.training import find_unused_parameters, keep_unused_gradients_none
    from ckptcompat.verification import verify
    from ckptcompat.zoo import check_zoo, init_zoo, list_zoo
    from ckptcompat.zoo.results import ModelResult, ZooInterrupted, ZooReport

__version__ = "0.1.0"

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
    "load_state_dict",
    "migrate",
    "migrate_all",
    "migrate_state_dict",
    "record",
    "rules",
    "verify",
]

# Imported on first use, so that each call pays only for its own part of the package.
_HOMES = {
    "batch": ("BatchReport", "Refusal", "migrate_all"),
    "catalogue": ("RuleInfo", "rules"),
    "comparison": ("Difference", "DiffReport", "Rename", "diff"),
    "inspection": ("CodeName", "InspectionReport", "Part", "TensorInfo", "inspect"),
    "loading": ("load", "load_state_dict", "migrate_state_dict"),
    "migration": ("migrate",),
    "model_reports": ("Check", "LayerComparison", "LoadReport", "RecordingReport", "VerificationReport"),
    "recording": ("record",),
    "reports": (
        "Change",
        "EmbeddedSource",
        "Evidence",
        "Finding",
        "Grade",
        "Layer",
        "MigrationReport",
        "Origin",
        "Verdict",
    ),
    "training": ("find_unused_parameters", "keep_unused_gradients_none"),
    "verification": ("verify",),
    "zoo": ("check_zoo", "init_zoo", "list_zoo"),
    "zoo.results": ("ModelResult", "ZooInterrupted", "ZooReport"),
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

"""Open PyTorch checkpoints without running their code, migrate them, and verify the result.

The names exported here are the public interface. Every submodule is private.
"""

from ckptcompat.catalogue import RuleInfo, rules
from ckptcompat.comparison import Difference, DiffReport, Rename, diff
from ckptcompat.errors import (
    CheckpointError,
    IncompatibleError,
    MigrationWarning,
    PartialLoadError,
    UnreadableError,
    UsageError,
    VerificationError,
    WriteError,
)
from ckptcompat.inspection import CodeName, InspectionReport, Part, TensorInfo, inspect
from ckptcompat.loading import load, load_state_dict, migrate_state_dict
from ckptcompat.migration import migrate
from ckptcompat.reports import (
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
    Verdict,
    VerificationReport,
)
from ckptcompat.verification import verify

__version__ = "0.1.0"

__all__ = [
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
    "Origin",
    "Part",
    "PartialLoadError",
    "Rename",
    "RuleInfo",
    "TensorInfo",
    "UnreadableError",
    "UsageError",
    "Verdict",
    "VerificationError",
    "VerificationReport",
    "WriteError",
    "diff",
    "inspect",
    "load",
    "load_state_dict",
    "migrate",
    "migrate_state_dict",
    "rules",
    "verify",
]

"""Open PyTorch checkpoints without running their code, migrate them, and verify the result.

The names exported here are the public interface. Every submodule is private.
"""

from ckptcompat.catalogue import RuleInfo, rules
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
from ckptcompat.loading import load, load_state_dict, migrate_state_dict
from ckptcompat.migration import migrate
from ckptcompat.reports import (
    Change,
    Check,
    Evidence,
    Finding,
    Grade,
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
    "Evidence",
    "Finding",
    "Grade",
    "IncompatibleError",
    "LoadReport",
    "MigrationReport",
    "MigrationWarning",
    "Origin",
    "PartialLoadError",
    "RuleInfo",
    "UnreadableError",
    "UsageError",
    "Verdict",
    "VerificationError",
    "VerificationReport",
    "WriteError",
    "load",
    "load_state_dict",
    "migrate",
    "migrate_state_dict",
    "rules",
    "verify",
]

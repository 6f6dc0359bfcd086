"""An input that was worked out, and what may be concluded from a run on it. Nothing here imports torch."""

from dataclasses import dataclass, replace

from ckptcompat.core.options import spell
from ckptcompat.core.reports import REPLICATION_CHECKS, Finding, Verdict

# Another input might not have brought these about.
_DOUBTFUL = {
    *("crash", "timeout", "out-of-memory", "non-finite-gradient", "input-domain", "train-mode-error"),
    *(
        "input-not-batched",
        "output-not-batched",
        "wrong-batch-dimension",
        "batch-too-small",
        "batch-dependent",
    ),
    *("no-gradient", "no-output", "unused-parameter"),
}
# These hold however the input is split.
_OF_DEVICES = {
    *("shared-across-replicas", "unregistered-module", "unregistered-tensor", "created-on-cpu"),
    *("hard-coded-device", "device-mismatch", "numpy-on-gpu", "lengths-on-gpu", "parameters-in-forward"),
    *("gpus-unavailable", "replicas-unavailable", "ddp-unavailable", "device-chosen-early"),
}


@dataclass(frozen=True)
class Guess:
    # Each as `inputs` takes it. None while the search is on.
    inputs: tuple[str, ...] | None = None
    batch_dim: int = 0
    # Every tensor has its rows in that dimension, and the model takes fewer of them too.
    is_batch: bool = False

    def tempered(self, check: str, finding: Finding, *, is_recorded: bool = False) -> Finding:
        """The finding, but no failure if the guess may be its cause. A recorded guess has run before."""
        is_split = check in REPLICATION_CHECKS
        if is_recorded and not is_split:
            return finding
        if finding.kind not in _DOUBTFUL and (self.is_batch or not is_split or finding.kind in _OF_DEVICES):
            return finding
        doubt = "The input was guessed, and may be the cause"
        if is_split and not self.is_batch:
            doubt = "The input was guessed, and does not seem to be a batch of rows"
        severity = Verdict.INCONCLUSIVE if finding.severity is Verdict.FAIL else finding.severity
        fix = f"{finding.fix} To be sure, give {spell('inputs')}.".strip()
        return replace(finding, severity=severity, message=f"{finding.message.rstrip('.')}. {doubt}", fix=fix)


def no_input(message: str, location: str | None = None) -> Finding:
    fix = f"Give the model's arguments, as in {spell(inputs=['5x3x8x8', 'mask=5x12:bool', 'None', '+1'])}."
    return Finding("no-input", ("forward",), message, Verdict.INCONCLUSIVE, location, fix)

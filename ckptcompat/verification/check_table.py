"""The checks of a verification, and the levels under which a zoo shows them. Nothing here imports torch."""

from collections.abc import Callable
from dataclasses import dataclass

from ckptcompat.core.options import spell
from ckptcompat.verification.call import VerifyCall


@dataclass(frozen=True)
class Level:
    """A column of a zoo's report."""

    id: str
    title: str
    column: str
    # For a narrow terminal.
    abbreviation: str


@dataclass(frozen=True)
class CheckSpec:
    """One check. Those on one device run in the table's order, as `check(tested, report, earlier)`.

    `earlier` is what the check that it `needs` returned. If that was None, this one does not run.
    """

    name: str
    # As `module:name` below this package, since only the model's process may import it, and torch with it.
    function: str
    needs: str | None
    level: str
    # Gives the reason why a call leaves this check out, or else nothing.
    skipped_because: Callable[[VerifyCall], str] = lambda _: ""
    # False if the runner starts processes of their own for it.
    is_on_one_device: bool = True
    # False if it applies to few files, and so is in a report only where it has a result.
    is_always_listed: bool = True

    @property
    def target(self) -> str:
        return f"{__package__}.{self.function}"


def _without_reference(call: VerifyCall) -> str:
    return "" if call.reference else "none was given, so equality with the original was not checked"


def _without_checkpoint(call: VerifyCall) -> str:
    return "no checkpoint was given" if call.source is None else ""


def _on_the_cpu(call: VerifyCall) -> str:
    return f"{spell(devices='cpu')} runs no replica" if call.devices == "cpu" else ""


def _without_ddp(call: VerifyCall) -> str:
    return "" if call.ddp else f"not asked for; {spell(ddp=2)} runs it"


# Listed before the checks, where the checkpoint had a say in how the model was built.
BUILDING = "model"
CHECKS = {
    check.name: check
    for check in (
        CheckSpec("weights", "checks.weights:check", None, "migrated"),
        CheckSpec("settings", "checks.settings:check", "weights", "migrated", is_always_listed=False),
        CheckSpec("forward", "checks.forward_backward:check_forward", "weights", "finite"),
        CheckSpec("backward", "checks.forward_backward:check_backward", "forward", "gradients"),
        CheckSpec("reference", "reference.match:check", "forward", "reference", _without_reference),
        CheckSpec("resume", "checks.resume:check", "backward", "resume", _without_checkpoint),
        CheckSpec("replicas", "replicas.stage:check", "backward", "replicas", _on_the_cpu, False),
        CheckSpec("ddp", "replicas.ddp:check", "backward", "replicas", _without_ddp, False),
    )
}

# The first two are about the file, and have no check here.
LEVELS = {
    level.id: level
    for level in (
        Level("readable", "readable", "read", "read"),
        Level("as-is", "loads as it is", "as is", "as is"),
        Level("migrated", "loads after migration", "migrated", "migr"),
        Level("finite", "finite", "finite", "finite"),
        Level("gradients", "gradients", "grads", "grads"),
        Level("reference", "matches the reference", "reference", "ref"),
        Level("replicas", "replicas agree", "replicas", "repl"),
        Level("resume", "resumes", "resumes", "resume"),
    )
}

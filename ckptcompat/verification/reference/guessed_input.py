"""Works out the input of a recording, in a process of its own."""

from collections.abc import Callable
from contextlib import suppress

from torch import nn

from ckptcompat.core.errors import CheckpointError, RecordingError, UsageError
from ckptcompat.core.options import spell
from ckptcompat.core.reports import Finding
from ckptcompat.verification.call import VerifyCall
from ckptcompat.verification.devices import hidden_gpus
from ckptcompat.verification.guess import Guess, no_input
from ckptcompat.verification.guessing.search import work_out
from ckptcompat.verification.guessing.trials import Trials
from ckptcompat.verification.model_under_test import ModelUnderTest
from ckptcompat.verification.report_builder import ModelTraits
from ckptcompat.workers.jobs import Job, Supervisor


def guessed_input(call: VerifyCall, timeout: float | None, *, is_own: bool) -> Guess:
    """`call` is packed. Unless `is_own`, the recording itself is left to another interpreter."""
    (outcome,) = Supervisor(timeout, [__name__]).run(Job(_guess, (call,)))
    if outcome.error and is_own:
        raise outcome.error
    if outcome.error:
        cause = "no input was given, and the model cannot be built here to work one out"
        raise UsageError(
            f"{cause}: {outcome.error.cause}",
            f"Give one, such as {spell(inputs=['5x3x8x8'])}.",
            option="inputs",
        )
    found = outcome.value
    if outcome.ending:
        found = no_input(f"the model's process {outcome.cause} while its input was being worked out")
    if isinstance(found, Finding):
        raise RecordingError(found.message, found.fix)
    assert isinstance(found, Guess)
    return found


def _guess(_: Callable[..., object], call: VerifyCall) -> Guess | Finding:
    with hidden_gpus() as devices:
        tested = ModelUnderTest(call, ModelTraits(), devices)

        def build() -> nn.Module:
            model = tested.build()
            if call.source is not None:
                with suppress(
                    CheckpointError
                ):  # The recorder judges the weights, and may take them as they are.
                    tested.load(model)
            return model

        with tested.running():
            return work_out(Trials(build, devices.first, lambda _: False))

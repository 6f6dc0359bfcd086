"""One reason why a state dict does not fit."""

from collections.abc import Collection, Sequence
from typing import NamedTuple


class Cause(NamedTuple):
    # The keys that it explains, of the file and of the model. No waiver gives them up.
    keys: Collection[str]
    # Names the cause, and the step.
    advice: str
    # The `[[cases]]` that mend it.
    cases: Sequence[str] = ()
    # Its step is another model or another file, so advice on the other keys would mislead.
    is_final: bool = False
    # The keys that the user may prefer to start anew.
    head: Collection[str] = ()

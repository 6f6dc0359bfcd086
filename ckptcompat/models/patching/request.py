"""What a front end asks of the patch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ckptcompat.core.options.declaration import Speller
from ckptcompat.core.reports import Change


@dataclass(eq=False)
class Patch:
    """What one `patch_torch` block, or one program under `run`, asks for."""

    # From a dotted name in a file to the class that it may stand for.
    trusted: Callable[[str], type | None]
    allow_empty_load: bool
    # It is given the name of a file, and what was changed.
    announce: Callable[[str, Sequence[Change]], None]
    speller: Speller

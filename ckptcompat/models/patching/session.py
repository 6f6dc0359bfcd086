"""What the patched calls share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.options.declaration import Option, as_keywords, spelled_by
from ckptcompat.core.parts import find_parts
from ckptcompat.core.reports import Change
from ckptcompat.engine.provenance import Provenance
from ckptcompat.engine.settings import PlanSettings
from ckptcompat.models.bypass import unpatched
from ckptcompat.models.load import installed_release
from ckptcompat.models.patching.files import Files
from ckptcompat.models.patching.request import Patch
from ckptcompat.tensors.ambient import torch_defaults

# The call as the program made it, but for the state that it is given.
Load = Callable[[Mapping[Any, Any]], Any]


class Session:
    """Lasts from the start of the outermost patch to its end."""

    def __init__(self, patches: list[Patch]) -> None:
        self._patches, self._outermost, self.files = patches, patches[0], Files()

    @cached_property
    def settings(self) -> PlanSettings:
        return PlanSettings.parse(installed_release())

    @property
    def _innermost(self) -> Patch:
        return [self._outermost, *self._patches][-1]  # Another thread may end the last one during a call.

    @property
    def allows_empty_load(self) -> bool:
        return self._innermost.allow_empty_load

    def trusted(self, name: str) -> type | None:
        return next(filter(None, (patch.trusted(name) for patch in self._patches[::-1])), None)

    def announce(self, source: str, changes: Sequence[Change]) -> None:
        if changes:
            self._outermost.announce(source, changes)

    def spelling(self) -> AbstractContextManager[None]:
        """For messages that name the patch's own options."""
        return spelled_by(self._innermost.speller)


@contextmanager
def own_work() -> Iterator[None]:
    with unpatched(), torch_defaults(), spelled_by(_as_call):
        yield


def dated(checkpoint: Checkpoint) -> Provenance:
    """What the contents alone show, for a dict from no known file."""
    return Provenance.of(checkpoint, find_parts(checkpoint.root))


def _as_call(options: Mapping[Option[Any, Any], Any]) -> str:
    """The patch has none of the options that steer the rules, so advice names the call that has."""
    return f"ckptcompat.load_state_dict(..., {as_keywords(options).replace('`', '')})"

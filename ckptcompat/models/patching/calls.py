"""What stands in for torch's functions while a patch is in force."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from ckptcompat.core.options import spell
from ckptcompat.models.patching.request import Patch
from ckptcompat.models.patching.session import Load, Session
from ckptcompat.models.patching.training import TrainingLoads
from ckptcompat.models.patching.weights import WeightLoads
from ckptcompat.models.rebuilding.loading import rebuild

_REBUILT_ANYWAY = "torch", "numpy", "builtins", "collections"


class Calls:
    def __init__(self, patches: list[Patch]) -> None:
        self._session = Session(patches)
        self.weights = WeightLoads(self._session)
        self.training = TrainingLoads(self._session, self.weights)

    def load(
        self,
        f: Any,
        map_location: Any = None,
        pickle_module: Any = None,
        *,
        weights_only: bool | None = None,
        mmap: bool | None = None,
        **pickle_load_args: Any,
    ) -> Any:
        with self._session.spelling():
            option = spell("classes").strip("`")
        rebuilt = rebuild(f, map_location, trusted=self._trusted, option=option, **pickle_load_args)
        self._session.announce(rebuilt.source, rebuilt.changes)
        if isinstance(rebuilt.value, dict | list | tuple):
            with suppress(LookupError, RecursionError, TypeError):  # Then its parts are of no known age.
                self._session.files.remember(rebuilt.value, rebuilt.source, rebuilt.provenance)
        return rebuilt.value

    def load_weights(self, model: nn.Module, state: Mapping[str, Any], strict: bool, load: Load) -> Any:
        result = self.weights.load(model, state, strict, load)
        self.training.catch_up(model)
        return result

    def _trusted(self, name: str) -> type | None:
        return self._session.trusted(name) or _declared_safe(name)


def _declared_safe(name: str) -> type | None:
    """A class that the program has passed to torch's own `add_safe_globals`."""
    for entry in getattr(torch.serialization, "get_safe_globals", list)():
        kind, *alias = entry if isinstance(entry, tuple) else [entry]
        is_foreign = isinstance(kind, type) and kind.__module__.partition(".")[0] not in _REBUILT_ANYWAY
        if is_foreign and name in (alias or [f"{kind.__module__}.{kind.__qualname__}"]):
            return kind  # type: ignore[no-any-return]
    return None

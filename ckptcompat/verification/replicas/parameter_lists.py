"""Finds the line that lists a replica's parameters, of which it has none."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch import nn

from ckptcompat.workers import locations


@contextmanager
def parameters_listed() -> Iterator[list[list[str]]]:
    """A block in which replicas have their parameters, as the model does on one device.

    It gives the places that list them: the user's line, and then that of the `forward` that led there.
    """
    places: list[list[str]] = []

    def note() -> None:
        frames = [
            f for f, _ in traceback.walk_stack(sys._getframe(1)) if locations.is_users(f.f_code.co_filename)
        ]
        chosen = frames[:1] + [frame for frame in frames if frame.f_code.co_name == "forward"][:1]
        if lines := list(dict.fromkeys(f"{frame.f_code.co_filename}:{frame.f_lineno}" for frame in chosen)):
            places.append(lines)

    class Watched(dict[str, Any]):
        def items(self) -> Any:
            note()
            return super().items()

        def values(self) -> Any:
            note()
            return super().values()

        def __getitem__(self, key: str) -> Any:
            if sys._getframe(1).f_code.co_name != "__getattr__":
                note()
            return super().__getitem__(key)

    replicate = nn.DataParallel.replicate

    def with_parameters(*args: Any) -> Any:
        replicas = replicate(*args)
        for layer in (layer for replica in replicas for layer in replica.modules()):
            if copies := vars(layer).get("_former_parameters"):
                vars(layer)["_parameters"] = Watched({**layer._parameters, **copies})
        return replicas

    with patch.object(nn.DataParallel, "replicate", with_parameters):
        yield places

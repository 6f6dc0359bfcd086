from typing import Any

from torch import nn

WRAPPERS: tuple[str, ...]

def load(
    model: nn.Module, state_dicts: list[dict[str, Any]] | None, arrays: dict[str, Any]
) -> dict[str, Any]: ...

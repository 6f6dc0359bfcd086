from collections.abc import Callable, Sequence

from torch import nn

def highest_indices(
    model: nn.Module, names: Sequence[str], run: Callable[[dict[str, int]], object]
) -> dict[str, int]: ...

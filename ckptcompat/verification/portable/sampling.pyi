from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

FORMAT: int
MOST_DRAWN: int

def sample_step(size: int, side: str, layout: int = ...) -> int: ...
def sums(array: NDArray[Any]) -> NDArray[Any]: ...
def drawn(recipe: Mapping[str, Any]) -> NDArray[Any]: ...

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

def to_array(tensor: torch.Tensor) -> NDArray[Any]: ...
def cosine_weights(shape: Sequence[int]) -> NDArray[Any]: ...
def trainable(model: nn.Module) -> list[tuple[str, nn.Parameter]]: ...

class Trace:
    events: list[dict[str, Any]]
    arrays: dict[str, NDArray[Any]]
    open_layers: list[str]
    def __init__(self, model: nn.Module, is_sampling: bool = True) -> None: ...
    def sample(self, tensors: Iterable[tuple[str, torch.Tensor]], side: str) -> dict[str, Any]: ...

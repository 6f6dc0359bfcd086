"""Turns dropout off in train mode. Real GPUs each draw their own numbers, so no two runs would agree."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from torch import nn
from torch.nn import functional

# The keyword and the position of the probability, by function.
_FUNCTIONS = {
    **dict.fromkeys(("dropout", "dropout1d", "dropout2d", "dropout3d"), ("p", 1)),
    **dict.fromkeys(("alpha_dropout", "feature_alpha_dropout"), ("p", 1)),
    "scaled_dot_product_attention": ("dropout_p", 4),
}
# Layers that draw the numbers themselves, such as timm's DropPath, and what they call the probability.
_LAYERS = re.compile(r"Drop(out|Path|Block|Connect)|StochasticDepth")
_RATES = "p", "drop_prob"


@contextmanager
def turned_off(models: list[nn.Module]) -> Iterator[None]:
    """A block in which dropout has p=0, in every thread."""
    with ExitStack() as stack:
        for layer in (layer for model in models for layer in model.modules()):
            rates = _RATES if _LAYERS.search(type(layer).__name__) else ()
            for name in ("dropout",) if isinstance(layer, nn.RNNBase) else rates:
                if isinstance(vars(layer).get(name), float):
                    stack.enter_context(patch.object(layer, name, 0.0))
        for name, place in _FUNCTIONS.items():
            stack.enter_context(patch.object(functional, name, _at_zero(getattr(functional, name), *place)))
        yield


def _at_zero(function: Callable[..., Any], keyword: str, position: int) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) > position:
            return function(*args[:position], 0.0, *args[position + 1 :], **kwargs)
        return function(*args, **kwargs | {keyword: 0.0})

    return call

"""What a pickled model records beside its state dict."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckptcompat.core.keys import join
from ckptcompat.core.tree import Tensor

# The way from a layer to a value: an attribute, and then indices, keys and the attributes of helpers.
Steps = tuple[str | int, ...]


class Function(NamedTuple):
    """A function or class that an attribute refers to, by the last part of its name."""

    name: str


class PlainValue(NamedTuple):
    """A tensor or a NumPy array that is in no state dict."""

    tensor: Tensor
    is_array: bool = False
    # The state dict holds the same memory, so nothing is lost without it.
    is_alias: bool = False


@dataclass
class RecordedLayer:
    # The dotted name of its class.
    type: str
    children: list[str]
    # Numbers, text, None, functions, and tuples of these.
    settings: dict[Steps, Any] = field(default_factory=dict)
    tensors: dict[Steps, PlainValue] = field(default_factory=dict)
    # The attributes that the layer computes anew from its state dict.
    derived: list[str] = field(default_factory=list)
    # The attributes that are too large or too deep to search.
    unsearched: list[str] = field(default_factory=list)


class RecordedModel(NamedTuple):
    # It is kept so that its id cannot be used again.
    state_dict: dict[str, Any]
    # By path, parents first. Only a caller that has a live model pays for them.
    layers: Callable[[], dict[str, RecordedLayer]]
    # The pickle's reader and the model's record, from which the model itself can be rebuilt.
    reader: Any
    record: Any


def name_of(layer: str, steps: Steps) -> str:
    return join(layer, ".".join(map(str, steps)))

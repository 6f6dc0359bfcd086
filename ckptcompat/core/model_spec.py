"""What rules know of the model that a state dict is meant for."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptcompat.core.dtypes import DType
from ckptcompat.core.keys import is_below_any
from ckptcompat.core.tree import Shape, Tensor

if TYPE_CHECKING:
    from ckptcompat.core.owners import Owner

LAZY_NAMES = "torch.nn.parameter.UninitializedParameter", "torch.nn.parameter.UninitializedBuffer"


class ExpectedEntry(NamedTuple):
    """One entry of the model's state dict."""

    is_tensor: bool
    # None where the model takes any shape: lazy layers, observers and extra state.
    shape: Shape | None = None
    is_parameter: bool = False
    # Equal for tied entries.
    tie: Hashable = None
    dtype: DType | None = None
    # A copy of what the model holds now, if it has data.
    value: Callable[[], Tensor] | None = None
    # The class of an object that only torch itself can make, such as the packed weights of a quantized RNN.
    opaque: type | None = None
    is_frozen: bool = False
    is_lazy: bool = False


class ModelLayer(NamedTuple):
    # The names of its class and of that class's bases. Torch's own are also there as "torch.Linear".
    classes: frozenset[str] = frozenset()
    version: int | None = None
    num_features: int | None = None


class Form(StrEnum):
    WEIGHT_NORM = "weight norm"
    SPECTRAL_NORM = "spectral norm"
    PRUNING = "pruning"


class Reparametrization(NamedTuple):
    form: Form
    axis: int = 0


class DryLoadResult(NamedTuple):
    """What torch reported when a stand-in for the model loaded a state dict through its own hooks."""

    missing: set[str]
    unexpected: set[str]
    filled: set[str]


@dataclass(frozen=True)
class ModelSpec:
    """A model's state dict and layers, described without torch."""

    entries: Mapping[str, ExpectedEntry]
    layers: Mapping[str, ModelLayer]
    # Torch's own, by the key that the plain tensor would have. Authors' variants are not among them.
    reparametrizations: Mapping[str, Reparametrization] = field(default_factory=dict)
    # The layers that have loading code of their own, and a way to see what it does.
    hooked: frozenset[str] = frozenset()
    dry_load: Callable[[Mapping[str, Any], Any], DryLoadResult | None] | None = None
    # The parts that are a library's models, parents first.
    owners: "tuple[Owner, ...]" = ()

    def takes(self, key: str, value: Any) -> bool:
        """Whether the model has this key, and the value has the shape that it needs."""
        expected = self.entries.get(key)
        if expected is None:
            return False
        if expected.opaque:
            return isinstance(value, expected.opaque)
        if expected.is_lazy and _is_uninitialized(value):
            return True
        return not expected.is_tensor or (isinstance(value, Tensor) and expected.shape in (None, value.shape))

    def layer(self, path: str) -> ModelLayer:
        return self.layers.get(path, ModelLayer())

    def is_hooked(self, key: str) -> bool:
        return is_below_any(key, self.hooked)


def _is_uninitialized(value: Any) -> bool:
    """Whether it is what a lazy layer saves before its first call, in a file or in memory."""
    kind = type(value)
    return (value.get("__call__") if kind is dict else f"{kind.__module__}.{kind.__name__}") in LAZY_NAMES

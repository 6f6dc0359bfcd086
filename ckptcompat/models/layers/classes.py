"""The closed set of layers among which a file may choose. Nothing is imported because a file names it."""

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

_LAYERS: dict[str, type[nn.Module]] = {
    f"{cls.__module__}.{cls.__name__}": cls
    for cls in (*vars(nn).values(), NonDynamicallyQuantizableLinear)
    if isinstance(cls, type) and issubclass(cls, nn.Module) and not issubclass(cls, LazyModuleMixin)
}
_LAYERS["torch.nn.modules.linear._LinearWithBias"] = NonDynamicallyQuantizableLinear


def layer_class(name: str) -> type[nn.Module] | None:
    """Today's class for a dotted name in a file, or None unless it is one of torch's plain layers."""
    return _LAYERS.get(name)

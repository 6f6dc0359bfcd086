"""The closed set of layers among which a file may choose. Nothing is imported because a file names it."""

import re
from typing import NamedTuple

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.optim.swa_utils import AveragedModel

from ckptcompat.core.errors import IncompatibleError


class Move(NamedTuple):
    """A class or a whole module that has another name since `release`."""

    release: str
    old: str
    new: str


MOVES = (
    Move(
        "1.9",
        "torch.nn.modules.linear._LinearWithBias",
        "torch.nn.modules.linear.NonDynamicallyQuantizableLinear",
    ),
    Move("1.10", "torch.quantization.stubs", "torch.ao.quantization.stubs"),
    Move("1.13", "torch.nn.intrinsic.modules.fused", "torch.ao.nn.intrinsic.modules.fused"),
    Move(
        "1.13",
        "torch.nn.quantized.modules.functional_modules",
        "torch.ao.nn.quantized.modules.functional_modules",
    ),
)


def _before_quantizing() -> tuple[object, ...]:
    """What a model that is written to be quantized holds while it still computes in floating point."""
    try:
        from torch.ao.nn import intrinsic, quantized
        from torch.ao.quantization import DeQuantStub, QuantStub, QuantWrapper
    except ImportError:  # torch has deprecated them.
        return ()
    return QuantStub, DeQuantStub, QuantWrapper, quantized.FloatFunctional, *vars(intrinsic).values()


_LAYERS: dict[str, type[nn.Module]] = {
    f"{cls.__module__}.{cls.__name__}": cls
    for cls in (*vars(nn).values(), *_before_quantizing(), NonDynamicallyQuantizableLinear, AveragedModel)
    if isinstance(cls, type) and issubclass(cls, nn.Module) and not issubclass(cls, LazyModuleMixin)
}
_BASES = frozenset(base for cls in _LAYERS.values() for base in cls.__mro__)
# Its own class would join a process group as it is unpickled.
_LAYERS["torch.nn.parallel.distributed.DistributedDataParallel"] = nn.DataParallel

_REFUSED = {
    r"torch\.nn\.modules\.\w+\.Lazy\w+": "a lazy layer that never ran",
    r"torch\.fx\.[\w.]+": "part of a traced model",
    r"torch\.nn\.utils\.parametri\w+\.\w+": "part of a parametrized layer",
    r"torch\.(ao\.)?(nn\.(\w+\.)?)?(quantiz|qat)[\w.]+": "a quantized layer, or one prepared for that",
}
_BUILD_IT = "Build the model with its own code, and fill it with ckptcompat.load_state_dict(model, file)."


def layer_class(name: str) -> type[nn.Module] | None:
    """Today's class for a dotted name in a file, or None unless it is one of torch's plain layers."""
    for move in MOVES:
        if move.old in (name, name.rpartition(".")[0]):
            return _LAYERS.get(move.new + name.removeprefix(move.old))
    return _LAYERS.get(name)


def refusal(name: str) -> IncompatibleError | None:
    """The error for a layer of torch's that is not rebuilt, and which trusting would not help."""
    kinds = (kind for pattern, kind in _REFUSED.items() if re.fullmatch(pattern, name))
    if layer_class(name) or not (kind := next(kinds, None)):
        return None
    return IncompatibleError(f"{name} is {kind}, which is not rebuilt from a pickle", _BUILD_IT)


def check_class(cls: type[nn.Module]) -> None:
    """Refuse torch's other modules even if trusted: some, such as GraphModule, compile their fields."""
    for base in cls.__mro__:
        if base.__module__.startswith("torch.") and issubclass(base, nn.Module) and base not in _BASES:
            name = f"{base.__module__}.{base.__name__}"
            raise refusal(name) or IncompatibleError(f"{name} is not rebuilt from a pickle", _BUILD_IT)

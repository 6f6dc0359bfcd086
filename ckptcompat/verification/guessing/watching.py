"""Watches one forward pass: how far it gets, and which arguments reach the call that fails."""

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ckptcompat.verification.guessing.layers import taken_by, taken_by_call
from ckptcompat.verification.guessing.sketch import Shape

# The attribute in which a tensor carries the places of the arguments that it was computed from.
_SOURCES = "_ckptcompat_sources"
# The values that one pass may compute. A backward pass keeps most of them.
_MOST_VALUES = 2**30
_PRODUCTS = "matmul", "mm", "bmm"
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d


class TooLarge(BaseException):
    """No `Exception`, so that the model's code does not catch it."""


@dataclass(frozen=True)
class Clue:
    """What a call that failed, or that misread its input, says about the arguments."""

    # `unbatched`: a layer took the rows for channels or steps. `transposed`: it took the steps for rows.
    # `folded`: a view made other rows than there were.
    kind: Literal["error", "unbatched", "transposed", "folded", "non-finite"]
    # The places of the arguments that reached it.
    sources: frozenset[int] = frozenset()
    # What the layer takes.
    wanted: list[Shape] = field(default_factory=list)
    # A length as it was, and as it had to be.
    mismatch: tuple[int, int] | None = None


def mark(tensor: torch.Tensor, sources: frozenset[int]) -> None:
    vars(tensor)[_SOURCES] = sources


def _sources(*tensors: torch.Tensor) -> frozenset[int]:
    return frozenset[int]().union(*(vars(tensor).get(_SOURCES, ()) for tensor in tensors))


def _tensors(values: Any) -> list[torch.Tensor]:
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in _tensors(value)]
    return [values] if isinstance(values, torch.Tensor) else []


class Watcher(TorchFunctionMode):
    def __init__(self, rows: int) -> None:
        super().__init__()
        # How many values were computed, and how many weights were read for that.
        self.rows, self.values, self.weights = rows, 0, 0
        self.misreadings: list[Clue] = []
        # Calls that came back, each counted once, so that a longer loop is no progress.
        self.reached: set[tuple[int, str, int]] = set()
        self._layers: list[tuple[nn.Module, frozenset[int]]] = []
        self._failure: tuple[BaseException, Clue] | None = None

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in model.modules():
                if not isinstance(layer, torch.jit.ScriptModule):
                    stack.enter_context(layer.register_forward_pre_hook(self._enter, with_kwargs=True))
                    stack.enter_context(layer.register_forward_hook(self._leave))
            with self:
                yield

    def clue(self, error: BaseException) -> Clue:
        layer, sources = self._layers[-1] if self._layers else (None, frozenset[int]())
        wanted = [] if layer is None else taken_by(layer)
        if self._failure and self._failure[0] in (error, error.__cause__):
            found = self._failure[1]
            return Clue("error", found.sources or sources, wanted or found.wanted, found.mismatch)
        return Clue("error", sources, wanted)

    def _enter(self, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        given = _tensors([args, list(kwargs.values())])
        self._layers.append((layer, _sources(*given)))
        is_packed = bool(args) and isinstance(args[0], nn.utils.rnn.PackedSequence)
        if given and not is_packed and (kind := self._misreading(layer, given[0])):
            self.misreadings.append(Clue(kind, _sources(given[0]), taken_by(layer)))

    def _leave(self, layer: nn.Module, *_: Any) -> None:
        while self._layers and self._layers.pop()[0] is not layer:
            pass

    def _misreading(self, layer: nn.Module, x: torch.Tensor) -> Literal["unbatched", "transposed"] | None:
        if x.is_nested or not _sources(x):
            return None
        if isinstance(layer, _CONVOLUTIONS):
            return "unbatched" if x.dim() == len(layer.kernel_size) + 1 else None
        if isinstance(layer, nn.RNNCellBase):
            return "unbatched" if x.dim() < 2 else "transposed" if len(x) % self.rows else None
        if not isinstance(layer, nn.RNNBase | nn.MultiheadAttention) or x.dim() < 2:
            return None
        if x.dim() == 2:
            return "unbatched"
        rows, steps = x.shape[:2] if layer.batch_first else x.shape[1::-1]
        return "transposed" if rows % self.rows and (steps == self.rows or steps == 1) else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").strip("_")
        if name == "get":
            return func(*args, **kwargs)
        given = _tensors([args, list(kwargs.values())])
        sources = _sources(*given)
        if (
            name == "pack_padded_sequence"
            and len(args) > 2
            and given[0].dim() > 1
            and given[0].shape[0 if args[2] else 1] != self.rows
        ):
            self.misreadings.append(Clue("transposed", _sources(given[0])))
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            shapes = [list(tensor.shape) for tensor in given if not tensor.is_nested]
            wanted = taken_by_call(name, shapes[1] if shapes[1:] and not _sources(given[1]) else [])
            self._failure = error, Clue("error", sources, wanted, self._mismatch(name, args, given))
            raise
        made = _tensors(result)
        for tensor in made:
            if sources:
                mark(tensor, sources)
            if not tensor._is_view() and not any(tensor is other for other in given):
                self.values += tensor.numel()
        if self.values > _MOST_VALUES:
            raise TooLarge
        if made and sources:
            self.weights += sum(x.numel() for x in given if isinstance(x, nn.Parameter))
            self.reached.add(
                (id(self._layers[-1][0]) if self._layers else 0, name, sys._getframe(1).f_lineno)
            )
            if name in ("view", "reshape") and self._is_folded(given[0], made[0]):
                self.misreadings.append(Clue("folded", sources, [], self._mismatch(name, args, given)))
        return result

    def _is_folded(self, before: torch.Tensor, after: torch.Tensor) -> bool:
        if before.is_nested or min(before.dim(), after.dim()) < 2:
            return False
        return len(before) == self.rows != len(after) and before.shape[-1] != after.shape[-1]

    def _mismatch(self, name: str, args: Any, given: list[torch.Tensor]) -> tuple[int, int] | None:
        shapes = [list(tensor.shape) for tensor in given if not tensor.is_nested and tensor.dim()]
        if not shapes or len(shapes) < len(given):
            return None
        if name in ("view", "reshape"):
            target = args[1] if args[1:] and isinstance(args[1], list | tuple) else args[1:]
            if not target or not all(isinstance(length, int) for length in target):
                return None
            size, stated = math.prod(shapes[0]), abs(math.prod(target))
            return (size // self.rows if target[0] == -1 else size), stated
        if len(shapes) < 2:
            return None
        one, other = shapes[:2]
        if name == "linear":
            pairs = [(one[-1], other[-1])]
        elif name in _PRODUCTS:
            pairs = [(one[-1], other[-2:][0])]
        elif name in ("batch_norm", "group_norm", "instance_norm"):
            pairs = [(one[1:2][0], other[0])] if one[1:] else []
        elif name == "layer_norm":
            pairs = [(math.prod(one[-len(other) :]), math.prod(other))]
        elif name.startswith("conv"):
            pairs = [(one[1], other["transpose" not in name])] if len(one) == len(other) > 2 else []
        else:
            pairs = [pair for pair in zip(one[::-1], other[::-1], strict=False) if 1 not in pair]
        found = next((pair for pair in pairs if pair[0] != pair[1]), None)
        return (found[1], found[0]) if found and not _sources(given[0]) else found

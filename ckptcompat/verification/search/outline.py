"""Follows one pass, to learn the order of the calls and which slots each tensor is computed from."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ckptcompat.tensors.memory import is_ordinary, storage_id
from ckptcompat.verification.arguments import tensors_in
from ckptcompat.verification.search.bench import Bench, Call
from ckptcompat.verification.search.puzzle import Slot

Slots = frozenset[Slot]


class Station(NamedTuple):
    """A tensor that a layer takes or gives."""

    call: Call
    is_output: bool
    path: str
    size: int
    slots: Slots


def stations(bench: Bench) -> list[Station]:
    flow, found = _Flow(), []
    open_calls: list[Call] = []
    for slot in bench.puzzle.slots:
        for tensor in bench.tensors_of(slot).values():
            tensor.data = tensor.data.clone()  # Tensors of a file may share a storage.
            flow.slots[storage_id(tensor)] = frozenset([slot])

    def note(value: Any, is_output: bool) -> None:
        for path, tensor in tensors_in(value, ""):
            if is_ordinary(tensor) and tensor.is_floating_point() and (slots := flow.of(tensor)):
                found.append(Station(open_calls[-1], is_output, path, tensor.numel(), slots))

    def before(layer: nn.Module, *arguments: Any) -> None:
        call = Call(layer, open_calls[-1] if open_calls else None, flow.used)
        for outer in open_calls:
            outer.inner.append(call)
        open_calls.append(call)
        note(arguments, is_output=False)

    def after(_: nn.Module, __: Any, output: Any) -> None:
        note(output, is_output=True)
        open_calls.pop()

    with ExitStack() as stack:
        for layer in bench.model.modules():
            if not isinstance(layer, torch.jit.ScriptModule):  # It takes no hooks.
                # First, since the hook of a weight norm uses the layer's tensors.
                stack.enter_context(layer.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
                stack.enter_context(layer.register_forward_hook(after))
        stack.enter_context(flow)
        bench.run(bench.model, bench.given)
    return found


class _Flow(TorchFunctionMode):
    """Hands on from storage to storage the slots that went into it."""

    def __init__(self) -> None:
        super().__init__()
        self.slots: dict[Hashable, Slots] = {}
        self.used: Slots = frozenset()

    def of(self, tensor: torch.Tensor) -> Slots:
        return self.slots.get(storage_id(tensor), frozenset())

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        is_write = getattr(func, "__name__", "") == "__setitem__"
        if outputs := list(_dense(args[0] if is_write else result)):
            slots = frozenset[Slot]().union(*map(self.of, _dense((args, kwargs))))
            self.used = self.used if slots <= self.used else self.used | slots
            self.slots |= dict.fromkeys(map(storage_id, outputs), slots)
        return result


def _dense(value: Any) -> Iterator[torch.Tensor]:
    return (tensor for _, tensor in tensors_in(value, "") if is_ordinary(tensor) and tensor.numel())

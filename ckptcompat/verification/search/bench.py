"""A model whose weights are exchanged between passes, and of which any part can be run again."""

import copy
import math
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn

from ckptcompat.core.errors import UsageError
from ckptcompat.core.options import spell
from ckptcompat.models.describe import state_of
from ckptcompat.tensors.ambient import torch_defaults
from ckptcompat.tensors.bridge import is_lazy
from ckptcompat.verification.arguments import ModelInput, Tensors
from ckptcompat.verification.inputs import floating_dtype
from ckptcompat.verification.passes import MODEL_ERRORS
from ckptcompat.verification.reference.coverage import disturbed
from ckptcompat.verification.search.puzzle import Assignment, Puzzle, Slot

_Result = TypeVar("_Result")


class OutOfTimeError(Exception):
    """The search's time is over."""


class _Reached(BaseException):  # Not an Exception, which the model's own code might catch.
    """Ends a pass early, with what was wanted from it."""


@dataclass(eq=False)
class Call:
    """One call of a layer."""

    layer: nn.Module
    parent: "Call | None"
    # The slots that the pass had used when the call began.
    used_before: frozenset[Slot]
    # The calls that it makes, however deep, in their order.
    inner: list["Call"] = field(default_factory=list)


class Bench:
    def __init__(self, model: nn.Module, puzzle: Puzzle, arguments: ModelInput) -> None:
        self.model, self.puzzle = model, puzzle
        self.live = {key: value for key, value in state_of(model).items() if isinstance(value, torch.Tensor)}
        if any(tensor.is_meta or is_lazy(tensor) for tensor in self.live.values()):
            cause = f"{spell('search')} runs the model, which has tensors without data"
            raise UsageError(cause, "Build it on a real device, and call it once if it has lazy layers.")
        dtype, device = floating_dtype(model), next((x.device for x in self.live.values()), None)
        given = arguments.map(lambda _, x: x.to(device, dtype if x.is_floating_point() else None))
        self.given = given.args, given.kwargs
        self._deadline = math.inf
        self._shared: dict[int, Any] = {id(layer): layer for layer in model.modules()}
        self._installed: Assignment = {}
        self._arguments: dict[Call, tuple[Hashable, Any]] = {}

    @contextmanager
    def loaded(self) -> Iterator[None]:
        """A block in which the model has the file's weights. Afterwards it is as it was."""
        with ExitStack() as stack:
            for manager in (torch_defaults(), torch.no_grad(), torch.random.fork_rng([])):
                stack.enter_context(manager)
            for layer in self.model.modules():
                stack.callback(setattr, layer, "training", layer.training)
            for tensor in self.live.values():
                stack.callback(setattr, tensor, "data", tensor.data)
            self.model.eval()
            self.put(self.puzzle.given())
            yield

    def limit(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    def put(self, values: Tensors) -> None:
        for key, value in values.items():
            if (live := self.live.get(key)) is not None:
                value = value if value.is_quantized else value.to(live.device, live.dtype)
                live.data = value.contiguous() if value.layout is torch.strided else value

    def install(self, assignment: Assignment) -> None:
        for slot, choice in assignment.items():
            if self._installed.get(slot) != choice:
                self.put(self.puzzle.values(slot, choice))
                self._installed[slot] = choice

    def tensors_of(self, slot: Slot) -> Tensors:
        keys = slot.item.keys if slot.item.shape is not None else ()
        return {key: self.live[key] for key in keys if key in self.live}

    @contextmanager
    def disturbed(self, slot: Slot) -> Iterator[None]:
        """A block in which the slot holds other values, to see whether anything depends on them."""
        own = {key: tensor.data for key, tensor in self.tensors_of(slot).items()}
        self.put({key: disturbed(value) for key, value in own.items()})
        try:
            yield
        finally:
            self.put(own)

    def run(self, layer: nn.Module, arguments: Any) -> Any:
        """Call it on copies, since it may write to its input or to a cache."""
        if time.monotonic() > self._deadline:
            raise OutOfTimeError
        args, kwargs = copy.deepcopy(arguments, self._shared.copy())
        return layer(*args, **kwargs)

    def replay(self, call: Call, is_output: bool, varied: Iterable[Slot]) -> tuple[Any, Callable[[], Any]]:
        """A function that gives what the call takes or returns, and the arguments from which that starts.

        It runs the innermost call that holds every use of the slots that are to be varied.
        """
        scope = call if is_output or not call.parent else call.parent
        while scope.parent and not scope.used_before.isdisjoint(varied):
            scope = scope.parent
        arguments = self._arguments_of(scope)
        return arguments, lambda: self._until(scope, arguments, call, is_output)

    def _arguments_of(self, call: Call) -> Any:
        if call.parent is None:
            return self.given
        state = tuple(map(self._installed.get, call.used_before))
        if call not in self._arguments or self._arguments[call][0] != state:
            found = self._until(call.parent, self._arguments_of(call.parent), call, is_output=False)
            # Only those of the calls around it are needed again.
            self._arguments = {x: kept for x, kept in self._arguments.items() if call in x.inner}
            self._arguments[call] = state, found
        return self._arguments[call][1]

    def _until(self, scope: Call, arguments: Any, call: Call, is_output: bool) -> Any:
        if call is scope:
            return self.run(scope.layer, arguments)
        earlier = [other for other in scope.inner[: scope.inner.index(call)] if other.layer is call.layer]

        def reached(_: nn.Module, *values: Any) -> None:
            if not earlier:
                raise _Reached(values[-1] if is_output else values)
            earlier.pop()

        register = call.layer.register_forward_hook if is_output else call.layer.register_forward_pre_hook
        with register(reached, with_kwargs=True):
            try:
                self.run(scope.layer, arguments)
            except _Reached as stop:
                return stop.args[0]
        raise LookupError("with these weights the layer is not called")


def attempt(function: Callable[[], _Result]) -> _Result | None:
    """Its result, or None if the model raises, as it may with the wrong weights."""
    try:
        return function()
    except OutOfTimeError:
        raise
    except MODEL_ERRORS:
        return None

"""Runs a library's conversion on tensors without data, and notes what it does to each.

The notes give each result's sources, and a way to compute that result alone once its bytes are needed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ckptcompat.core.owners import How, Made
from ckptcompat.core.storage import compacted
from ckptcompat.core.tree import Shape, StoredTensor, Tensor
from ckptcompat.tensors.bridge import BorrowedTensor, dtype_of, torch_dtype
from ckptcompat.tensors.lazy import computed, reshaped, values
from ckptcompat.tensors.memory import storage_id

Conversion = Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor]]

# The operators that copy elements and compute none. Views say so themselves.
_COPYING = {"cat", "stack", "clone", "flip", "roll", "repeat", "_unsafe_view", "index", "index_select"}


def traced(conversion: Conversion, tensors: Mapping[str, Tensor]) -> dict[str, Made]:
    """What `conversion` makes of the tensors. They are read now only if it needs their values to decide."""
    try:
        return _Trace().run(conversion, tensors, _without_data)
    except (RuntimeError, TypeError):
        return _Trace().run(conversion, tensors, lambda tensor: values(tensor).contiguous().clone())


def _without_data(tensor: Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=torch_dtype(tensor.dtype), device="meta")


@dataclass(eq=False)
class _Memory:
    """A storage, with the steps that made it, viewed it or wrote to it."""

    key: str | None = None
    steps: list["_Step"] = field(default_factory=list)
    is_written: bool = False


@dataclass(eq=False)
class _Slot:
    """Stands for a tensor in the steps."""

    memory: _Memory


class _Step(NamedTuple):
    number: int
    operator: Any
    arguments: Any
    results: list[_Slot | None]


class _Trace(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # Each tensor is kept beside its slot so that its id cannot be used again.
        self._slots: dict[int, tuple[torch.Tensor, _Slot]] = {}
        self._memories: dict[Any, _Memory] = {}
        self._inputs: dict[str, _Slot] = {}
        self._count = 0

    def run(
        self, conversion: Conversion, tensors: Mapping[str, Tensor], read: Callable[[Tensor], torch.Tensor]
    ) -> dict[str, Made]:
        given = {key: read(tensor) for key, tensor in tensors.items()}
        for key, value in given.items():
            self._inputs[key] = self._slot(value)
            self._inputs[key].memory.key = key
        with torch.no_grad(), self:
            results = conversion(given)
        return {key: self._made(value, tensors) for key, value in results.items()}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = args, kwargs or {}
        given = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
        named = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | arguments[1]
        changed = (a.name for a in func._schema.arguments if a.alias_info and a.alias_info.is_write)
        written = tree_leaves([named[name] for name in changed if name in named])
        if any(id(tensor) not in self._slots for tensor in written):
            raise RuntimeError("it writes to a tensor that is not the file's")
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise RuntimeError("it makes up random values")
        if given and not any(id(tensor) in self._slots for tensor in given):
            return func(*args, **arguments[1])
        noted = tree_map_only(torch.Tensor, self._noted, arguments)
        if any(tensor.is_meta for tensor in given):
            if not all(tensor.is_meta for tensor in written):
                raise RuntimeError("it needs the values")
            arguments = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), arguments)
        result = func(*arguments[0], **arguments[1])
        if "empty" in func.overloadpacket.__name__ and getattr(result, "is_meta", False):
            raise RuntimeError("it may skip its work for a tensor without data, as timm's resampling does")
        slots = [self._slot(x) if isinstance(x, torch.Tensor) else None for x in tree_leaves(result)]
        self._count += 1
        step, targets = _Step(self._count, func, noted, slots), [self._slot(x).memory for x in written]
        for memory in {*(slot.memory for slot in slots if slot), *targets}:
            memory.steps.append(step)
            memory.is_written |= memory in targets
        return result

    def _slot(self, tensor: torch.Tensor) -> _Slot:
        if id(tensor) not in self._slots:
            self._slots[id(tensor)] = tensor, _Slot(self._memories.setdefault(storage_id(tensor), _Memory()))
        return self._slots[id(tensor)][1]

    def _noted(self, tensor: torch.Tensor) -> _Slot | torch.Tensor:
        if id(tensor) in self._slots:
            return self._slot(tensor)
        if tensor.is_meta or storage_id(tensor) in self._memories:
            raise RuntimeError("it uses a tensor whose values cannot be followed")
        return tensor.detach().to("cpu", copy=True)  # It may be the model's, which the load overwrites.

    def _made(self, value: torch.Tensor, tensors: Mapping[str, Tensor]) -> Made:
        slot = self._noted(value)
        if isinstance(slot, torch.Tensor):
            return Made(computed(dtype_of(slot), tuple(slot.shape), slot.clone), (), How.COMPUTED)
        shape, key = tuple(value.shape), slot.memory.key
        if key is not None and slot is self._inputs[key] and not slot.memory.is_written:
            return Made(tensors[key], (key,))
        steps, memories = _history(slot)
        sources = tuple(memory.key for memory in memories if memory.key is not None)
        is_written = any(memory.is_written for memory in memories)
        replay = partial(_replay, steps, [self._inputs[source] for source in sources], slot, is_written)
        inputs, dtype = [tensors[source] for source in sources], dtype_of(value)
        if (
            is_written
            or any(x.dtype != dtype for x in inputs)
            or not (inputs and all(map(_only_moves, steps)))
        ):
            return Made(computed(dtype, shape, replay, *inputs), sources, How.COMPUTED)
        if key is not None and value.is_contiguous() and value.numel() == inputs[0].numel:
            return Made(reshaped(inputs[0], shape), sources)
        if key is not None and all(value.stride()):
            repeat: Callable[..., Tensor] = partial(
                _view, replay, shape, value.stride(), int(value.storage_offset())
            )
        else:
            repeat = partial(_rearranged, replay, shape)
        return Made(repeat(*inputs), sources, How.REARRANGED, repeat)


def _history(slot: _Slot) -> tuple[list[_Step], list[_Memory]]:
    """The steps on which a tensor depends, in their order, and the storages that they use."""
    memories, seen, steps = [slot.memory], {slot.memory}, {}
    for memory in memories:
        for step in memory.steps:
            steps[step.number] = step
            for leaf in tree_leaves(step.arguments):
                if isinstance(leaf, _Slot) and leaf.memory not in seen:
                    seen.add(leaf.memory)
                    memories.append(leaf.memory)
    return [steps[number] for number in sorted(steps)], memories


def _only_moves(step: _Step) -> bool:
    return bool(step.operator.is_view) or step.operator.overloadpacket.__name__ in _COPYING


def _replay(
    steps: Sequence[_Step], inputs: Sequence[_Slot], result: _Slot, is_written: bool, *given: torch.Tensor
) -> torch.Tensor:
    held = {
        slot: (x.clone() if is_written else x).contiguous() for slot, x in zip(inputs, given, strict=True)
    }
    for step in steps:
        args, kwargs = tree_map_only(_Slot, held.__getitem__, step.arguments)
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        # With data, an operator may lay its result out otherwise, so that no view gives the shape.
        is_reshape = step.operator in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
        made = tree_leaves((torch.reshape if is_reshape else step.operator)(*args, **kwargs))
        held |= {slot: value for slot, value in zip(step.results, made, strict=True) if slot}
    return held[result]


def _rearranged(replay: Callable[..., torch.Tensor], shape: Shape, *inputs: Tensor) -> Tensor:
    return computed(inputs[0].dtype, shape, replay, *inputs)


def _view(
    replay: Callable[..., torch.Tensor], shape: Shape, stride: Shape, offset: int, whole: Tensor
) -> Tensor:
    if isinstance(whole, StoredTensor) and whole.is_contiguous:
        # In a storage of its own, so that a part never keeps the whole, nor ties one layer to another.
        return compacted(replace(whole, shape=shape, stride=stride, offset=whole.offset + offset))
    if isinstance(whole, BorrowedTensor):
        return BorrowedTensor.of(replay(whole.value.detach()))
    return _rearranged(replay, shape, whole)

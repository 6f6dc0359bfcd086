"""Makes tensors answer and move as if their virtual devices were real."""

import os
import sys
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ckptcompat.tensors.bridge import is_lazy
from ckptcompat.verification.simulation.places import HOST, Machine, Place, place_of, put, tensors_among
from ckptcompat.workers import locations

_QUESTIONS = frozenset({"device", "is_cuda", "is_cpu", "get_device"})
_MOVES = frozenset({"to", "cuda", "cpu", "type", "type_as"})
_REPLICATING = f"nn{os.sep}parallel{os.sep}", f"nn{os.sep}modules{os.sep}module.py"


@cache
def _is_deceived(file: str) -> bool:
    """The rest of torch is told the truth, or it would reach for cuDNN, streams and CUDA's generators."""
    return not locations.is_torchs(file) or any(part in file for part in _REPLICATING)


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, place: Place | None) -> torch.Tensor:
        ctx.origin = place_of(tensor)
        return put(tensor.clone(), place)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return _Transfer.apply(gradients[0], ctx.origin), None  # type: ignore[no-untyped-call]


class Pretence(TorchFunctionMode):
    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self.machine = machine

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        is_deceived = _is_deceived(sys._getframe(1).f_code.co_filename)
        is_method = bool(args) and isinstance(args[0], torch.Tensor)
        self.machine.depth += 1
        try:
            if is_method and name in _QUESTIONS and is_deceived and not args[0].is_meta:
                return self._answer(name, args[0])
            if is_method and name in _MOVES:
                return self._move(name, args[0], args[1:], kwargs, is_deceived)
            if is_method and name == "pin_memory":
                return args[0]
            if is_method and name in ("numpy", "__array__"):
                self._require_host(args[0])
            return self._call(func, name, args, kwargs, is_deceived)
        finally:
            self.machine.depth -= 1

    def _index(self, tensor: torch.Tensor) -> int:
        place = place_of(tensor)
        return place.index if place else HOST if self.machine.is_building else self.machine.current

    def _answer(self, question: str, tensor: torch.Tensor) -> Any:
        index = self._index(tensor)
        if question == "device":
            return Place(index).device
        return index if question == "get_device" else (index == HOST) == (question == "is_cpu")

    def _require_host(self, tensor: torch.Tensor) -> None:
        if (place := place_of(tensor)) and place.index != HOST:
            raise TypeError(
                f"can't convert {place.device} device type tensor to numpy. Use Tensor.cpu() first."
            )

    def _call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any], is_deceived: bool) -> Any:
        device = kwargs.get("device")
        index = None if device is None or func is torch._C._nn._parse_to else self.machine.index_of(device)
        if index is not None:
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        result = func(*args, **kwargs)
        if not isinstance(result, torch.Tensor):
            return result
        given = list(tensors_among([args, list(kwargs.values())]))
        if index is not None:
            place = self._destination(index, name, is_deceived)
            if name in ("as_tensor", "asarray") and given:
                return self._transfer(result, place)
            return put(result, place)
        if place_of(result) is None:
            if not given:
                put(result, Place(HOST, name, locations.of_caller()))
            elif name.startswith("new"):
                put(result, place_of(given[0]))
        return result

    def _destination(self, index: int, call: str, is_deceived: bool) -> Place | None:
        # When torch asks for the CPU, it means the device of another tensor.
        return (
            Place(index, call, locations.of_caller(), is_wanted=True)
            if is_deceived or index != HOST
            else None
        )

    def _move(
        self, name: str, tensor: torch.Tensor, args: Any, kwargs: dict[str, Any], is_deceived: bool
    ) -> Any:
        if name == "type":
            return self._type(tensor, args[0] if args else kwargs.get("dtype"), is_deceived)
        other = next(tensors_among([args, list(kwargs.values())]), None)
        index: int | None
        if other is not None:
            return self._transfer(tensor.to(other), place_of(other))
        if name == "to":
            device = kwargs.pop("device", None)
            if args and not isinstance(args[0], torch.dtype):
                device, *args = args
            index = None if device is None else self.machine.index_of(device)
            if index is None:
                return tensor.to(*([] if device is None else [device]), *args, **kwargs)
            tensor = tensor.to("cpu", *args, **kwargs)
        else:
            device = args[0] if args else kwargs.get("device")
            index = HOST if name == "cpu" else self.machine.index_of("cuda" if device is None else device)
            assert index is not None
        return self._transfer(tensor, self._destination(index, name, is_deceived or name == "cpu"))

    def _type(self, tensor: torch.Tensor, wanted: Any, is_deceived: bool) -> Any:
        index = self._index(tensor)
        if wanted is None:
            return tensor.type().replace(
                "torch.", "torch.cuda." if index != HOST and is_deceived else "torch."
            )
        if isinstance(wanted, torch.dtype):
            return tensor.type(wanted)
        text = wanted if isinstance(wanted, str) else f"{wanted.__module__}.{wanted.__name__}"
        index = HOST if ".cuda." not in text else self.machine.current if index == HOST else index
        cast = tensor.type(text.replace(".cuda.", "."))
        return self._transfer(cast, self._destination(index, "type", is_deceived))

    def _transfer(self, tensor: torch.Tensor, place: Place | None) -> Any:
        now = place_of(tensor)
        if place is None:
            has_arrived = now is None or now.index != HOST
        else:
            has_arrived = now is not None and now.index == place.index
        if has_arrived or is_lazy(tensor):
            return tensor
        if not tensor.requires_grad:
            return put(tensor.clone(), place)
        return _Transfer.apply(tensor, place)  # type: ignore[no-untyped-call]

"""Makes tensors answer and move as if their virtual devices were real."""

import os
import sys
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ckptcompat.tensors.bridge import is_lazy
from ckptcompat.verification.devices import HOST, DeviceTag
from ckptcompat.verification.simulation.fake_gpus import FakeGpus, set_tag, tag_of, tensors_among
from ckptcompat.workers import locations

_QUESTIONS = {"device", "is_cuda", "is_cpu", "get_device"}
_MOVES = {"to", "cuda", "cpu", "type", "type_as"}
_REPLICATING = f"nn{os.sep}parallel{os.sep}", f"nn{os.sep}modules{os.sep}module.py"


@cache
def _sees_fake_gpus(file: str) -> bool:
    """Whether this code is shown the GPUs. Most of torch is not, or it would reach for cuDNN and streams."""
    return not locations.is_torchs(file) or any(part in file for part in _REPLICATING)


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, tag: DeviceTag | None) -> torch.Tensor:
        ctx.origin = tag_of(tensor)
        return set_tag(tensor.clone(), tag)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return _Transfer.apply(gradients[0], ctx.origin), None  # type: ignore[no-untyped-call]


class FakeDeviceMode(TorchFunctionMode):
    def __init__(self, gpus: FakeGpus) -> None:
        super().__init__()
        self.gpus = gpus

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        sees_fake_gpus = _sees_fake_gpus(sys._getframe(1).f_code.co_filename)
        is_method = bool(args) and isinstance(args[0], torch.Tensor)
        self.gpus.depth += 1
        try:
            if is_method and name in _QUESTIONS and sees_fake_gpus and not args[0].is_meta:
                return self._answer(name, args[0])
            if is_method and name in _MOVES:
                return self._move(name, args[0], args[1:], kwargs, sees_fake_gpus)
            if is_method and name == "pin_memory":
                return args[0]
            if is_method and name == "record_stream":
                return None
            if is_method and name in ("numpy", "__array__"):
                self._require_host(args[0])
            return self._call(func, name, args, kwargs, sees_fake_gpus)
        finally:
            self.gpus.depth -= 1

    def _index(self, tensor: torch.Tensor) -> int:
        untagged = HOST if self.gpus.is_building else self.gpus.current
        return tag.index if (tag := tag_of(tensor)) else untagged

    def _answer(self, question: str, tensor: torch.Tensor) -> Any:
        index = self._index(tensor)
        if question == "device":
            return DeviceTag(index).device
        return index if question == "get_device" else (index == HOST) == (question == "is_cpu")

    def _require_host(self, tensor: torch.Tensor) -> None:
        if (tag := tag_of(tensor)) and tag.index != HOST:
            message = f"can't convert {tag.device} device type tensor to numpy. Use Tensor.cpu() first."
            raise TypeError(message)

    def _call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any], sees_fake_gpus: bool) -> Any:
        device = kwargs.get("device")
        index = None if device is None or func is torch._C._nn._parse_to else self.gpus.index_of(device)
        if index is not None:
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        result = func(*args, **kwargs)
        if name == "_pad_packed_sequence":  # It fills new tensors, and no operation passes a tag on.
            return set_tag(result[0], tag_of(args[0])), set_tag(result[1], DeviceTag(HOST))
        if not isinstance(result, torch.Tensor):
            return result
        given = list(tensors_among([args, list(kwargs.values())]))
        if index is not None:
            tag = self._destination(index, name, sees_fake_gpus)
            if name in ("as_tensor", "asarray") and given:
                return self._transfer(result, tag)
            return set_tag(result, tag)
        if tag_of(result) is None:
            if not given:
                set_tag(result, DeviceTag(HOST, name, locations.of_caller()))
            elif name.startswith("new"):
                set_tag(result, tag_of(given[0]))
        return result

    def _destination(self, index: int, call: str, sees_fake_gpus: bool) -> DeviceTag | None:
        if index == HOST and not sees_fake_gpus:
            return None  # When torch asks for the CPU, it means the device of another tensor.
        return DeviceTag(index, call, locations.of_caller(), is_explicit=True)

    def _move(self, name: str, tensor: torch.Tensor, args: Any, kwargs: Any, sees_fake_gpus: bool) -> Any:
        if name == "type":
            return self._type(tensor, args[0] if args else kwargs.get("dtype"), sees_fake_gpus)
        other = next(tensors_among([args, list(kwargs.values())]), None)
        if other is not None:
            return self._transfer(tensor.to(other), tag_of(other))
        if name == "to":
            device = kwargs.pop("device", None)
            if args and args[0] is None:  # As from `Module.to` with a dtype alone.
                return tensor.to(*args, **kwargs)
            if args and not isinstance(args[0], torch.dtype):
                device, *args = args
            index = None if device is None else self.gpus.index_of(device)
            if index is None:
                return tensor.to(*([] if device is None else [device]), *args, **kwargs)
            tensor = tensor.to("cpu", *args, **kwargs)
        else:
            device = args[0] if args else kwargs.get("device")
            index = HOST if name == "cpu" else self.gpus.index_of("cuda" if device is None else device)
            assert index is not None
        return self._transfer(tensor, self._destination(index, name, sees_fake_gpus or name == "cpu"))

    def _type(self, tensor: torch.Tensor, wanted: Any, sees_fake_gpus: bool) -> Any:
        index = self._index(tensor)
        if wanted is None:
            prefix = "torch.cuda." if index != HOST and sees_fake_gpus else "torch."
            return tensor.type().replace("torch.", prefix)
        if isinstance(wanted, torch.dtype):
            return tensor.type(wanted)
        text = wanted if isinstance(wanted, str) else f"{wanted.__module__}.{wanted.__name__}"
        index = HOST if ".cuda." not in text else self.gpus.current if index == HOST else index
        cast = tensor.type(text.replace(".cuda.", "."))
        return self._transfer(cast, self._destination(index, "type", sees_fake_gpus))

    def _transfer(self, tensor: torch.Tensor, tag: DeviceTag | None) -> Any:
        now = tag_of(tensor)
        if tag is None:
            has_arrived = now is None or now.index != HOST
        else:
            has_arrived = now is not None and now.index == tag.index
        if has_arrived or is_lazy(tensor):
            return tensor
        if not tensor.requires_grad:
            return set_tag(tensor.clone(), tag)
        return _Transfer.apply(tensor, tag)  # type: ignore[no-untyped-call]

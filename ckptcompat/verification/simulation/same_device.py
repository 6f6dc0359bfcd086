"""CUDA's rules on which tensors may meet in one operation."""

import sys
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ckptcompat.verification.devices import HOST, DeviceTag
from ckptcompat.verification.simulation.fake_gpus import FakeGpus, set_tag, tag_of, tensors_among
from ckptcompat.workers import locations

_CROSSING = {"copy_", "set_", "is_same_size", "is_set_to", "resize_as_", "_has_compatible_shallow_copy_type"}
# Only the first argument of these decides the device. The others may also be on the host.
_HOST_ARGUMENTS = {"_ctc_loss", "ctc_loss", "tensor_split", "_pack_padded_sequence"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"}
# `torch.from_numpy` and `torch.FloatTensor` show up as these, and nowhere else.
_CONSTRUCTORS = {"lift_fresh", "empty"}


class SameDeviceMode(TorchDispatchMode):
    def __init__(self, gpus: FakeGpus) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.gpus = gpus

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operation imports the compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        with torch._C.DisableTorchFunction():
            tag = None if name in _CROSSING else self._common_tag(name, args, kwargs)
            is_on_gpu = tag is not None and tag.index != HOST
            result = _as_on_cuda(func, name, args, kwargs) if is_on_gpu else func(*args, **kwargs)
            if name in _CONSTRUCTORS and self._is_called_by_user():
                is_numpy = name == "lift_fresh" and "from_numpy" in sys._getframe(1).f_code.co_names
                tag = DeviceTag(HOST, "from_numpy" if is_numpy else "Tensor", locations.of_caller())
            if name == "_pack_padded_sequence":
                set_tag(result[1], DeviceTag(HOST))
            for tensor in tensors_among(result):
                if tag and tag_of(tensor) is None:
                    set_tag(tensor, tag)
            return result

    def _is_called_by_user(self) -> bool:
        is_direct = not (self.gpus.depth or self.gpus.is_in_backward)
        return is_direct and locations.is_users(sys._getframe(2).f_code.co_filename)

    def _common_tag(self, name: str, args: Any, kwargs: dict[str, Any]) -> DeviceTag | None:
        """The tag that the result inherits. Raises as torch does if the arguments may not meet."""
        tensors = list(tensors_among([args, list(kwargs.values())]))
        tagged = [(tensor, tag) for tensor in tensors if (tag := tag_of(tensor))]
        if name == "_pack_padded_sequence" and (lengths := tag_of(args[1])) and lengths.index != HOST:
            self.gpus.last_clash = ()
            message = f"'lengths' argument should be a 1D CPU int64 tensor, but got {lengths.device}"
            raise RuntimeError(message)
        # A tensor without a tag may be on a GPU, so what may stay on the host does not decide beside it.
        is_open = len(tagged) < len(tensors) and any(t.dim() and not tag_of(t) for t in tensors)
        if is_open or len({tag.index for _, tag in tagged}) > 1:
            tagged = [pair for pair in tagged if pair[1].index != HOST or not _may_stay(pair[0], name, args)]
        tags = [tag for _, tag in tagged]
        if len({tag.index for tag in tags}) <= 1:
            return next((tag for tag in tags if tag.owner or tag.call), tags[0] if tags else None)
        if self.gpus.is_in_backward and not self.gpus.depth:
            return None  # torch's own derivatives move their results, which cannot be seen here.
        self.gpus.last_clash = tuple(tags)
        devices = " and ".join(dict.fromkeys(str(tag.device) for tag in tags))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} was given {devices}")


def _as_on_cuda(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operation, also for the dtypes that only CUDA's kernel takes and that code picks for a GPU."""
    if name == "histc" and not args[0].is_floating_point() and "out" not in kwargs:
        return func(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
    return func(*args, **kwargs)


def _may_stay(tensor: torch.Tensor, name: str, args: Any) -> bool:
    """Whether a tensor on the host may take part in an operation on a GPU."""
    is_first = bool(args) and tensor is args[0]
    if name in _INDEXING and any(tensor is index for index in args[1]):
        return True
    if name in _HOST_ARGUMENTS:
        return not is_first
    return tensor.dim() == 0 and not (is_first and name.endswith("_")) and name not in ("cat", "stack")

"""Which memory live tensors lie in, and whether they share it."""

import ctypes
from bisect import bisect_left
from collections.abc import Hashable, Iterable, Iterator
from itertools import accumulate

import torch

from ckptcompat.core.storage import Span, span_of


def writable(data: torch.Tensor) -> memoryview:
    """The bytes of a CPU tensor that is about to be filled. Keep the tensor for as long as the view."""
    # Not through `Tensor.numpy()`, which would forbid resizing the storage for good.
    memory = (ctypes.c_char * data.nbytes).from_address(data.data_ptr()) if data.nbytes else bytearray()
    return memoryview(memory).cast("B")


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether it is nothing but a strided view of a storage."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and tensor.layout is torch.strided and not tensor.is_nested


def storage_id(tensor: torch.Tensor) -> Hashable:
    """Equal for the views of one storage. On the meta device, that has no address."""
    storage = tensor.untyped_storage()
    return tensor.device, storage._cdata if tensor.is_meta else storage.data_ptr()


def span_in_storage(tensor: torch.Tensor) -> Span:
    return span_of(int(tensor.storage_offset()), tensor.shape, tensor.stride())


class Footprint:
    """The addresses that some tensors take up. Two storages may wrap the same ones, as through NumPy."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        spans = sorted(span for tensor in tensors for span in _addresses(tensor))
        self._starts = [start for start, _ in spans]
        self._furthest = list(accumulate((end for _, end in spans), max))

    def touches(self, tensor: torch.Tensor) -> bool:
        before = ((start, bisect_left(self._starts, end)) for start, end in _addresses(tensor))
        return any(count and self._furthest[count - 1] > start for start, count in before)


def _addresses(tensor: torch.Tensor) -> Iterator[Span]:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_mkldnn:
        return
    if hasattr(tensor, "__tensor_flatten__"):  # A wrapper, such as DTensor.
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        yield from (span for part in inner if isinstance(part, torch.Tensor) for span in _addresses(part))
    elif tensor.layout is torch.sparse_coo:
        yield from _addresses(tensor._values())
    elif tensor.layout is not torch.strided or tensor.is_nested:
        yield from _addresses(tensor.detach().values())
    elif tensor.numel() and (start := tensor.data_ptr()):
        yield start, start + span_of(0, tensor.shape, tensor.stride())[1] * tensor.element_size()

"""Puts a tensor of a distributed checkpoint together from the chunks that its ranks saved."""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import combinations, pairwise
from typing import NamedTuple

from ckptcompat.core import limits
from ckptcompat.core.checkpoint import Checkpoint
from ckptcompat.core.dtypes import DType
from ckptcompat.core.errors import damaged, errors_name_file
from ckptcompat.core.storage import ComputedStorage, array_chunks, as_array, dense_chunks
from ckptcompat.core.tree import Shape, StoredTensor, contiguous_stride
from ckptcompat.files.byte_source import ByteSource
from ckptcompat.formats.indexes import as_corruption, parse_json
from ckptcompat.formats.single import safetensors


class FileRange(NamedTuple):
    file: str
    source: ByteSource
    # From the same start to the end of the file.
    rest: ByteSource


class Chunk(NamedTuple):
    offsets: Shape
    sizes: Shape
    stored: FileRange


class Assembler:
    """Makes lazy tensors of chunks, and parses each rank's safetensors file only once."""

    def __init__(self, read_part: Callable[[ByteSource], Checkpoint]) -> None:
        self.read_part = read_part
        self.read_safetensors = cache(_read_safetensors)

    def tensor(self, key: str, dtype: DType, shape: Shape, chunks: list[Chunk]) -> StoredTensor:
        chunks = sorted(chunks, key=lambda chunk: chunk.offsets)
        _check_coverage(key, shape, chunks)
        nbytes = math.prod(shape) * dtype.itemsize
        limits.check_expansion(sum(chunk.stored.source.size for chunk in chunks), nbytes, key)
        storage = ComputedStorage(nbytes, partial(self._assemble, key, dtype, shape, chunks), key)
        return StoredTensor(dtype, shape, storage, 0, contiguous_stride(shape))

    def bytes_of(self, key: str, dtype: DType, chunk: Chunk) -> Iterator[bytes]:
        with errors_name_file(chunk.stored.file):
            yield from dense_chunks(self._open(key, dtype, chunk))

    def _assemble(self, key: str, dtype: DType, shape: Shape, chunks: list[Chunk]) -> Iterator[bytes]:
        if all(chunk.sizes[1:] == shape[1:] for chunk in chunks):  # Split by rows, so it streams.
            for chunk in chunks:
                yield from self.bytes_of(key, dtype, chunk)
            return
        import numpy as np

        whole = np.empty(shape, f"V{dtype.itemsize}")
        for chunk in chunks:
            region = tuple(slice(span.start, span.stop) for span in _spans(chunk))
            with errors_name_file(chunk.stored.file):
                whole[region] = as_array(self._open(key, dtype, chunk)).reshape(chunk.sizes)
        yield from array_chunks(whole)

    def _open(self, key: str, dtype: DType, chunk: Chunk) -> StoredTensor:
        """Read a chunk: a small file of `torch.save`, or a tensor in the one safetensors file of its rank."""
        if safetensors.recognises(chunk.stored.rest.head()):
            tensor = self.read_safetensors(chunk.stored.rest).get((key, chunk.offsets))
        else:
            tensor = self.read_part(chunk.stored.source).root
        if not (isinstance(tensor, StoredTensor) and (tensor.dtype, tensor.shape) == (dtype, chunk.sizes)):
            raise damaged(f"a chunk of {key} is not what .metadata describes")
        tensor.storage.owner = key
        return tensor


def _read_safetensors(source: ByteSource) -> dict[tuple[str, Shape], StoredTensor]:
    stored = safetensors.read_stored(source)
    with as_corruption("its list of chunks"):
        listed = parse_json(stored.annotations["DCP_SHARDING_INFO"].encode())
        return {(key, tuple(listed[key]["saved_offsets"])): tensor for key, tensor in stored.root.items()}


def _spans(chunk: Chunk) -> list[range]:
    return [range(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True)]


def _check_coverage(key: str, shape: Shape, chunks: list[Chunk]) -> None:
    spans = [_spans(chunk) for chunk in chunks]
    is_inside = all(span.stop <= length for axes in spans for span, length in zip(axes, shape, strict=True))
    is_whole = sum(math.prod(chunk.sizes) for chunk in chunks) == math.prod(shape)
    if not (is_inside and is_whole) or _overlap(spans):
        raise damaged(f"the chunks of {key} do not cover it exactly once")


def _overlap(spans: list[list[range]]) -> bool:
    """Whether two chunks overlap. No two start at one place, so those of a grid cannot."""
    cuts = (sorted({(span.start, span.stop) for span in axis}) for axis in zip(*spans, strict=True))
    if all(one[1] <= other[0] for axis in cuts for one, other in pairwise(axis)):
        return False
    if len(spans) > limits.IRREGULAR_CHUNKS:
        raise limits.exceeded("irregular chunks in one tensor", limits.IRREGULAR_CHUNKS)
    return any(
        all(a.start < b.stop and b.start < a.stop for a, b in zip(*pair, strict=True))
        for pair in combinations(spans, 2)
    )

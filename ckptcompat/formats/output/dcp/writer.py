"""Writes the data and the index of a distributed checkpoint.

The data is small files of `torch.save`, end to end. A rank reads each one that it needs whole, so a large
tensor is cut into chunks of rows, which is how `fully_shard` shares it out.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import IO, Any

from ckptcompat.core.errors import UnreadableError
from ckptcompat.core.storage import ComputedStorage, dense_chunks
from ckptcompat.core.tree import Shape, StoredTensor, TorchValue, contiguous_stride, tensors_in
from ckptcompat.files.checked_file import checked_file, readback_error
from ckptcompat.files.inputs import InputFiles
from ckptcompat.formats.output.dcp.flattening import Entry
from ckptcompat.formats.output.dcp.folder import INDEX
from ckptcompat.formats.output.write import LARGEST_INDEX_PARSED_AGAIN, Meter, Progress
from ckptcompat.formats.pickles.writer import Dialect, Instance, dump
from ckptcompat.formats.reading import read_checkpoint
from ckptcompat.formats.single import torch_zip

# Each chunk costs every rank an entry in the index, and its reader a call of `torch.load`.
SMALLEST_CHUNK = 1 << 20
MOST_CHUNKS = 100_000

_METADATA = "torch.distributed.checkpoint.metadata"
_STRIDED = TorchValue("torch.serialization._get_layout", ("torch.strided",))
_CONTIGUOUS = TorchValue(f"{_METADATA}._MEM_FORMAT_ENCODING", (0,))

# The offsets and the sizes of a chunk.
_Box = tuple[Shape, Shape]


def write(
    folder: Path, data_name: str, entries: Mapping[str, Entry], dialect: Dialect, progress: Progress | None
) -> None:
    values = [entry.value for entry in entries.values()]
    nbytes = sum({tensor.identity: tensor.nbytes for tensor in tensors_in(values)}.values())
    listed: dict[str, Instance] = {}
    places: dict[Instance, Instance] = {}
    with checked_file(folder / data_name) as file:
        data = _Data(file, data_name, dialect, Meter(nbytes, progress))
        for key, (_, value) in entries.items():
            if isinstance(value, StoredTensor):
                boxes = _boxes(value, max(SMALLEST_CHUNK, nbytes // MOST_CHUNKS))
                listed[key] = data.listing(value.dtype.name, value.shape, boxes)
                for number, place in enumerate(data.tensor(value, boxes)):
                    places[
                        _object("MetadataIndex", fqn=key, index=number, offset=_size(boxes[number][0]))
                    ] = place
            else:
                listed[key] = _object("BytesStorageMetadata")
                places[_object("MetadataIndex", fqn=key, index=None)] = data.value(value)
    paths = {key: entry.path for key, entry in entries.items()}
    index = dump(
        _object(
            "Metadata", state_dict_metadata=listed, planner_data=paths, storage_data=places, version="1.0.0"
        )
    ).data
    with checked_file(folder / INDEX) as file:
        file.write(index)
    if len(index) <= LARGEST_INDEX_PARSED_AGAIN:
        try:
            with InputFiles() as files:
                read_checkpoint(folder, files, opens_bytes=False)
        except UnreadableError as error:
            raise readback_error(error.cause) from error


class _Data:
    """The data file. What is added to it comes back as its place."""

    def __init__(self, file: IO[bytes], name: str, dialect: Dialect, meter: Meter) -> None:
        self._file, self._name, self._dialect, self._meter = file, name, dialect, meter
        self._written: dict[Hashable, list[Instance]] = {}
        self.listing = cache(_listing)  # Layers of one shape share it, which keeps the index small.

    def value(self, value: Any) -> Instance:
        start, pickled = self._file.tell(), dump(value, self._dialect)
        torch_zip.write(self._file, pickled, b"", self._meter.advance if pickled.storages else lambda _: None)
        state = {"relative_path": self._name, "offset": start, "length": self._file.tell() - start}
        return Instance("torch.distributed.checkpoint.filesystem._StorageInfo", state)

    def tensor(self, tensor: StoredTensor, boxes: Iterable[_Box]) -> list[Instance]:
        """The places of its chunks. Tied keys point to the same bytes."""
        if tensor.identity not in self._written:
            stream, places = _Stream(dense_chunks(tensor)), []
            for _, sizes in boxes:
                nbytes = (
                    tensor.nbytes * sizes[0] // tensor.shape[0] if tensor.shape != sizes else tensor.nbytes
                )
                storage = ComputedStorage(nbytes, partial(stream.take, nbytes))
                places.append(
                    self.value(StoredTensor(tensor.dtype, sizes, storage, 0, contiguous_stride(sizes)))
                )
            stream.finish()
            self._written[tensor.identity] = places
        return self._written[tensor.identity]


class _Stream:
    """Hands bytes out in runs, so that a computed tensor is worked out once for all its chunks."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._held, self._used = chunks, b"", 0

    def take(self, nbytes: int) -> Iterator[bytes]:
        while nbytes:
            if self._used == len(self._held):
                self._held, self._used = next(self._chunks), 0
            piece = self._held[self._used : self._used + nbytes]
            self._used, nbytes = self._used + len(piece), nbytes - len(piece)
            yield piece

    def finish(self) -> None:
        """Damage shows only at the end."""
        for _ in self._chunks:
            pass


def _boxes(tensor: StoredTensor, least_bytes: int) -> tuple[_Box, ...]:
    """A power of two of chunks, so that they line up with the shares of the usual world sizes."""
    origin = (0,) * len(tensor.shape)
    if tensor.nbytes < 2 * least_bytes or not tensor.shape:
        return ((origin, tensor.shape),)
    rows, pieces = tensor.shape[0], 1 << (tensor.nbytes // least_bytes).bit_length() - 1
    step = -(-rows // pieces)
    return tuple(
        ((top, *origin[1:]), (min(step, rows - top), *tensor.shape[1:])) for top in range(0, rows, step)
    )


def _listing(dtype: str, shape: Shape, boxes: tuple[_Box, ...]) -> Instance:
    state = TorchValue(f"torch.{dtype}"), _STRIDED, False, _CONTIGUOUS, False
    chunks = [_object("ChunkStorageMetadata", offsets=_size(at), sizes=_size(sizes)) for at, sizes in boxes]
    properties = Instance(f"{_METADATA}.TensorProperties", state)
    return _object("TensorStorageMetadata", properties=properties, size=_size(shape), chunks=chunks)


def _object(name: str, **fields: Any) -> Instance:
    return Instance(f"{_METADATA}.{name}", fields)


def _size(shape: Shape) -> TorchValue:
    return TorchValue("torch.Size", (shape,))

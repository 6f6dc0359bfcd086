"""Boxes of tensors, judged by NumPy's slices."""

import itertools
import random

import numpy as np
import pytest

from ckptcompat.core.boxes import cut
from ckptcompat.core.dtypes import DTYPES
from ckptcompat.core.runs import JoinedStorage, Run
from ckptcompat.core.storage import ComputedStorage, dense_chunks, rechunk
from ckptcompat.core.tiles import Tile, tiled
from ckptcompat.core.tree import StoredTensor, contiguous_stride
from ckptcompat.files.byte_source import ByteSource, FileStorage

INT32 = DTYPES["int32"]


def in_file(data, reads):
    def fetch(offset, length):
        reads.append(length)
        return data[offset : offset + length]

    return FileStorage(ByteSource(fetch, len(data)))


def plain(array, reads):
    return StoredTensor(
        INT32, array.shape, in_file(array.tobytes(), reads), 0, contiguous_stride(array.shape)
    )


def transposed(array, reads):
    stride = contiguous_stride(array.shape[::-1])[::-1]
    return StoredTensor(INT32, array.shape, in_file(bytes(8) + array.T.tobytes(), reads), 2, stride)


def joined(array, reads):
    data, step = array.tobytes(), array.nbytes // 3 + 1
    pieces = [data[start : start + step] for start in range(0, len(data), step)]
    runs = [Run(in_file(b"?" + piece, reads), 1, len(piece)) for piece in pieces]
    return StoredTensor(
        INT32, array.shape, JoinedStorage(len(data), lambda: runs), 0, contiguous_stride(array.shape)
    )


def in_tiles(array, reads):
    def tile(spans):
        part = array[tuple(slice(span.start, span.stop) for span in spans)]
        return Tile(tuple(span.start for span in spans), part.shape, lambda: plain(part, reads))

    halves = ([span for span in (range(n // 3), range(n // 3, n)) if span] for n in array.shape)
    return tiled(INT32, array.shape, map(tile, itertools.product(*halves)), "w")


def computed(array, reads):
    whole = plain(array, reads)
    return StoredTensor(
        INT32, array.shape, ComputedStorage(array.nbytes, whole.storage.chunks), 0, whole.stride
    )


def numbers(*shape):
    return np.arange(np.prod(shape, dtype=int), dtype="<i4").reshape(shape)


@pytest.mark.parametrize("form", [plain, transposed, joined, in_tiles, computed])
def test_any_box_and_any_range_of_it(form):
    rng = random.Random(0)
    for _ in range(150):
        shape = [rng.randint(1, 6) for _ in range(rng.randint(0, 3))]
        shape[-1:] = [n * rng.choice([1, 700]) for n in shape[-1:]]
        array = numbers(*shape)
        box = tuple(
            range(*sorted(rng.choices(range(n + 1), k=2))) if rng.random() < 0.7 else range(n) for n in shape
        )
        part = cut(form(array, []), box)
        assert b"".join(dense_chunks(part)) == array[tuple(slice(x.start, x.stop) for x in box)].tobytes()
        start, end = sorted(rng.choices(range(part.nbytes + 1), k=2))
        assert b"".join(part.storage.part(start, end - start)) == b"".join(part.storage.chunks())[start:end]


def test_a_box_of_an_expanded_tensor():
    row = plain(numbers(6), [])
    part = cut(StoredTensor(INT32, (4, 6), row.storage, 0, (0, 1)), (range(1, 4), range(2, 5)))
    assert b"".join(dense_chunks(part)) == np.tile(numbers(6)[2:5], 3).tobytes()


@pytest.mark.parametrize("form", [plain, joined, in_tiles])
@pytest.mark.parametrize("box", [(range(2, 5), range(9000)), (range(9), range(4000, 6000))])
def test_only_the_box_is_read(form, box):
    part = cut(form(numbers(9, 9000), reads := []), box)
    assert len(b"".join(dense_chunks(part))) == sum(reads) == part.nbytes


def test_short_rows_are_read_many_at_a_time_but_never_all_at_once():
    part = cut(plain(numbers(100_000, 8), reads := []), (range(100_000), range(2, 4)))
    assert b"".join(dense_chunks(part)) == numbers(100_000, 8)[:, 2:4].tobytes()
    assert 1 < len(reads) < 10


def test_a_computed_tensor_is_worked_out_once():
    array = numbers(9, 9000)
    b"".join(dense_chunks(cut(computed(array, reads := []), (range(9), range(10)))))
    assert sum(reads) == array.nbytes


def test_rechunk_keeps_the_bytes():
    rng = random.Random(0)
    chunks = [rng.randbytes(rng.choice([0, 1, 3, 7, 20])) for _ in range(200)]
    data = b"".join(chunks)
    assert [*rechunk(chunks, 7)] == [data[start : start + 7] for start in range(0, len(data), 7)]

"""A record's CRC, checked from its parts."""

import io
import random
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptcompat import UnreadableError
from ckptcompat.files.byte_source import ByteSource
from ckptcompat.files.zip.piecewise import checked_at_the_end
from ckptcompat.files.zip.reader import ZipArchive

DATA = random.Random(0).randbytes(size := 20_000)
PLACES = st.integers(0, 20).map(lambda place: place * size // 20)


def archived(data=DATA):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("record", data)
    return bytearray(file.getvalue())


def read(file, spans):
    fetched = []
    source = ByteSource(lambda at, length: fetched.append(length) or bytes(file[at : at + length]), len(file))
    record = ZipArchive(source, len(file)).record("record")
    record.check_header()
    fetched.clear()
    with checked_at_the_end():
        parts = [b"".join(record.part(start, end - start)) for start, end in spans]
    return parts, sum(fetched)


@given(st.lists(st.tuples(PLACES, PLACES).map(sorted), min_size=1, max_size=8), st.integers(0, size - 1))
def test_any_parts_in_any_order_show_damage_anywhere(spans, place):
    file = archived()
    assert read(file, spans)[0] == [DATA[start:end] for start, end in spans]
    file[file.index(DATA) + place] ^= 1
    with pytest.raises(UnreadableError, match="CRC"):
        read(file, spans)


def test_parts_that_do_not_overlap_are_read_once():
    assert read(archived(), [(9000, 15_000), (0, 100), (16_000, size), (100, 8000)])[1] == size

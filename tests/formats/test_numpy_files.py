"""Files of `numpy.save` and `numpy.savez` open as state dicts. NumPy is the judge."""

import io
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ckptcompat
from ckptcompat import UnreadableError

from tests.support import samples
from tests.support.helpers import cli, quietly
from tests.support.samples import archived, numpy_file

pytestmark = pytest.mark.filterwarnings("ignore::ckptcompat.MigrationWarning")
GRID = np.arange(24).reshape(2, 3, 4)
ARRAYS = {
    **{code: GRID.astype(code) for code in ("<f2", ">f4", "<f8", ">c8", "?", "u1", ">i2", ">u8")},
    "columns": np.asfortranarray(GRID.astype(">f8")),
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 3), "f4"),
}
WRITERS = {
    "npy": lambda values: numpy_file(np.save, values),
    "npz": lambda values: numpy_file(np.savez, **values),
    "compressed": lambda values: numpy_file(np.savez_compressed, **values),
    "unnamed": lambda values: numpy_file(np.savez, values),
}


def npy(header, data=b""):
    return b"\x93NUMPY\x01\0" + len(header).to_bytes(2, "little") + header.encode() + data


@pytest.mark.parametrize("writer", WRITERS)
def test_arrays_keep_their_values_through_a_migration(writer):
    more = {"conv": {"weights": GRID}, "names": np.array([["a", "bc"]]), "list": np.array([1, None], object)}
    Path("old").write_bytes(WRITERS[writer](ARRAYS | more))
    ckptcompat.migrate("old", "new.pth")
    for loaded in (ckptcompat.load("old"), torch.load("new.pth", weights_only=True)):
        assert list(loaded) == [*ARRAYS, *more]
        for name, array in ARRAYS.items():
            assert loaded[name].numpy().dtype.name == array.dtype.name
            assert loaded[name].tolist() == array.tolist()
        assert loaded["conv"]["weights"].tolist() == GRID.tolist()
        assert (loaded["names"], loaded["list"]) == ([["a", "bc"]], [1, None])


@pytest.mark.parametrize("writer", WRITERS)
def test_they_load_into_a_model(writer):
    old, new = nn.Linear(3, 2), nn.Linear(3, 2)
    arrays = {f"module.{key}": value.numpy() for key, value in old.state_dict().items()}
    Path("old").write_bytes(WRITERS[writer](arrays))
    ckptcompat.load_state_dict(new, "old")
    assert torch.equal(new.weight, old.weight)
    assert ckptcompat.inspect("old", check_data=True).container == ("npy" if writer == "npy" else "npz")


def test_python_2_wrote_long_integers_and_bytes_as_text():
    def array(shape, code, flags, data):
        dtype = b"cnumpy\ndtype\nU\x02" + code + b"K\0K\x01\x87R(K\x03U\x01" + flags + b"tb"
        start = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\x01b\x87R"
        return start + b"(K\x01" + shape + dtype + b"\x89" + data + b"tb"

    values, unsized = np.array([1.5, -2], "<f4").tobytes(), b"NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK"
    inner = array(b"\x8a\x01\x02\x85", b"f4", b"<" + unsized + b"\0", b"U\x08" + values)
    whole = b"\x80\x02" + array(b")", b"O8", b"|" + unsized + b"?", b"]}U\x01w" + inner + b"sa") + b"."
    in_npy = npy("{'descr': '|O8', 'fortran_order': False, 'shape': (), }\n", whole)
    in_npz = archived({"w.npy": npy("{'descr': '<f4', 'fortran_order': False, 'shape': (2L,), }\n", values)})
    assert np.load(io.BytesIO(in_npy), allow_pickle=True, encoding="latin1").item()["w"][0] == 1.5
    for data in (in_npy, in_npz):
        assert ckptcompat.load(io.BytesIO(data))["w"].tolist() == [1.5, -2]


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize("writer", WRITERS)
def test_no_code_runs(writer):
    loaded = ckptcompat.load(io.BytesIO(WRITERS[writer]({"w": GRID, "x": MakesAFolder()})))
    assert loaded["x"]["__args__"][0] == "made"
    assert not Path("made").exists()


def test_an_array_that_torch_cannot_hold_is_named():
    np.savez("a.npz", w=GRID, table=np.zeros(2, [("a", "f4")]), when=np.zeros(1, "M8[s]"))
    assert samples.named(ckptcompat.migrate("a.npz", "a.pth"), "read/left-out") == {"table", "when"}


@pytest.mark.parametrize(
    "header",
    [
        "{'descr': '<f4', 'fortran_order': False, 'shape': (1000000000000,)}",
        "{'descr': '<f4', 'fortran_order': False, 'shape': (-1, -1)}",
        "{'descr': '<U9', 'fortran_order': False, 'shape': (1000000000000,)}",
        "{'descr': '<U9', 'fortran_order': False, 'shape': (1,)}",
        "{'descr': '|O', 'fortran_order': False, 'shape': ()}",
        "{[]: 1}",
        "(" * 5000,
    ],
    ids=range(7),
)
def test_a_header_that_does_not_fit_its_data_is_refused(header):
    with pytest.raises(UnreadableError):
        ckptcompat.load(io.BytesIO(archived({"w.npy": npy(header, bytes(4))})))


def test_an_npz_is_read_in_pieces():
    np.savez("a.npz", w=np.zeros(8 << 20, "f4"))
    tracemalloc.start()
    ckptcompat.migrate("a.npz", "a.pth")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 << 20


def test_an_output_is_not_named_as_a_file_of_numpy():
    np.savez("a.npz", w=GRID)
    assert Path(ckptcompat.migrate("a.npz", "out/").destination).name == "a.pth"


def test_arrays_beside_a_checkpoint_are_not_taken_for_one():
    Path("in").mkdir()
    np.savez("in/model.npz", input=GRID, output=GRID)
    np.save("in/mean.npy", {"torch": GRID})
    torch.save({"w": torch.ones(1)}, "in/a.pth", _use_new_zipfile_serialization=False)
    packed = archived({name: Path("in", name).read_bytes() for name in ("mean.npy", "model.npz", "a.pth")})
    for source in ("in", io.BytesIO(packed)):
        assert list(quietly(ckptcompat.load, source)) == ["w"]
    cli("migrate", "in", "-o", "out/")
    assert [path.name for path in Path("out").iterdir()] == ["a.pth"]

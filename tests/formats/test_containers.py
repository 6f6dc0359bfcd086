"""Every container is recognised by its content, and gives what was saved in it."""

import bz2
import gzip
import io
import lzma
import pickle
import tarfile
import zipfile
from pathlib import Path

import dill
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ckptcompat
from ckptcompat import UnreadableError

from fixtures import models
from tests.support import samples
from tests.support.helpers import MAIN, assert_computes_as_recorded, assert_same, fixture, migrated, saved
from tests.support.samples import archived, named, tarred
from tests.support.strategies import trees

WEIGHTS = {"a.weight": torch.arange(6.0).view(2, 3).t(), "a.bias": torch.ones(2)}
PACKERS = {
    "gzip": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "tar": lambda data: tarred({"config.json": b"{}", "dir/weights": data}),
    "tar.gz": lambda data: gzip.compress(tarred({"weights": data, "config.json": b"{}"})),
    "zip": lambda data: archived({"config.json": b"{}", "weights": data}, zipfile.ZIP_DEFLATED),
}


@pytest.mark.parametrize(
    ("name", "factory"),
    [("dp_root", models.conv_net), ("storage_views", models.mlp), ("tied_embedding", models.word_model)],
)
def test_the_tar_container_computes_what_its_release_computed(name, factory):
    state, report = migrated(fixture(f"0.1.9/{name}"))
    model = factory()
    model.load_state_dict(state)
    assert_computes_as_recorded(model, f"0.1.9/{name}")
    assert (report.container, report.origin.latest) == ("tar", "0.1.9")


def test_the_tar_container_keeps_ties_and_empty_tensors():
    state, _ = migrated(fixture("0.1.9/tied_embedding"))
    assert state["encoder.weight"].data_ptr() == state["decoder.weight"].data_ptr()
    assert migrated(fixture("0.1.9/empty_buffer"))[0]["history"].shape == (0,)


def test_the_records_of_the_first_tar_containers_are_in_another_order():
    def header(*parts):
        return b"\x80\x02(" + b"".join(parts) + b"t."

    one, data = pickle.dumps(1, 2), np.float32([1, 2, 3]).tobytes()
    members = {
        "sys_info": pickle.dumps({}, 2),
        "pickle": b"\x80\x02X\x01\0\0\x007Q.",
        "tensors": one + header(b"K\7", b"ctorch\nFloatTensor\n", b"K\5") + np.int64([1, 2, 1, 1]).tobytes(),
        "storages": one + header(b"K\5", b"ctorch\nFloatStorage\n") + np.int64(3).tobytes() + data,
    }
    assert_same(migrated(tarred(members))[0], torch.tensor([2.0, 3.0]))


STORAGE = b"(X\x07\0\0\0storagectorch\nFloatStorage\nX\x01\0\0\x000X\x03\0\0\0cpuK\3NtQ"
BY_CLASS = b"ctorch.cuda\nFloatTensor\n)R(" + STORAGE + b"K\1K\2\x85K\1\x85tb"
PARAMETER = b"ctorch.nn.parameter\nParameter\n"


@pytest.mark.parametrize(
    ("index", "is_parameter"),
    [
        (BY_CLASS, False),
        (PARAMETER + b")\x81(" + BY_CLASS + b"NN\x88\x89tb", True),
        (PARAMETER + BY_CLASS + b"\x85R\x88\x89N\x87b", True),
        (PARAMETER + BY_CLASS + b"\x88\x86R", True),
        (b"ctorch.autograd.variable\nVariable\n" + BY_CLASS + b"\x85R\x89\x89N\x87b", False),
    ],
    ids=["0.1.10 tensor", "0.1.5 Parameter", "0.1.9 Parameter", "0.4.1 Parameter", "Variable"],
)
def test_every_old_way_of_pickling_a_tensor(index, is_parameter):
    header = b"".join(pickle.dumps(value, 2) for value in (0x1950A86A20F9469CFC6C, 1001, {}))
    data = pickle.dumps(["0"], 2) + np.int64(3).tobytes() + np.float32([1, 2, 3]).tobytes()
    expected = torch.tensor([2.0, 3.0])
    result, _ = migrated(header + b"\x80\x02" + index + b"." + data)
    assert_same(result, torch.nn.Parameter(expected) if is_parameter else expected)


@given(tree=trees, protocol=st.integers(0, 5), pickler=st.sampled_from([pickle, dill]))
def test_random_trees_come_back_from_a_plain_pickle(tree, protocol, pickler):
    result, report = migrated(pickler.dumps({"tree": tree}, protocol))
    assert_same(result["tree"], tree)
    assert report.container == "pickle"


@pytest.mark.parametrize("protocol", [0, 1])
@pytest.mark.parametrize("first", [3, 2**40, 0.5, None, True, "name", {}, [], (), (1, 2)], ids=repr)
def test_a_tuple_is_recognised_in_the_protocols_that_have_no_header(first, protocol):
    assert_same(migrated(pickle.dumps((first, WEIGHTS), protocol))[0], (first, WEIGHTS))


def test_dill_gives_the_weights_of_a_class_that_it_saved_as_bytecode():
    class Local(torch.nn.Linear):
        def forward(self, x):
            return x

    model = Local(2, 1)
    saved_with = {"model": model, "array": np.arange(3), "function": lambda x: x, "set": {1}}
    for data in (dill.dumps(saved_with), saved(saved_with, pickle_module=dill)):
        result, _ = migrated(data)
        assert_same(dict(result["model"]), dict(model.state_dict(keep_vars=True)))
        assert_same([result["array"], result["set"]], [torch.arange(3), {1}])
        assert result["function"] == "<dill>.<lambda>"


@pytest.mark.parametrize("protocol", [2, 5])
def test_an_array_with_permuted_axes(protocol):
    array = np.arange(24).reshape(2, 3, 4).transpose(1, 2, 0)
    assert_same(migrated(pickle.dumps(array, protocol))[0], torch.tensor(array))


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("packer", PACKERS)
def test_a_packed_checkpoint_is_unpacked_and_the_other_files_named(packer, legacy):
    Path("misleading.safetensors").write_bytes(PACKERS[packer](saved(WEIGHTS, legacy=legacy)))
    result, report = migrated("misleading.safetensors")
    assert_same(result, WEIGHTS)
    assert named(report, "read/left-out") == (
        {"config.json"} if packer in ("tar", "tar.gz", "zip") else set()
    )


@pytest.mark.parametrize("pack", [tarred, archived])
def test_an_archive_is_never_guessed_at(pack):
    data = saved(WEIGHTS)
    with pytest.raises(UnreadableError, match=r"several checkpoints: best\.pt, last\.pt"):
        migrated(pack({"best.pt": data, "last.pt": data}))
    with pytest.raises(UnreadableError, match=r"not a PyTorch checkpoint: it holds notes\.txt"):
        migrated(pack({"notes.txt": b"text"}))
    for shard in ("__0_0.distcp", "pytorch_model-00001-of-00002.bin"):
        with pytest.raises(UnreadableError, match="holds the shards of a checkpoint"):
            migrated(pack({shard: data}))


@pytest.mark.parametrize("pack", [tarred, archived])
def test_the_names_of_members_never_reach_the_file_system(pack, tmp_path, monkeypatch):
    (tmp_path / "inner").mkdir()
    monkeypatch.chdir("inner")
    result, _ = migrated(pack({"../weights": saved(WEIGHTS), str(tmp_path / "planted"): b"text"}))
    assert_same(result, WEIGHTS)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["inner", "new.pth"]


def test_a_link_in_a_tar_is_not_followed():
    torch.save(WEIGHTS, "outside.pth")
    link = tarfile.TarInfo("weights")
    link.type, link.linkname = tarfile.SYMTYPE, str(Path("outside.pth").resolve())
    with pytest.raises(UnreadableError, match="not a PyTorch checkpoint"):
        migrated(link.tobuf() + bytes(1024))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("old.pth.tar", "old.pth.migrated.tar"),
        ("old.pt.gz", "old.migrated.pt"),
        ("model.tar.gz", "model.migrated.pth"),
        ("v1.5.zip", "v1.5.migrated.pth"),
    ],
)
def test_the_output_is_not_named_as_if_it_were_still_packed(given, expected):
    Path(given).write_bytes(gzip.compress(fixture(MAIN).read_bytes()))
    assert ckptcompat.migrate(given).destination == expected


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("name", list(samples.special_tensors()))
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sparse_and_quantized_tensors_come_back_equal(name, legacy):
    def meaning(tensor):
        return (
            tensor.layout,
            tensor.dtype,
            (tensor.dequantize() if tensor.is_quantized else tensor.to_dense()),
        )

    tensor = samples.special_tensors()[name]
    data = saved({name: tensor}, legacy=legacy)
    for result in (migrated(data)[0], ckptcompat.load(io.BytesIO(data))):
        assert_same(meaning(result[name]), meaning(tensor))
        assert not tensor.is_quantized or result[name].qscheme() == tensor.qscheme()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sparse_tensors_with_batch_and_dense_axes():
    dense = torch.rand(2, 4, 6, 3) + 1
    tensors = [dense.to_sparse_csr(dense_dim=1), dense.to_sparse_bsc((2, 3), dense_dim=1), dense.to_sparse(2)]
    assert_same([tensor.to_dense() for tensor in migrated(saved(tensors))[0]], [dense] * 3)


def test_tensor_subclasses_and_attributes_are_named():
    plain = torch.ones(2)
    plain.mask = torch.zeros(3)
    result, report = migrated(saved({"sub": torch.ones(2).as_subclass(Subclass), "plain": plain}))
    assert_same(result, {"sub": torch.ones(2), "plain": torch.ones(2)})
    assert named(report, "read/object") == {"sub"}
    assert named(report, "read/left-out") == {"plain", "plain.mask"}


class Subclass(torch.Tensor):
    pass

"""What stock torch saves comes back equal, or as the plain value that the report names."""

import argparse
import collections
import enum
import io
import pathlib
import pickle
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ckptcompat

from fixtures import models
from tests.support.helpers import assert_same, grades, migrated, quietly, rezipped, saved, zipped
from tests.support.strategies import tensors, trees

BOTH = pytest.mark.parametrize("legacy", [False, True], ids=["zip", "legacy"])


@given(tree=trees, legacy=st.booleans(), protocol=st.integers(1, 5))
def test_random_trees_come_back_equal(tree, legacy, protocol):
    data = saved(tree, legacy=legacy, pickle_protocol=protocol)
    assert_same(migrated(data)[0], tree)
    assert_same(torch.load("new.pth", weights_only=True, mmap=True), tree)
    assert_same(ckptcompat.load(io.BytesIO(data)), tree)


@BOTH
def test_views_keep_their_strides_and_their_shared_storage(legacy):
    base = torch.arange(24.0)
    views = [base[4:16].view(3, 4).t(), base[1::5], base[:1].expand(2, 3), base]
    data = saved(views, legacy=legacy)
    for result in (migrated(data)[0], ckptcompat.load(io.BytesIO(data))):
        assert_same(result, views)
        assert [(t.stride(), t.storage_offset()) for t in result] == [
            (t.stride(), t.storage_offset()) for t in views
        ]
        assert len({tensor.untyped_storage().data_ptr() for tensor in result}) == 1


@BOTH
def test_cuda_tags_are_read_to_the_cpu(legacy, monkeypatch):
    state = {name: torch.ones(2) for name in "abc"}
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        data = saved(state, legacy=legacy)
    assert b"cuda:3" in data
    result, report = migrated(data)
    assert_same(result, state)
    assert [(c.grade, c.keys) for c in report.changes if c.rule == "read/device"] == [("exact", (*state,))]


def test_torch_values_and_newer_dtypes_are_kept():
    tree = [
        torch.float16,
        torch.device("cuda", 1),
        torch.Size([2, 3]),
        torch.strided,
        collections.Counter("aab"),
    ]
    tree += [torch.randn(3).to(torch.float8_e4m3fn)]
    tree += [torch.tensor([1, 2], dtype=torch.uint16)] * (torch.__version__ >= "2.6")
    tree += [torch.randn(2, dtype=torch.complex64).conj(), 2j, bytearray(b"\xff"), b""]
    assert_same(migrated(saved(tree))[0], tree)
    assert_same(ckptcompat.load(io.BytesIO(saved(tree))), tree)


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (argparse.Namespace(lr=0.1, inner=argparse.Namespace(a=1)), {"lr": 0.1, "inner": {"a": 1}}),
        (pathlib.PurePosixPath("/data/run 1"), "/data/run 1"),
        (pathlib.PureWindowsPath("C:/runs/a"), "C:\\runs\\a"),
        (np.float32(0.5), 0.5),
        (np.int64(-3), -3),
        (np.bool_(True), True),
        (np.str_("é"), "é"),
        (np.arange(6, dtype=">i4").reshape(2, 3), torch.arange(6, dtype=torch.int32).view(2, 3)),
        (np.arange(6.0).reshape(2, 3).T, torch.arange(6.0, dtype=torch.float64).view(2, 3).t()),
        (np.zeros((0, 2), "float32"), torch.zeros(0, 2)),
        (np.array([["a", "bc"], ["", "d"]]).T, [["a", ""], ["bc", "d"]]),
        (np.array([[1, "a"], [None, 2.0]], dtype=object).T, [[1, None], ["a", 2.0]]),
        (collections.defaultdict(list, a=[1]), {"a": [1]}),
        (collections.deque([1, 2], maxlen=5), [1, 2]),
        (frozenset([1]), {1}),
        (range(1, 7, 2), [1, 3, 5]),
        (torch.__version__, str(torch.__version__)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_objects_become_plain_values_and_the_report_says_where(value, plain, protocol):
    result, report = migrated(zipped(pickle.dumps({"x": value}, protocol)))
    assert_same(result["x"], plain)
    assert any(change.rule == "read/plain-value" and "x" in change.keys for change in report.changes)


class Config:
    def __init__(self):
        self.size, self.mean = 3, torch.ones(2)


class Slotted:
    __slots__ = ("size",)


class Attributes(dict):
    pass


class Colour(enum.Enum):
    RED = 1


def test_unknown_objects_keep_their_data_and_are_named_as_lossy():
    slotted, attributes = Slotted(), Attributes(a=1)
    slotted.size, attributes.b = 4, 2
    result, report = migrated(
        saved({"c": Config(), "s": slotted, "a": attributes, "f": torch.tanh, "k": Config})
    )
    assert_same(result["c"], {"size": 3, "mean": torch.ones(2)})
    assert (result["s"], result["a"], result["k"]) == ({"size": 4}, {"a": 1, "b": 2}, f"{__name__}.Config")
    assert {key for change in report.changes if change.grade == "lossy" for key in change.keys} >= set(
        "csafk"
    )


def test_objects_used_as_keys_do_not_merge():
    result, report = migrated(saved({Config(): 1, Config(): 2, Colour.RED: 3}))
    assert list(result.values()) == [1, 2, 3]
    assert ("read/left-out", "lossy") in grades(report)


def test_a_cycle_is_cut_and_named():
    config = Config()
    config.owner = config
    result, report = migrated(saved({"c": config}))
    assert result["c"]["owner"] is None
    assert any(change.grade == "lossy" and "c.owner" in change.keys for change in report.changes)


@BOTH
def test_a_pickled_module_becomes_its_state_dict_and_other_tensors_are_named(legacy):
    model = models.conv_net()
    model.register_buffer("mask", torch.ones(2), persistent=False)
    model.classifier.grid = [torch.zeros(3)]
    result, report = migrated(saved({"model": nn.DataParallel(model)}, legacy=legacy))
    assert_same(dict(result["model"]), dict(model.state_dict(keep_vars=True)))
    lost = {key for change in report.changes if change.rule == "read/left-out" for key in change.keys}
    assert lost == {"model.module.mask", "model.module.classifier.grid.0"}


def test_python2_strings_that_are_not_utf8_are_reported():
    result, report = migrated(zipped(b"\x80\x02}U\x01kU\x02\xe9as."))
    assert result == {"k": "éa"}
    assert ("read/python2-text", "assumed") in grades(report)


def test_big_endian_data_is_swapped():
    tensor = torch.randn(3, dtype=torch.complex64)
    big = {"byteorder": b"big", "data/0": tensor.numpy().astype(">c8").tobytes()}
    assert_same(migrated(rezipped(saved(tensor), lambda name, record: big.get(name, record)))[0], tensor)


def test_a_deflated_zip_comes_out_fit_for_mmap():
    tensor = torch.cat([torch.zeros(700_000), torch.randn(1000)])
    migrated(rezipped(saved(tensor), compression=zipfile.ZIP_DEFLATED))
    assert_same(torch.load("new.pth", mmap=True), tensor)


def test_a_second_checkpoint_in_the_same_stream_is_not_dropped_in_silence():
    result, report = migrated(saved(1, legacy=True) + saved(torch.ones(2), legacy=True))
    assert result == 1
    assert ("read/left-out", "lossy") in grades(report)


def test_a_stream_is_read_from_its_position_and_left_open():
    stream = io.BytesIO(b"header" + saved(torch.ones(2)))
    stream.seek(6)
    assert_same(ckptcompat.load(stream), torch.ones(2))
    assert not stream.closed


def test_a_stream_need_not_be_seekable():
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    assert_same(quietly(ckptcompat.load, Pipe(saved(torch.ones(2), legacy=True))), torch.ones(2))


def test_loaded_tensors_can_be_resized_like_torchs():
    assert ckptcompat.load(io.BytesIO(saved(torch.ones(2)))).resize_(100).shape == (100,)


@given(
    values=st.lists(tensors(), min_size=3, max_size=30),
    picks=st.lists(st.integers(0, 29)),
    legacy=st.booleans(),
    device=st.sampled_from(["cpu", "cuda:1"]),
)
def test_long_runs_of_tensors_with_ties_and_shared_keys_come_back_equal(values, picks, legacy, device):
    state = {f"layer.{index}.é": value for index, value in enumerate(values)}
    tied = [values[pick % len(values)] for pick in picks]
    tree = [state, values[::-1], tied, [tensor.detach()[...] for tensor in tied], dict(state)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: device[:-1] + device[-1])
        result, _ = migrated(saved(tree, legacy=legacy))
    assert_same(result, tree)
    assert all(one is other for one, other in zip(result[0].values(), result[1][::-1], strict=True))
    assert_same(ckptcompat.load("new.pth"), tree)


@given(
    keys=st.lists(
        st.text("qrhjX(K.\0é", max_size=6) | st.just("r" * 300), min_size=3, max_size=40, unique=True
    ),
    lengths=st.lists(st.sampled_from([0, 1, *b"qrt)", 0x85, 256]), max_size=2),
    padding=st.sampled_from([0, 100, 250, 28_900]),
)
def test_keys_and_shapes_that_look_like_opcodes(keys, lengths, padding):
    # The padding moves the memo's indexes, which can spell opcodes too.
    tree = [list(map(str, range(padding))), {key: torch.rand(lengths) for key in keys}]
    assert_same(ckptcompat.load(io.BytesIO(saved(tree))), tree)


def test_a_pickle_may_refer_back_to_any_part_of_a_tensor():
    data = saved([torch.ones(2), torch.ones(7)])
    index = zipfile.ZipFile(io.BytesIO(data)).read("archive/data.pkl")
    shape = index[index.index(b"K\x07\x85q") + 4]
    edited = rezipped(
        data, lambda name, record: record[:-2] + b"h%ce." % shape if name == "data.pkl" else record
    )
    assert_same(migrated(edited)[0], torch.load(io.BytesIO(edited)))
    assert migrated(edited)[0][2] == (7,)


def test_more_records_than_a_plain_zip_can_count():
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(saved(torch.ones(2)))) as old, zipfile.ZipFile(buffer, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
        for number in range(1, 1 << 16):
            new.writestr(f"archive/data/{number}", b"")
        new.comment = b"a comment"
    assert_same(migrated(buffer.getvalue())[0], torch.ones(2))

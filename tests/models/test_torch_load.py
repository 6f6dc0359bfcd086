"""`torch_load` gives what stock `torch.load` gives, on files that these tests write themselves."""

import argparse
import collections
import datetime
import decimal
import errno
import fractions
import functools
import gzip
import io
import pathlib
import pickle
import random
import types
import uuid
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors.torch import save_file
from torch import nn

import ckptcompat
from ckptcompat import MigrationWarning, torch_load

from tests.support import samples, strategies
from tests.support.helpers import fixture, jit, quietly, saved, zipped
from tests.support.likeness import assert_alike


def stock(data, **options):
    return torch.load(io.BytesIO(data), weights_only=False, **options)


def ours(data, *arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", MigrationWarning)
        return torch_load(io.BytesIO(data), *arguments, **options)


_DTYPES = arrays.scalar_dtypes() | arrays.byte_string_dtypes() | arrays.unicode_string_dtypes()
_LEAVES = st.one_of(
    strategies.tensors(),
    arrays.arrays(_DTYPES | arrays.array_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)),
    arrays.arrays("f4", (2, 3)).map(np.transpose),
    arrays.scalar_dtypes().flatmap(arrays.from_dtype),
    st.datetimes() | st.dates() | st.times() | st.timedeltas() | st.uuids() | st.fractions(),
    st.frozensets(st.integers()) | st.complex_numbers() | st.slices(5),
    st.sampled_from(
        [torch.float16, torch.Size([2]), torch.device("cuda", 1), torch.strided, torch.relu, int]
    ),
    st.builds(argparse.Namespace, a=strategies.tensors()),
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(strategies.trees_of(_LEAVES), st.booleans(), st.sampled_from([2, 4, 5]))
def test_any_tree_is_as_stock_torch_gives_it(value, legacy, protocol):
    data = saved([value, value], legacy=legacy, pickle_protocol=protocol)
    assert_alike(ours(data), stock(data))


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 8)), max_size=16), st.sampled_from([2, 4]))
def test_any_graph_keeps_its_shared_and_cyclic_references(edges, protocol):
    base = torch.arange(6.0)
    nodes = [[], {}, argparse.Namespace(), collections.OrderedDict(), collections.deque(), nn.Identity()]
    nodes += [(nodes[0], nodes[1]), base, base[2:]]
    for number, (source, target) in enumerate(edges):
        holder, value = nodes[source], nodes[target]
        if isinstance(holder, list | collections.deque):
            holder.append(value)
        else:
            (holder if isinstance(holder, dict) else vars(holder))[f"k{number}"] = value
    data = saved(nodes[::-1], pickle_protocol=protocol)
    assert_alike(ours(data), stock(data))


def odd_values():
    marked, parameter = torch.ones(2), nn.Parameter(torch.ones(2), requires_grad=False)
    marked.note, parameter.no_decay = "a", True
    yield from ([marked, parameter], nn.UninitializedBuffer(), torch.ones(2, requires_grad=True))
    yield [
        pathlib.Path("a/b"),
        pathlib.PureWindowsPath("c:/a"),
        decimal.Decimal("0.1"),
        fractions.Fraction(1, 3),
    ]
    yield [datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), uuid.UUID(int=5), types.SimpleNamespace(a=1)]
    yield [np.array([{"a": 1}, None]), np.rec.fromrecords([(1, 2.0)], names="a,b"), np.str_(""), np.float32]
    yield [np.zeros(2, [("a", "O"), ("b", "f4", (2,))]), np.dtype("f2"), 1 << 3000, Ellipsis]
    yield [torch.nn.functional.gelu, torch.nn.functional.leaky_relu, torch.tanh, nn.BatchNorm2d, torch.Tensor]
    yield [torch.ones(2, 2).max(0), torch.amp.GradScaler("cpu"), type(None)]
    yield from samples.values()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("legacy", [False, True])
def test_each_kind_of_value_is_as_stock_torch_gives_it(legacy):
    for value in odd_values():
        data = saved(value, legacy=legacy)
        assert_alike(ours(data), stock(data))


@pytest.mark.filterwarnings("ignore")
def test_storages_nested_tensors_partials_and_random_generators_come_back():
    base, nested = torch.arange(4.0), torch.nested.nested_tensor([torch.ones(2), torch.zeros(1)])
    generators = random.Random(1), np.random.default_rng(2), np.random.RandomState(3)
    leaky = functools.partial(torch.nn.functional.leaky_relu, negative_slope=0.5)
    loaded = ours(saved([base, base.storage(), nested, generators, leaky]))
    assert loaded[1].tolist() == base.tolist()
    assert loaded[1].data_ptr() == loaded[0].data_ptr()
    assert loaded[2].is_nested
    assert [x.tolist() for x in loaded[2].unbind()] == [[1, 1], [0]]
    assert [x.random() for x in loaded[3]] == [x.random() for x in generators]
    assert loaded[4](torch.tensor(-2.0)) == -1


def test_modes_that_the_caller_has_set_change_nothing():
    data = saved(nn.Linear(2, 2))
    with torch.device("meta"), torch.no_grad():
        loaded = ours(data)
    assert_alike(loaded, stock(data))


# Devices.


def from_a_gpu():
    return saved({"w": torch.ones(2)}, legacy=True).replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:1")


@pytest.mark.parametrize("place", [None, "cuda", {"cuda:1": "cuda:0"}, lambda storage, tag: None])
def test_without_a_gpu_tensors_come_to_the_cpu_with_one_notice(place, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.warns(MigrationWarning, match="load/device") as caught:
        assert torch_load(io.BytesIO(from_a_gpu()), place)["w"].tolist() == [1, 1]
    assert len(caught) == 1
    assert caught[0].filename == __file__


@pytest.mark.parametrize("place", ["cpu", torch.device("meta"), {"cuda:1": "meta"}, lambda x, _: x.cpu()])
def test_map_location_in_each_form_is_as_in_stock_torch(place):
    assert_alike(ours(from_a_gpu(), place), stock(from_a_gpu(), map_location=place))


def test_a_function_is_asked_once_for_each_storage_with_its_tag():
    base, asked = torch.ones(4), []
    ours(
        saved([base, base[1:], argparse.Namespace()]),
        lambda storage, tag: asked.append((storage.nbytes(), tag)),
    )
    ours(from_a_gpu(), lambda storage, tag: asked.append((storage.nbytes(), tag)) or storage)
    assert asked == [(16, "cpu"), (8, "cuda:1")]


def test_a_device_that_is_there_is_left_to_torch(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    tags = []

    def restore(storage, tag):
        tags.append(tag)
        return torch.UntypedStorage(storage.nbytes(), device="meta")

    data = from_a_gpu()
    monkeypatch.setattr(torch.serialization, "_package_registry", [(0, lambda _: None, restore)])
    assert ours(data)["w"].is_meta
    assert tags == ["cuda:1"]


def test_wrong_arguments_are_named():
    with pytest.raises(ckptcompat.UsageError, match="gpu"):
        ours(saved(1), "gpu")
    with pytest.raises(TypeError, match=r"torch_load.*map_locaton"):
        ours(saved(1), map_locaton="cpu")
    with pytest.raises(TypeError, match="option"):
        ours(saved(1), option="x")


# Files and streams.


@pytest.mark.parametrize("opener", [open, gzip.open])
def test_several_saves_in_one_file_are_read_in_turn(opener):
    with opener("log", "wb") as file:
        file.write(b"head" + saved(torch.ones(2), legacy=True) + saved("two", legacy=True))
        file.write(pickle.dumps({"three": 3}) + saved(torch.zeros(1)))
    with opener("log", "rb") as file:
        file.read(4)
        assert_alike(
            [torch_load(file) for _ in range(4)], [torch.ones(2), "two", {"three": 3}, torch.zeros(1)]
        )
        with pytest.raises(EOFError):
            torch_load(file)


def test_errors_are_those_that_scripts_catch():
    with pytest.raises(FileNotFoundError, match=r"absent\.pth") as caught:
        torch_load("absent.pth")
    assert isinstance(caught.value, ckptcompat.UnreadableError)
    assert (caught.value.errno, caught.value.filename) == (errno.ENOENT, "absent.pth")
    for kind in (RuntimeError, pickle.UnpicklingError, ckptcompat.UnreadableError):
        with pytest.raises(kind):
            ours(saved(torch.ones(100))[:-40])


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("length", [300_001, 3_000_001])
def test_long_storages_are_read_in_place_and_checked(legacy, length):
    value = torch.arange(length, dtype=torch.int32)
    Path("a.pth").write_bytes(data := saved(value, legacy=legacy))
    Path("behind").write_bytes(b"abc" + data)
    with Path("behind").open("rb") as file:
        file.read(3)
        assert all(torch.equal(torch_load(source), value) for source in ("a.pth", file, io.BytesIO(data)))
    if not legacy:
        Path("a.pth").write_bytes(data[:-9000] + bytes([data[-9000] ^ 1]) + data[-8999:])
        with pytest.raises(ckptcompat.UnreadableError, match="CRC"):
            torch_load("a.pth")


def test_safetensors_folders_and_packed_files_give_their_tensors():
    weights = {"module.a.weight": torch.ones(2), "module.b.weight": torch.zeros(3)}
    Path("model").mkdir()
    save_file(weights, "model/model.safetensors")
    Path("a.gz").write_bytes(gzip.compress(saved(argparse.Namespace(**weights))))
    for loaded in (torch_load("model"), torch_load("model/model.safetensors"), vars(torch_load("a.gz"))):
        assert_alike(dict(loaded), weights)
    assert torch_load("model", "meta")["module.a.weight"].is_meta


@pytest.mark.filterwarnings("ignore")
def test_torchscript_gives_its_weights_and_says_how_to_run_it():
    jit()
    model = samples.network().eval()
    loaded = torch_load(io.BytesIO(samples.scripted(model)), classes=[nn.Sequential])
    assert_alike(dict(loaded.eval().state_dict()), dict(model.state_dict()))
    with pytest.raises(ckptcompat.CheckpointError, match=r"torch\.jit\.load"):
        loaded(torch.ones(1))


def test_old_files_keep_their_keys():
    assert all(key.startswith("module.") for key in torch_load(fixture("0.3.1/dp_root")))
    assert quietly(torch_load, fixture("0.3.1/train_adagrad"))["args"].arch == "tiny"


PYTHON2 = b"\x80\x02}(U\x03keyU\x02\xc3\xa9X\x03\0\0\0uniU\x05plainu."


@pytest.mark.parametrize(
    "options", [{}, {"encoding": "latin1"}, {"encoding": "bytes"}, {"encoding": "ascii", "errors": "replace"}]
)
def test_python_2_strings_follow_the_encoding(options):
    assert ours(zipped(PYTHON2), **options) == pickle.loads(PYTHON2, **{"encoding": "utf-8"} | options)


def test_python_2_text_that_does_not_decode_is_announced_and_a_date_is_no_text():
    with pytest.warns(MigrationWarning, match="Latin-1"):
        assert torch_load(io.BytesIO(b"\x80\x02U\x01\xe9.")) == "é"
    date = b"\x80\x02cdatetime\ndatetime\nU\n\x07\x50\x01\x02\x03\x04\x05\x00\xc3\xa9\x85R."
    assert ours(date) == pickle.loads(date, encoding="latin1")


def test_pickle_module_is_never_used():
    assert ours(saved([1]), None, object(), weights_only=False) == [1]

"""What is no sound checkpoint is refused, by name and within the limits."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import random
import re
import sys
import tracemalloc
import zipfile
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import save as as_safetensors

import ckptcompat
from ckptcompat import UnreadableError
from ckptcompat.core import limits

from tests.support import samples
from tests.support.helpers import assert_same, cli, fixture, migrated, rezipped, saved, zipped
from tests.support.samples import archived, tarred

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html><head><title>Warning</title>", "HTML page"),
        (b"\x04\0\0\0\x01\0\0\0\x03\0\0\0V 1\x0d\0\0\0nn.Sequential", "Lua Torch"),
        (b"GGUF\x03\0\0\0" + bytes(16), "GGUF"),
        (b"\x08\x07\x12\x07pytorch\x1a\x032.0", "ONNX"),
        (b"\x89HDF\r\n\x1a\n" + bytes(16), "TensorFlow"),
        (b"\x1c\0\0\0TFL3" + bytes(16), "TensorFlow Lite"),
        (b"\n\x30\n\x05input\x12\x0bPlaceholder", "TensorFlow graph"),
        (b"\0\0\x06\x08\x01" + bytes(40) + bytes.fromhex("57fb808b247547db"), "TensorFlow checkpoint"),
        (archived({"config.json": b"{}", "model.weights.h5": b"\x89HDF"}), "Keras"),
        (b"\x80\x02cjoblib.numpy_pickle\nNumpyArrayWrapper\n)\x81\x0f\xff\xff", "joblib"),
        (samples.numpy_file(samples.np.save, [1.0]), "one NumPy array"),
        (b"\x28\xb5\x2f\xfdq\0", "zstd"),
        (gzip.compress(b"<html>"), "HTML page"),
        (b"(c) 2019 the authors\n", "not a PyTorch checkpoint"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_file_is_called_what_it_is(data, kind):
    Path("model.pth").write_bytes(data)
    for arguments in (["migrate"], ["inspect"], ["diff", fixture("0.4.0/conv_bn")]):
        result = cli(*arguments, "model.pth")
        assert result.exit_code == 3
        assert result.stderr.startswith("error: model.pth: ")
        assert kind in result.stderr
        assert "weights_only" not in result.stderr


@cache
def sample(name):
    state = samples.network().state_dict()
    return {
        "tar": lambda: fixture("0.1.9/storage_views").read_bytes(),
        "pickle": lambda: pickle.dumps(state, 4),
        "safetensors": lambda: as_safetensors(state),
        "torchscript": lambda: samples.scripted(samples.network()),
        "early torchscript": lambda: archived(samples.early_torchscript()),
        "special tensors": lambda: saved(samples.special_tensors(), legacy=True),
        "whole model": lambda: saved(samples.trained(), legacy=True),
        "gzip": lambda: gzip.compress(saved(state, legacy=True)),
        "bz2": lambda: bz2.compress(saved(state)),
        "npy": lambda: samples.numpy_file(samples.np.save, {"w": samples.np.ones(3)}),
        "npz": samples.numpy_archive,
        "xz": lambda: lzma.compress(saved(state)),
        "tar archive": lambda: tarred({"weights": saved(state)}),
        "zip archive": lambda: archived({"weights": saved(state)}, zipfile.ZIP_DEFLATED),
    }[name]()


CHECKSUMMED = ["npz", "torchscript", "early torchscript", "gzip", "bz2", "xz", "tar archive", "zip archive"]
EVERY_FORMAT = pytest.mark.parametrize(
    "name", ["tar", "npy", "pickle", "safetensors", "special tensors", "whole model", *CHECKSUMMED]
)


@EVERY_FORMAT
def test_a_cut_copy_is_refused_unless_only_padding_is_gone(name):
    data = sample(name)
    for length in [*range(1, len(data), len(data) // 60), len(data) - 1]:
        try:
            assert ckptcompat.diff(io.BytesIO(data[:length]), io.BytesIO(data)).is_same
        except UnreadableError as error:
            is_recognisable = length > (1200 if "tar" in name else 8)
            assert "truncated" in error.cause or not is_recognisable, length  # noqa: PT017
        else:
            assert "tar" in name


@EVERY_FORMAT
def test_a_damaged_copy_gives_a_refusal_or_a_file_that_torch_loads(name):
    expected, _ = migrated(sample(name))
    rng = random.Random(name)
    for _ in range(40):
        data = bytearray(sample(name))
        data[rng.choice([at for at, byte in enumerate(data) if byte])] = rng.randrange(256)
        try:
            result, _ = migrated(bytes(data))
        except (UnreadableError, ckptcompat.IncompatibleError):
            continue
        if name in CHECKSUMMED:
            assert_same(result, expected)


def test_a_damaged_name_in_a_torchscript_archive_hides_no_layer():
    data = sample("torchscript")
    names = [name for name in zipfile.ZipFile(io.BytesIO(data)).namelist() if name.endswith(".py")]
    assert names
    for name in names:
        in_directory = re.escape(name.encode()) + rb"(?!\.debug_pkl)"
        end = [found.end() for found in re.finditer(in_directory, data)][-1]
        with pytest.raises(UnreadableError):
            migrated(data[: end - 1] + b"7" + data[end:])


@pytest.mark.parametrize(
    "data", [saved(torch.ones(9), legacy=True), as_safetensors({"w": torch.ones(9)})], ids="ls"
)
def test_a_truncated_file_says_by_how_much(data):
    with pytest.raises(UnreadableError, match="lacks the last 13 bytes"):
        migrated(data[:-13])


def safetensors_with(header):
    text = header.encode() if isinstance(header, str) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(8)


def entry(start=0, stop=8, shape=(2,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"a": entry(), "b": entry()}, "overlap"),
        ({"a": entry(4, 8, [1])}, "gap"),
        ({"a": entry(shape=[3])}, "another length"),
        ({"a": entry(shape=[-1, -2])}, "malformed"),
        ({"a": entry(dtype=6)}, "malformed"),
        ({"a": entry(dtype="F6_E2M3", shape=[-1])}, "malformed"),
        ({"a": entry(dtype="F4", shape=[17])}, "another length"),
        ({"a": entry(), "__metadata__": {"note": "\ud800"}}, "malformed"),
        ({"a": entry(), "__metadata__": {"ckptcompat": '{"format": 2}'}}, "Upgrade"),
        (f'{{"a": {json.dumps(entry())}, "a": {json.dumps(entry())}}}', "malformed"),
    ],
    ids=lambda value: "",
)
def test_a_safetensors_header_is_not_trusted(header, cause):
    with pytest.raises(UnreadableError, match=cause):
        migrated(safetensors_with(header))


@pytest.mark.parametrize(
    "build",
    [
        lambda: torch.sparse_coo_tensor([[0, 1], [1, 2]], [1.0, 2], (3, 2)),
        lambda: torch.sparse_coo_tensor([[-1]], [1.0], (3,)),
        lambda: torch.sparse_csr_tensor([0, 1, 1], [2], [1.0], (2, 2)),
        lambda: torch.sparse_csr_tensor([0, 9, 1], [0], [1.0], (2, 2)),
        lambda: torch.sparse_bsc_tensor([0, 1], [1], torch.ones(1, 2, 2), (2, 2)),
    ],
)
def test_a_sparse_index_outside_the_shape_is_refused(build):
    with torch.sparse.check_sparse_tensor_invariants(False):
        data = saved({"s": build()})
    with pytest.raises(UnreadableError, match="sparse tensor s has an index outside"):
        migrated(data)
    with pytest.raises(UnreadableError, match="index outside"):
        ckptcompat.inspect(io.BytesIO(data), check_data=True)


def layers_of_modules(depth):
    module = torch.nn.Linear(1, 1)
    for _ in range(depth):
        module = torch.nn.Sequential(module, module)
    return saved(module)


def colliding_keys():
    keys = (pickle.dumps(number * sys.hash_info.modulus, 2)[2:-1] + b"N" for number in range(3000))
    return b"\x80\x02}(" + b"".join(keys) + b"u."


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda: b"\x80\x02" + b"(" * 100_000, "levels of nesting"),
        (lambda: b"\x80\x02" + b"]" * 30_000, "objects"),
        (lambda: b"\x80\x02" + b"N0" * 80_000, "operations"),
        (lambda: gzip.compress(b"\x80\x02" + b"ca\nb\n" * 30_000), "objects"),
        (
            lambda: rezipped(zipped(b"\x80\x02" + b"]q\0q\0" * 30_000), compression=zipfile.ZIP_DEFLATED),
            "objects",
        ),
        (lambda: b"\x80\x04N" + b"\x94" * 30_000, "remembered values"),
        (lambda: pickle.dumps([{key: 1} for key in ["k" * 100_000] * 500]), "shared references"),
        (lambda: layers_of_modules(40), "shared references"),
        (colliding_keys, "keys with one hash"),
        (lambda: gzip.compress(b"\x80\x02" + bytes(20 << 20)), "expands"),
        (lambda: archived({"w": b"\x80\x02" + bytes(20 << 20)}, zipfile.ZIP_DEFLATED), "expands"),
        (lambda: gzip.compress(gzip.compress(gzip.compress(gzip.compress(saved(1))))), "layers of packing"),
        (lambda: tarred(dict.fromkeys(map(str, range(101)), b"")), "members"),
        (lambda: (2 << 30).to_bytes(8, "little") + b"{}", "bytes in its header"),
        (lambda: safetensors_with('{"a":' + "[" * 5000), "malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_beyond_a_limit_a_file_is_refused_in_little_memory(make, limit, monkeypatch):
    # Scaled down, so that reaching them takes no time.
    lowered = {"PICKLE_OBJECTS": 20_000, "PICKLE_OPERATIONS": 110_000, "GENERATED_VALUES": 10_000}
    for name, value in (
        lowered | {"EXPANSION_FLOOR": 4 << 20, "ARCHIVE_MEMBERS": 100, "PICKLE_MEMO": 20_000}
    ).items():
        monkeypatch.setattr(limits, name, value)
    data = make()
    tracemalloc.start()
    try:
        with pytest.raises(UnreadableError, match=limit) as refusal:
            migrated(data)
        assert "damaged" not in str(refusal.value)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


def test_shared_text_and_bytes_are_not_copied():
    text, data = "t" * 100_000, b"b" * 100_000
    value = [{(text, number) for number in range(500)}, [data] * 500]
    tracemalloc.start()
    try:
        ckptcompat.migrate(io.BytesIO(pickle.dumps(value)), "new.pth")
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()
    assert torch.load("new.pth", weights_only=True) == value
    assert Path("new.pth").stat().st_size < 300_000


def test_a_huge_memo_index_allocates_nothing():
    assert migrated(zipped(b"\x80\x02Nr\xff\xff\xff\x7f."))[0] is None


def test_a_view_that_repeats_its_storage_is_kept_but_never_expanded():
    data = saved({"w": torch.ones(1).expand(1 << 40)})
    assert migrated(data)[0]["w"].stride() == (0,)
    for attempt in ({"destination": "new.safetensors"}, {"destination": "half.pth", "dtype": "float16"}):
        with pytest.raises(UnreadableError, match="expands"):
            ckptcompat.migrate(io.BytesIO(data), **attempt)


def test_shared_references_are_not_expanded_by_inspect(monkeypatch):
    monkeypatch.setattr(limits, "GENERATED_VALUES", 10_000)
    value = [1]
    for _ in range(60):
        value = [value, value]
    with pytest.raises(UnreadableError, match="shared references"):
        ckptcompat.inspect(io.BytesIO(saved(value)))

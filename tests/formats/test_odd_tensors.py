"""A tensor that the tree cannot hold keeps its numbers, stops no other, and never passes for a weight."""

import io
import json
import struct

import pytest
import torch
from torch import nn

import ckptcompat
from ckptcompat import IncompatibleError, UnreadableError
from ckptcompat.core.dtypes import DTYPES

from tests.support.helpers import assert_same, migrated, quietly, rezipped, saved, snapshot
from tests.support.samples import named

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BOTH = pytest.mark.parametrize("legacy", [False, True])


def respelled(data, old, new):
    """A zip whose pickle says `new` for `old`, as another release would write it."""
    assert old in data
    return rezipped(data, lambda name, record: record.replace(old, new) if name == "data.pkl" else record)


def assert_weights_load(make_file):
    old, new = nn.Linear(2, 2), nn.Linear(2, 2)
    ckptcompat.load_state_dict(new, io.BytesIO(make_file(old.state_dict())))
    assert_same(new.state_dict(), old.state_dict())


def assert_never_loaded(data):
    model = nn.Linear(2, 2)
    before = snapshot(model)
    for strict in (True, False):
        with pytest.raises(IncompatibleError):
            quietly(ckptcompat.load_state_dict, model, io.BytesIO(data), strict=strict)
    assert_same(snapshot(model), before)


def nested(layout=torch.strided, lengths=(1, 0, 3)):
    return torch.nested.nested_tensor([torch.randn(length, 2) for length in lengths], layout=layout)


def with_gaps():
    starts, lengths = torch.tensor([0, 1]), torch.tensor([2, 1])
    return torch.nested.narrow(torch.randn(2, 4, 3), 1, starts, lengths, layout=torch.jagged)


NESTED = {
    "strided": nested,
    "strided, transposed": lambda: nested().transpose(1, 2),
    "strided, a view": lambda: nested(lengths=(1, 3)).chunk(2, -1)[1],
    "strided scalars": lambda: torch.nested.nested_tensor([torch.tensor(1), torch.tensor(2)]),
    "strided, empty": lambda: torch.nested.nested_tensor([]),
}
if torch.__version__ >= "2.7":  # Earlier releases save a jagged tensor otherwise, or not at all.
    NESTED |= {
        "jagged": lambda: nested(torch.jagged),
        "jagged, transposed": lambda: nested(torch.jagged).transpose(1, 2),
        "jagged with gaps": with_gaps,
    }


@BOTH
@pytest.mark.parametrize("kind", NESTED)
def test_a_nested_tensor_becomes_its_tensors(kind, legacy):
    batch = NESTED[kind]()
    result, report = migrated(saved({"batch": batch}, legacy=legacy))
    assert_same(result["batch"], tuple(batch.unbind()))
    lossy = [(change.rule, change.keys) for change in report.changes if change.grade == "lossy"]
    assert lossy == [("read/object", ("batch",))]
    assert_weights_load(lambda weights: saved({"model": weights, "batch": batch}, legacy=legacy))


@pytest.mark.parametrize("kind", [kind for kind in NESTED if kind in ("strided", "jagged")])
def test_a_nested_tensor_that_reaches_outside_its_data_is_corrupt(kind):
    def edit(name, record):
        return record[:-8] + struct.pack("<q", 9) if record in offsets else record

    offsets = struct.pack("<3q", 0, 2, 2), struct.pack("<4q", 0, 1, 1, 4)
    with pytest.raises(UnreadableError, match="corrupt"):
        migrated(rezipped(saved({"batch": NESTED[kind]()}), edit))


def test_a_nested_parameter_is_no_weight():
    assert_never_loaded(saved({"weight": nn.Parameter(nested(lengths=(1, 1))), "bias": torch.ones(2)}))


def test_every_dtype_of_the_installed_torch_is_known_and_kept():
    dtypes = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
    for dtype in dtypes:
        known = DTYPES[str(dtype).removeprefix("torch.")]
        assert (known.itemsize, known.is_complex) == (dtype.itemsize, dtype.is_complex)
    assert ckptcompat.load(io.BytesIO(saved(dtypes))) == dtypes
    for dtype in torch.storage._new_dtypes():
        data = torch.arange(16, dtype=torch.uint8)
        result, report = migrated(saved(data.view(dtype)))
        assert (result.dtype, report.changes) == (dtype, ())
        assert_same(result.view(torch.uint8), data)


def of_dtype(name, **others):
    """A file whose `odd` has a dtype that this torch may lack."""
    odd = torch.arange(8, dtype=torch.uint8).view(torch.complex32)
    return respelled(saved({**others, "odd": odd, "dtype": odd.dtype}), b"\ncomplex32\n", b"\n%b\n" % name)


@pytest.mark.parametrize("name", [b"bcomplex32", b"uint3", b"float6_e2m3"])
def test_a_newer_dtype_does_not_stop_the_weights(name):
    assert_weights_load(lambda weights: of_dtype(name, model=weights))


def test_a_dtype_that_only_torch_lacks_is_copied_and_not_called_corrupt(monkeypatch):
    data = of_dtype(b"bcomplex32")
    assert not ckptcompat.migrate(io.BytesIO(data), "new.pth").changes
    assert ckptcompat.diff(io.BytesIO(data), "new.pth").is_same
    with pytest.raises(IncompatibleError, match=r"bcomplex32 needs 2\.14"):
        ckptcompat.migrate(io.BytesIO(data), "old.pth", to="2.13")
    monkeypatch.delattr(torch, "bcomplex32", raising=False)
    with pytest.raises(UnreadableError, match="Upgrade torch"):
        ckptcompat.load("new.pth")


def test_an_unknown_dtype_keeps_its_bytes():
    result, report = migrated(of_dtype(b"float6_e2m3"))
    assert_same(result["odd"][1:5], (torch.arange(8, dtype=torch.uint8), 0, (2,), (1,)))
    assert result["odd"][-1] == result["dtype"] == "torch.float6_e2m3"
    assert named(report, "read/object") == {"odd"}


def test_an_unknown_class_of_storage_keeps_its_bytes():
    odd = torch.tensor([1, 2], dtype=torch.int16)
    assert_weights_load(lambda weights: respelled(saved({"model": weights, "odd": odd}), b"Short", b"Novel"))
    assert_same(migrated(respelled(saved(odd), b"Short", b"Novel"))[0][1], odd.view(torch.uint8))
    with pytest.raises(UnreadableError, match="unknown type") as refusal:
        migrated(saved(odd, legacy=True).replace(b"Short", b"Novel"))
    assert "corrupt" not in str(refusal.value)


def test_a_weight_of_an_unknown_dtype_is_never_loaded_and_still_checked():
    weights = {"weight": torch.ones(2, 2, dtype=torch.uint16), "bias": torch.ones(2)}
    data = respelled(saved(weights), b"uint16", b"uint12")
    assert_never_loaded(data)
    with pytest.raises(UnreadableError, match="outside its storage"):
        migrated(respelled(data, b"K\x02K\x02\x86", b"K\x09K\x09\x86"))


def safetensors_with(code, shape, data, weights):
    header, body = {}, b""
    entries = {key: ("F32", value.shape, value.numpy().tobytes()) for key, value in weights.items()}
    for key, (dtype, lengths, part) in (entries | {"odd": (code, shape, data)}).items():
        header[key] = {
            "dtype": dtype,
            "shape": lengths,
            "data_offsets": [len(body), len(body := body + part)],
        }
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


@pytest.mark.parametrize(("code", "shape"), [("F6_E2M3", (4,)), ("F4", (2, 3)), ("U8", (3, *[1] * 70))])
def test_safetensors_that_torch_cannot_hold(code, shape):
    old, new = nn.Linear(2, 2), nn.Linear(2, 2)
    data = safetensors_with(code, shape, b"\1\2\3", old.state_dict())
    report = quietly(ckptcompat.load_state_dict, new, io.BytesIO(data), strict=False)
    assert_same(new.state_dict(), old.state_dict())
    assert report.unexpected_keys == ["odd"]
    assert_same(migrated(data)[0]["odd"], (code, shape, torch.tensor([1, 2, 3], dtype=torch.uint8)))
    with pytest.raises(IncompatibleError, match="odd"):
        ckptcompat.migrate(io.BytesIO(data), "new.safetensors")


def packed():
    return torch.quantize_per_tensor(torch.rand(4, 4), 0.1, 0, torch.quint4x2)


@BOTH
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones([1] * 70),
        lambda: torch.empty(0, 1 << 62),
        lambda: torch.ones(1, dtype=torch.uint8).expand(1 << 61),
        lambda: torch.sparse_coo_tensor([[5], [5]], [1.0], (1 << 31, 1 << 31)),
        lambda: torch.ones(2, dtype=torch.int32)._neg_view(),
        lambda: packed().t(),
        lambda: packed()[1:],
        lambda: packed().storage(),
    ],
)
def test_a_tensor_without_a_plain_form_is_named_and_stops_nothing(make, legacy):
    odd = make()
    assert_weights_load(lambda weights: saved({"model": weights, "odd": odd}, legacy=legacy))
    assert "odd" in named(migrated(saved({"odd": odd}, legacy=legacy))[1], "read/object")
    assert_never_loaded(saved({"weight": odd, "bias": torch.ones(2)}, legacy=legacy))


@pytest.mark.parametrize("dtype", [torch.uint16, torch.float32])
def test_a_wider_view_of_an_odd_number_of_bytes(dtype):
    view = torch.arange(9, dtype=torch.uint8)[:8].view(dtype)
    assert_same(migrated(saved(view))[0], view)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"K\x02K\x02\x86", b"\x8a\x08" + (1 << 61).to_bytes(8, "little") + b"K\x02\x86"),
        (b"K\x02K\x02\x86", b"NK\x02\x86"),
        (b"K\x02K\x01\x86", b"K\x02\x85"),
    ],
    ids=["huge shape", "no length", "short stride"],
)
@pytest.mark.parametrize("wrap", [nn.Parameter, lambda tensor: tensor])
def test_a_damaged_weight_is_still_corrupt(old, new, wrap):
    with pytest.raises(UnreadableError, match="corrupt"):
        migrated(respelled(saved({"weight": wrap(torch.ones(2, 2))}), old, new))

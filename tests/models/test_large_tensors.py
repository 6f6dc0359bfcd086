"""Tensors of many blocks: every block is checked, and none is kept."""

import io
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ckptcompat
from ckptcompat import Grade, IncompatibleError, UnreadableError

from tests.support.helpers import python, quietly, saved

LENGTH = 600_000
PLACES = pytest.mark.parametrize("place", [0, LENGTH // 2, LENGTH - 1])
SOURCES = pytest.mark.parametrize("is_file", [True, False])


def holding(**tensors):
    return nn.ParameterDict(tensors)


def source(state, is_file):
    if is_file:
        torch.save(state, "old.pth")
    return "old.pth" if is_file else state


def outcome(model, source):
    """The grade of the cast, or the kind of the refusal."""
    try:
        report = quietly(ckptcompat.load_state_dict, model, source)
    except IncompatibleError as error:
        return error.findings[0].kind
    return next((change.grade for change in report.changes if change.rule == "load/cast"), None)


@PLACES
@SOURCES
@pytest.mark.parametrize(
    ("value", "expected"),
    [(2, Grade.EXACT), (torch.inf, Grade.EXACT), (0.1, Grade.LOSSY), (1e6, "dtype-overflow")],
)
def test_one_value_decides_a_cast(place, is_file, value, expected):
    model, weight = holding(a=torch.zeros(LENGTH).half()), torch.ones(LENGTH)
    weight[place] = value
    assert outcome(model, source({"a": weight}, is_file)) == expected
    assert model.a.equal(torch.zeros(LENGTH).half() if expected == "dtype-overflow" else weight.half())


@PLACES
@SOURCES
@pytest.mark.parametrize(("value", "expected"), [(1, None), (2, "tie-conflict")])
def test_one_value_decides_a_tie(place, is_file, value, expected):
    tied = nn.Parameter(torch.zeros(LENGTH))
    state = {"a": torch.ones(LENGTH), "b": torch.ones(LENGTH, 2)[:, 0]}
    state["b"][place] = value
    assert outcome(holding(a=tied, b=tied), source(state, is_file)) == expected
    assert tied.sum() == (0 if expected else LENGTH)


@given(st.lists(st.floats(width=32) | st.floats(width=16), min_size=1, max_size=4))
def test_a_cast_is_graded_as_numpy_finds_it(values):
    old = np.array(values, np.float32)
    with np.errstate(over="ignore"):
        new = old.astype(np.float16)
    expected = Grade.EXACT if np.array_equal(old, new, equal_nan=True) else Grade.LOSSY
    if (np.isfinite(old) != np.isfinite(new)).any():
        expected = "dtype-overflow"
    assert outcome(holding(a=torch.zeros(len(old)).half()), {"a": torch.from_numpy(old)}) == expected


GROWTH = """
import pathlib, re, torch, ckptcompat

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) << 10

tied = torch.nn.Parameter(torch.ones(32 << 20, dtype=torch.float16))
before = peak()
ckptcompat.migrate("old.pth", "new.pth")
ckptcompat.migrate("old.pth", "new.safetensors", dtype="bfloat16")
ckptcompat.load_state_dict(torch.nn.ParameterDict({"a": tied, "b": tied}), "old.pth")
assert tied[-1] == 2
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_copying_casting_and_loading_hold_less_than_one_tensor(tmp_path):
    weight = torch.full([32 << 20], 2.0)
    torch.save({"a": weight, "b": weight.clone()}, "old.pth")
    result = python("-c", GROWTH)
    for file in tmp_path.iterdir():
        file.unlink()
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) < weight.nbytes


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_damage_in_the_last_block_leaves_the_model_untouched(dtype):
    weight = torch.ones(LENGTH)
    weight[-1] = 3
    data = saved({"a": weight})
    place = data.index(weight[-2:].numpy().tobytes())
    model = holding(a=torch.zeros(LENGTH, dtype=dtype))
    with pytest.raises(UnreadableError, match="CRC"):
        ckptcompat.load_state_dict(model, io.BytesIO(data[:place] + b"\x01" + data[place + 1 :]))
    assert not model.a.any()

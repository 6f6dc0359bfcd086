"""A cast may round. It never turns a value into another one."""

import io

import pytest
import torch
from torch import nn

import ckptcompat
from ckptcompat import Grade, IncompatibleError
from ckptcompat.tensors.bridge import dtype_of
from ckptcompat.tensors.casts import grade_of_cast, widens

from tests.support.helpers import migrated, quietly, saved

FLOAT8 = [getattr(torch, name) for name in dir(torch) if name.startswith("float8_")]
FLOATS = [*FLOAT8, torch.float16, torch.bfloat16, torch.float32, torch.float64]
REFUSED = "dtype-overflow"


def buffered(value):
    model = nn.Module()
    model.register_buffer("a", value)
    return model


def outcome(value, dtype):
    """The grade of loading the value into a buffer, on which a file and a mapping have to agree."""
    found = set()
    for source in ({"a": value}, io.BytesIO(saved({"a": value}))):
        model = buffered(torch.zeros_like(value, dtype=dtype))
        try:
            report = quietly(ckptcompat.load_state_dict, model, source)
            found.update(change.grade for change in report.changes if change.rule == "load/cast")
        except IncompatibleError as error:
            found.add(error.findings[0].kind)
    (only,) = found
    return only


def every_value(dtype):
    if dtype.itemsize > 2:
        info = torch.finfo(dtype)
        return torch.tensor([info.max, info.tiny * info.eps, 1 + info.eps, -torch.inf], dtype=dtype)
    patterns = torch.arange(256**dtype.itemsize).to(torch.uint8 if dtype.itemsize == 1 else torch.int16)
    return patterns.view(dtype)


@pytest.mark.parametrize("old", FLOATS, ids=str)
def test_a_widening_is_what_keeps_every_value(old):
    values = every_value(old)
    for new in set(FLOATS) - {old}:
        is_kept = values.to(new).double().isclose(values.double(), 0, 0, equal_nan=True).all()
        assert widens(dtype_of(old), new) == is_kept, new
        assert (grade_of_cast(values, new) is Grade.EXACT) == is_kept, new


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_float8_takes_what_rounds_to_its_largest_value_and_no_more(dtype):
    largest = torch.finfo(dtype).max
    expected = {1: Grade.EXACT, 1.01: Grade.LOSSY, 1.6: REFUSED, 1000: REFUSED, -1000: REFUSED}
    assert {x: outcome(torch.tensor([x * largest], dtype=torch.float64), dtype) for x in expected} == expected
    infinity = torch.tensor([torch.inf])
    assert outcome(infinity, dtype) == (Grade.EXACT if infinity.to(dtype).float().isinf() else REFUSED)


@pytest.mark.parametrize(
    ("value", "old", "new", "expected"),
    [
        (1e6, "bfloat16", "float16", REFUSED),
        (1025, "float16", "bfloat16", Grade.LOSSY),
        (65519, "float32", "float16", Grade.LOSSY),
        (1e300, "float64", "bfloat16", REFUSED),
        (127, "int64", "int8", Grade.EXACT),
        (128, "int64", "int8", REFUSED),
        (200, "uint8", "int8", REFUSED),
        (-1, "int64", "uint64", REFUSED),
        (1, "int64", "bool", Grade.EXACT),
        (2, "int64", "bool", REFUSED),
        (70000, "int32", "float16", REFUSED),
        (2**53 + 1, "int64", "float64", Grade.LOSSY),
        (2**60, "int64", "float32", Grade.EXACT),
        (1e30, "float32", "int64", REFUSED),
        (torch.nan, "float32", "int32", REFUSED),
        (1j, "complex64", "float32", REFUSED),
        (0.1j, "complex128", "complex64", Grade.LOSSY),
        (complex(torch.inf, 1e300), "complex128", "complex64", REFUSED),
        (1e300, "float64", "complex64", REFUSED),
        (2.0**20, "float8_e8m0fnu", "float16", REFUSED),
        (2.0**-40, "float8_e8m0fnu", "float16", Grade.LOSSY),
        (-2, "float32", "float8_e8m0fnu", REFUSED),
    ],
)
def test_a_buffer_of_another_type(value, old, new, expected):
    if hasattr(torch, old) and hasattr(torch, new):
        assert outcome(torch.tensor([value], dtype=getattr(torch, old)), getattr(torch, new)) == expected


@pytest.mark.parametrize(
    ("values", "expected"), [([1, 2], Grade.EXACT), ([0.1, 2], Grade.LOSSY), ([1e6, 2], REFUSED)]
)
def test_sparse_values_are_judged_without_the_dense_form(values, expected):
    value = torch.sparse_coo_tensor([[0, 5], [1, 2]], values, (1 << 20, 1 << 20), check_invariants=True)
    assert outcome(value.float(), torch.float16) == expected


def test_sparse_entries_at_one_place_must_fit_as_their_sum():
    value = torch.sparse_coo_tensor([[0, 0]], [40960.0, 40960.0], (2,), check_invariants=True)
    assert outcome(value, torch.float16) == REFUSED
    with pytest.raises(IncompatibleError):
        migrated({"a": value}, dtype="float16")


def test_a_fold_that_overflows_the_files_dtype_is_refused():
    ones = torch.ones(1, dtype=torch.float16)
    state = {"a.weight_orig": ones.view(1, 1), "a.weight_u": ones / 1000, "a.weight_v": ones / 1000}
    with pytest.raises(IncompatibleError) as caught:
        migrated(state, form="plain")
    assert caught.value.findings[0].kind == REFUSED


def test_tied_integers_that_float64_cannot_tell_apart_conflict():
    model = buffered(torch.zeros(1, dtype=torch.int64))
    model.register_buffer("b", model.a)
    with pytest.raises(IncompatibleError, match="ties"):
        ckptcompat.load_state_dict(model, {"a": torch.tensor([2**60]), "b": torch.tensor([2**60 + 1])})


def test_dtype_refuses_an_overflow_between_types_of_one_size():
    with pytest.raises(IncompatibleError) as caught:
        migrated({"a": torch.tensor([1e6], dtype=torch.bfloat16)}, dtype="float16")
    assert caught.value.findings[0].kind == REFUSED

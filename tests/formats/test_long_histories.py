"""A long history beside the weights is no crafted file."""

import gzip
import io
import pickle

import numpy as np
import pytest
import torch

import ckptcompat
from ckptcompat import UnreadableError
from ckptcompat.core import limits

from tests.support.helpers import assert_same, migrated, quietly, saved
from tests.support.samples import named

LENGTH = 2000
# How each entry is made, and what it becomes.
ENTRIES = {
    "float": (lambda i: i / 7, lambda entry: entry),
    "NumPy scalar": (lambda i: np.float32(i / 7), float),
    "dict": (lambda i: {"step": i, "loss": i / 7}, lambda entry: entry),
    "tuple": (lambda i: (i, i / 7), lambda entry: entry),
    "tensor": (lambda i: torch.tensor(i / 7), lambda entry: entry),
    "array": (lambda i: np.full(3, i / 7), torch.from_numpy),
}


@pytest.fixture
def _small_limits(monkeypatch):
    """A thousandth of each, so that `LENGTH` entries stand for two million."""
    for name in ("PICKLE_OPERATIONS", "PICKLE_OBJECTS", "PICKLE_MEMO", "GENERATED_VALUES"):
        monkeypatch.setattr(limits, name, getattr(limits, name) // 1000)


@pytest.mark.usefixtures("_small_limits")
@pytest.mark.parametrize("options", [{}, {"legacy": True}, {"pickle_protocol": 4}], ids=str)
@pytest.mark.parametrize("kind", ENTRIES)
def test_a_long_history_is_within_the_limits(kind, options):
    make, plain = ENTRIES[kind]
    history = [make(i) for i in range(LENGTH // 2 if kind in ("tensor", "array") else LENGTH)]
    weights = torch.nn.Linear(2, 2).state_dict()
    result = quietly(ckptcompat.load, io.BytesIO(saved({"model": weights, "history": history}, **options)))
    assert_same(result, {"model": weights, "history": list(map(plain, history))})


@pytest.mark.usefixtures("_small_limits")
def test_a_compressed_history_is_within_the_limits():
    history = [np.float32(i / 7) for i in range(LENGTH)]
    assert migrated(gzip.compress(saved(history)))[0] == history


@pytest.mark.usefixtures("_small_limits")
def test_the_limits_have_a_ceiling_and_do_not_blame_the_file():
    with pytest.raises(UnreadableError, match="limit of 20,000 objects") as refusal:
        migrated(pickle.dumps([(i / 7,) for i in range(20_001)], 2))
    assert "may well be sound" in refusal.value.next_step


@pytest.mark.parametrize(
    ("make", "places"),
    [
        (lambda losses: losses, {"history.*"}),
        (lambda losses: [{"loss": loss} for loss in losses], {"history.*.loss"}),
        (lambda losses: {f"image{i}": loss for i, loss in enumerate(losses)}, {"history.*"}),
        (lambda losses: [losses[i : i + 100] for i in range(0, len(losses), 100)], {"history.*.*"}),
    ],
    ids=["list", "dicts", "by name", "by epoch"],
)
def test_the_report_folds_the_places_of_a_history(make, places):
    history = make(list(np.zeros(10_100)))
    _, report = migrated(saved({"best": np.float64(1), "history": history}))
    assert named(report, "read/plain-value") == {"best", *places}


def test_the_report_names_each_place_of_a_short_history():
    _, report = migrated(saved({"history": list(np.zeros(2000))}))
    assert named(report, "read/plain-value") == {f"history.{i}" for i in range(2000)}

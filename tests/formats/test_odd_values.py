"""Whatever else a file holds, it opens with its weights intact."""

import codecs
import dataclasses
import datetime
import decimal
import enum
import functools
import io
import pickle
import random
import re
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import ckptcompat
from ckptcompat import UnreadableError

from tests.support.helpers import assert_same, grades, migrated, saved
from tests.support.samples import named

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass(frozen=True)
class Setting:
    value: object


class Thing:
    def __init__(self, **fields):
        vars(self).update(fields)


class Ordered(OrderedDict):
    pass


class Reduces:
    """It is pickled as a call of the author's choice."""

    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


class Rebuilt(torch.Tensor):
    def __reduce_ex__(self, protocol):
        return torch._tensor._rebuild_from_type_v2, (np.array, Rebuilt, (self.tolist(),), {})


def nested(levels, value, wrap=lambda inner: [inner]):
    for _ in range(levels):
        value = wrap(value)
    return value


def keyed_by_itself():
    thing = Thing()
    thing.table = {thing: 1, None: 2}
    return thing


VALUES = {
    "builtins": lambda: [slice(1, None), ..., NotImplemented, object(), 1 << 5000, "\ud800", iter([1])],
    "library": lambda: [Colour.RED, Setting(1), decimal.Decimal(1), datetime.date(2020, 1, 1), Ordered(a=1)],
    "tools": lambda: [OSError(2, "x"), io.BytesIO(b"a"), re.compile("a"), functools.partial(max, 1)],
    "generators": lambda: [random.Random(0), np.random.default_rng(0), np.random.RandomState(0)],
    "records": lambda: [np.zeros(2, "f4,O"), np.zeros(1, "f4,i2")[0], np.ma.array([1.0], mask=[True])],
    "times": lambda: [np.array(["2020"], "M8[D]"), np.timedelta64(1, "s"), np.ones(2, np.longdouble)],
    "empty arrays": lambda: [np.array(None), np.zeros((3, 0), "O"), np.ndarray(2, "S0"), np.ndarray(2, "U0")],
    "ranges": lambda: [range(10**15), range(10**30), range(1 << 3000, (1 << 3000) + 2)],
    "torch": lambda: [torch.Size([1] * 70), torch.distributions.Normal(0.0, 1.0), nn.LazyLinear(2)],
    "own rebuilder": lambda: torch.ones(2).as_subclass(Rebuilt),
    "long key": lambda: {tuple(range(2000)): 1},
    "key in a cycle": keyed_by_itself,
    "deep list": lambda: nested(120, 1),
    "deep objects": lambda: nested(110, 1, lambda inner: Thing(inner=inner)),
    "slots and fields": lambda: Reduces(Thing, (), ({"a": 1}, {"a": 2})),
    "other arguments": lambda: [Reduces(bytearray, (5,)), Reduces(Path, (Colour.RED,))],
}


@pytest.mark.parametrize(("protocol", "legacy"), [(1, False), (2, False), (2, True), (4, False), (5, True)])
@pytest.mark.parametrize("kind", VALUES)
def test_an_odd_value_is_named_and_the_weights_are_intact(kind, protocol, legacy):
    old, new = nn.Linear(2, 2), nn.Linear(2, 2)
    protocol = max(protocol, 2) if kind == "tools" else protocol  # A BytesIO needs that.
    data = saved({"odd": VALUES[kind](), "model": old.state_dict()}, legacy=legacy, pickle_protocol=protocol)
    ckptcompat.load_state_dict(new, io.BytesIO(data))
    assert_same(new.state_dict(), old.state_dict())
    result, report = migrated(data)
    assert_same(result["model"], old.state_dict())
    lossy = {key for change in report.changes if change.grade == "lossy" for key in change.keys}
    assert {key.partition(".")[0] for key in lossy} == {"odd"}


def test_numpy_text_may_hold_any_code_point():
    assert migrated(saved([np.str_("\ud800"), np.array(["\ud800"])]))[0] == ["\ud800", ["\ud800"]]


def test_a_layout_of_a_newer_torch_is_kept_by_name():
    result, _ = migrated(pickle.dumps([torch.strided], 2).replace(b"strided", b"striped"))
    assert result[0]["__args__"] == ("torch.striped",)


def test_a_huge_range_keeps_its_bounds():
    result, _ = migrated(saved([range(3), range(1, 10**15, 2)]))
    assert result == [[0, 1, 2], {"__call__": "builtins.range", "__args__": (1, 10**15, 2)}]


@pytest.mark.parametrize("order", [1, -1])
def test_a_key_that_was_converted_gives_way_to_its_equal(order):
    result, report = migrated(saved(dict([(Path("a"), 1), ("a", 2)][::order])))
    assert result == {"a": 2, "a#1": 1}
    assert named(report, "read/left-out") == {"a#1"}
    assert len(migrated(saved({Path("a"), "a"}))[0]) == 2


def test_a_key_that_the_file_itself_repeats_is_refused():
    data = saved({"one": torch.ones(1), "two": torch.zeros(1)}, legacy=True)
    with pytest.raises(UnreadableError, match="share the key"):
        migrated(data.replace(b"two", b"one"))


@pytest.mark.parametrize(
    "call", [(dict, ({"a": 1},)), (OrderedDict, ({"a": 1},)), (defaultdict, (int, {"a": 1}))], ids=str
)
def test_a_dict_that_is_built_from_another_keeps_its_entries(call):
    data = saved(Reduces(*call))
    assert migrated(data)[0] == torch.load(io.BytesIO(data), weights_only=False) == {"a": 1}


@pytest.mark.parametrize(
    "call", [(Counter, (["a"],)), (set, ("ab",)), (deque, ("ab",)), (codecs.encode, ("é", "utf-8"))], ids=str
)
def test_other_arguments_of_a_container_are_not_misread(call):
    result, report = migrated(saved(Reduces(*call)))
    assert result["__args__"] == call[1]
    assert ("read/code", "lossy") in grades(report)


@pytest.mark.parametrize("levels", range(94, 104))
def test_weights_that_are_first_met_far_down_are_whole_at_the_top(levels):
    weights = nn.Linear(2, 2).state_dict(keep_vars=True)
    result, _ = migrated(saved({"deep": nested(levels, {"in": weights}), "model": weights}))
    assert_same(result["model"], weights)


def test_a_tensor_below_the_limit_of_nesting_is_named_and_still_checked():
    data = saved({"deep": nested(120, torch.ones(7))}, legacy=True)
    _, report = migrated(data)
    assert sum(change.rule == "read/left-out" for change in report.changes) == 2
    with pytest.raises(UnreadableError, match="outside its storage"):
        migrated(data.replace(b"K\x00K\x07\x85", b"K\x01K\x07\x85"))


@pytest.mark.parametrize(
    "fields",
    [
        {"_parameters": [torch.ones(1)], "_buffers": {}, "_modules": {}},
        {"_parameters": {1: torch.ones(1)}, "_buffers": {}, "_modules": {}},
        {"_parameters": {"a": 1}, "_buffers": {}, "_modules": {"a": 3}},
        {"state": {}, "param_groups": [{"params": [], 3: 4}]},
        {"optimizer": {"name": "adam"}, "last_epoch": 3},
        {"optimizer": {}, "last_epoch": 3, "base_lrs": [0.1], "lr_lambdas": 3},
    ],
    ids=lambda fields: "",
)
def test_an_object_that_only_shares_names_with_torchs_keeps_all_its_fields(fields):
    result, report = migrated(saved(Thing(**fields)))
    assert_same(result, fields)
    assert ("read/object", "lossy") in grades(report)


def test_a_trainer_keeps_its_optimizer():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.25)
    result, _ = migrated(saved(SimpleNamespace(model=model, optimizer=optimizer, last_epoch=3)))
    assert_same(result["optimizer"], optimizer.state_dict())


def test_an_authors_own_persistent_id_is_kept():
    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return "the database" if value is ... else None

    Pickler(file := io.BytesIO()).dump({"weight": torch.ones(1), "source": ...})
    source = {"__call__": "persistent_load", "__args__": ("the database",)}
    assert_same(migrated(file.getvalue())[0], {"weight": torch.ones(1), "source": source})


def test_a_pickle_without_its_buffers_is_not_called_corrupt():
    with pytest.raises(UnreadableError, match="kept outside"):
        migrated(pickle.dumps(np.ones(2), 5, buffer_callback=lambda _: None))

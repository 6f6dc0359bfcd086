"""What a live object receives. The judge is what stock torch, unrestricted, would hand it."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import io
import math
import os
import pathlib
import pickle
import random
import types

import numpy as np
import pytest
import torch
from torch import nn, optim

import ckptcompat
from ckptcompat import IncompatibleError, MigrationWarning

from tests.support import own_training as own
from tests.support.helpers import grades, migrated, quietly, saved

pytestmark = pytest.mark.filterwarnings("error::ckptcompat.MigrationWarning")


class Holder(nn.Linear):
    def __init__(self, value=None):
        super().__init__(2, 2)
        self.value = value

    def get_extra_state(self):
        return {"value": self.value}

    def set_extra_state(self, state):
        self.value = state["value"]


class Schedule:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def through_extra_state(value, live=None, **options):
    ckptcompat.load_state_dict(
        model := Holder(live), io.BytesIO(saved(Holder(value).state_dict(), **options))
    )
    return model.value


def through_a_scheduler(value, live=None, **options):
    model, scheduler = nn.Linear(2, 2), Schedule(live)
    file = saved({"model": model.state_dict(), "schedule": {"value": value}}, **options)
    ckptcompat.load_state_dict(model, io.BytesIO(file), scheduler=scheduler)
    return scheduler.value


def through_an_optimizer(value, live=None, **options):
    model = nn.Linear(2, 2)
    old, new = (optim.SGD([{"params": model.parameters(), "value": x}]) for x in (value, live))
    file = saved({"model": model.state_dict(), "optimizer": old.state_dict()}, **options)
    ckptcompat.load_state_dict(model, io.BytesIO(file), optimizer=new)
    return new.param_groups[0]["value"]


every_way = pytest.mark.parametrize(
    "through", [through_extra_state, through_a_scheduler, through_an_optimizer]
)

STANDARD = [
    collections.deque([np.float32(1.5), 2], maxlen=3),
    collections.defaultdict(list, {np.int64(1): [1]}),
    frozenset({1}),
    range(2, 9, 3),
    slice(1, None),
    argparse.Namespace(rate=np.float16(0.1), folder=pathlib.Path()),
    types.SimpleNamespace(steps=(np.int8(1), 1, np.True_, True, ".", pathlib.PureWindowsPath("C:/a"))),
    np.arange(6, dtype="u4").reshape(2, 3),
    np.asfortranarray(np.ones((2, 3))),
    np.array(3.0),
    np.array([["a", "bc"]]),
    np.array([[1], [2, 3]], dtype=object),
    np.dtype("f2"),
    np.dtype(">U3"),
    np.arange(2, dtype=">f4"),
    np.str_("a"),
    np.random.RandomState(3).get_state(),
    random.Random(3).getstate(),
    datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC),
    decimal.Decimal("0.1"),
    fractions.Fraction(1, 3),
    torch.__version__,
    1 << 3000,
]


def spelled(value):
    """Types and values, down to the last part, whichever parts are shared."""
    pickler = pickle.Pickler(file := io.BytesIO(), 2)
    pickler.fast = True
    pickler.dump(value)
    return file.getvalue()


@every_way
@pytest.mark.parametrize("value", STANDARD, ids=lambda value: type(value).__name__)
def test_standard_values_arrive_as_they_were_saved(through, value):
    assert spelled(through(value)) == spelled(value)


@pytest.mark.parametrize(
    "options", [{"legacy": True}, {"pickle_protocol": 4}, {"pickle_protocol": 5}], ids=str
)
def test_every_container_and_protocol_gives_the_same_values(options):
    assert spelled(through_extra_state(STANDARD, **options)) == spelled(STANDARD)


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (random.Random, random.Random.random),
        (np.random.RandomState, np.random.RandomState.standard_normal),
        (np.random.default_rng, np.random.Generator.random),
        (np.random.Philox, np.random.Philox.random_raw),
        (lambda seed: io.BytesIO(bytes(range(seed, 9))), lambda file: file.read(1)),
    ],
)
def test_generators_go_on_where_they_were(make, draw):
    draw(generator := make(5))
    assert draw(through_extra_state(generator)) == draw(generator)


class Phase(enum.Enum):
    COLD, WARM = 1, 2


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    phase: Phase


class AttributeDict(dict):
    pass


Point = collections.namedtuple("Point", "x y")


@every_way
@pytest.mark.parametrize(
    ("value", "live"),
    [
        (own.Annealing(np.float32(3)), own.Annealing()),
        ([own.Annealing(1), own.Annealing(2)], [own.Annealing()]),
        (Phase.WARM, Phase.COLD),
        (Slotted(Phase.WARM), Slotted(Phase.COLD)),
        (Point(1, range(2)), Point(0, 0)),
        (AttributeDict(a=1), AttributeDict(b=2)),
        (collections.defaultdict(own.Annealing, a=1), collections.defaultdict(own.Annealing)),
        (math.sqrt, math.sqrt),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_authors_object_is_rebuilt_in_the_class_of_the_live_one(through, value, live):
    before = spelled(live)
    assert spelled(through(value, live)) == spelled(value)
    assert spelled(live) == before


class Guarded:
    def __init__(self):
        self.level = 1

    def __setstate__(self, state):
        pytest.fail("a file's data reached __setstate__")


class Command:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize("through", [through_extra_state, through_a_scheduler])
@pytest.mark.parametrize(
    ("value", "live"),
    [
        (Guarded(), Guarded()),
        (Command(), Command()),
        (own.Annealing(), None),
        (own.Annealing(), Point(0, 0)),
        (math.sqrt, math.exp),
        (functools.partial(pow, 2), functools.partial(pow, 3)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_rebuilt_never_replaces_the_live_value(through, value, live):
    with pytest.warns(MigrationWarning, match="load/object"):
        result = through(value, live)
    assert result is live
    assert not pathlib.Path("made").exists()


def test_an_object_for_which_the_optimizer_has_no_place_is_refused():
    model = nn.Linear(2, 2)
    state = optim.SGD(model.parameters()).state_dict() | {"state": {0: {"projector": own.Annealing()}}}
    file = io.BytesIO(saved({"model": model.state_dict(), "optimizer": state}))
    with pytest.raises(IncompatibleError) as refusal:
        ckptcompat.load_state_dict(model, file, optimizer=optim.SGD(model.parameters()))
    assert [(f.kind, f.names) for f in refusal.value.findings] == [
        ("object-mismatch", ("optimizer.state.0.projector",))
    ]


def test_a_scheduler_inside_another_resumes_and_stays_tied_to_the_live_optimizer():
    model = nn.Linear(2, 2)
    old, new = (own.WarmUp(optim.SGD(model.parameters(), 0.1)) for _ in range(2))
    old.after.last_epoch = 4
    file = saved({"w": model.state_dict(), "o": old.optimizer.state_dict(), "s": old.state_dict()})
    ckptcompat.load_state_dict(model, io.BytesIO(file), optimizer=new.optimizer, scheduler=new)
    assert new.after.state_dict() == old.after.state_dict()
    assert new.after.optimizer is new.optimizer


@pytest.mark.parametrize(
    "value", [collections.deque([1], 2), np.arange(3), argparse.Namespace(a=1)], ids=type
)
def test_a_migrated_file_is_lossy_and_its_values_take_the_live_types_again(value):
    _, report = migrated(Holder(value).state_dict())
    assert grades(report) == {("read/plain-value", "lossy")}
    with pytest.warns(MigrationWarning, match="load/object"):
        ckptcompat.load_state_dict(model := Holder(value), "new.pth")
    assert model.value is not value
    assert spelled(model.value) == spelled(value)


@pytest.mark.parametrize("value", [own.Annealing(), math.sqrt], ids=type)
def test_a_stand_in_in_a_migrated_file_never_replaces_the_live_object(value):
    migrated(Holder(value).state_dict())
    report = quietly(ckptcompat.load_state_dict, model := Holder(value), "new.pth")
    assert model.value is value
    assert grades(report) == {("load/object", "lossy")}


@pytest.mark.parametrize(
    ("value", "grade"), [(np.float64(1), "exact"), (np.int64(1), "exact"), (np.float32(1), "lossy")]
)
def test_a_numpy_scalar_is_exact_only_if_it_computes_as_pythons_does(value, grade):
    assert grades(migrated({"best": value})[1]) == {("read/plain-value", grade)}


def test_an_array_in_a_mapping_reaches_a_scheduler_as_an_array():
    model, scheduler, table = nn.Linear(2, 2), Schedule(), np.arange(3.0)
    ckptcompat.load_state_dict(model, {"w": model.state_dict(), "s": {"value": table}}, scheduler=scheduler)
    assert spelled(scheduler.value) == spelled(table)
    assert not np.shares_memory(scheduler.value, table)


def test_a_load_warns_only_of_what_the_caller_receives():
    model, other = nn.Linear(2, 2), nn.DataParallel(nn.Linear(3, 3, bias=False))
    optimizer = optim.SGD(model.parameters())
    weights = {key: value.numpy() for key, value in model.state_dict().items()}
    beside = {"args": argparse.Namespace(), "hook": math.sqrt, "other": other.state_dict()}
    file = saved(AttributeDict(model=weights, optimizer=optimizer.state_dict(), **beside))
    report = ckptcompat.load_state_dict(model, io.BytesIO(file), optimizer=optimizer)
    assert [(c.grade, c.keys) for c in report.changes] == [("exact", ("model.weight", "model.bias"))]
    with pytest.warns(MigrationWarning, match="Namespace"):
        ckptcompat.load(io.BytesIO(file))


@pytest.mark.parametrize(
    "source", [lambda state: state, lambda state: io.BytesIO(saved(state))], ids=["mapping", "file"]
)
def test_a_lazy_layer_that_never_ran_stays_lazy(source):
    old, new = (nn.Sequential(nn.Linear(2, 2), nn.LazyLinear(3), nn.LazyBatchNorm1d()) for _ in range(2))
    checkpoint = {"model": old.state_dict(), "optimizer": optim.Adam(old.parameters()).state_dict()}
    ckptcompat.load_state_dict(new, source(checkpoint), optimizer=optim.Adam(new.parameters()))
    assert torch.equal(new[0].weight, old[0].weight)
    assert new[1].has_uninitialized_params()
    assert new(torch.ones(2, 2)).shape == (2, 3)
    with pytest.raises(IncompatibleError, match=r"1\.weight"):
        ckptcompat.load_state_dict(new, source(checkpoint))


@pytest.mark.skipif(np.__version__ < "2", reason="NumPy saves a seed sequence from 2.0")
def test_a_generator_spawns_the_children_that_were_next():
    (generator := np.random.default_rng(5)).spawn(3)
    assert through_extra_state(generator).spawn(1)[0].random() == generator.spawn(1)[0].random()


def test_an_object_has_none_of_the_live_ones_fields():
    (live := own.Annealing()).cache = 5
    assert vars(through_extra_state(own.Annealing(2), live)) == {"scale": 2}


def test_a_pickled_optimizer_is_not_the_same_as_its_state():
    assert ("read/optimizer", "lossy") in grades(migrated({"o": optim.SGD(Holder().parameters())})[1])


def test_an_optimizer_that_has_stepped_shows_the_class_of_an_object_in_its_state():
    model = nn.Linear(2, 2)
    live = optim.SGD(model.parameters())
    live.state[model.weight]["momentum_buffer"] = own.Annealing()
    state = live.state_dict() | {"state": {0: {"momentum_buffer": own.Annealing(3)}}}
    ckptcompat.load_state_dict(
        model, io.BytesIO(saved({"w": model.state_dict(), "o": state})), optimizer=live
    )
    assert live.state[model.weight] == {"momentum_buffer": own.Annealing(3)}


def test_a_lazy_layer_on_the_meta_device_is_refused_before_the_load():
    with pytest.raises(IncompatibleError, match="lazy"):
        ckptcompat.load_state_dict(nn.LazyLinear(2, device="meta"), nn.Linear(2, 2).state_dict())

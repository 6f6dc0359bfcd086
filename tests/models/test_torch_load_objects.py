"""Trusted classes, stand-ins, optimizers, and what a file cannot make `torch_load` call."""

import argparse
import collections
import copy
import copyreg
import dataclasses
import enum
import functools
import io
import os
import pickle
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from omegaconf import DictConfig, OmegaConf
from torch import nn, optim
from torch.nn.modules.module import _WrappedHook
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import ckptcompat
from ckptcompat import CheckpointError, MigrationWarning, torch_load

from tests.support.helpers import FIXTURES, quietly, saved
from tests.support.likeness import assert_alike


def exact(value, *classes, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", MigrationWarning)
        return torch_load(io.BytesIO(saved(value, **options)), classes=classes)


def loose(value, classes=()):
    return quietly(
        torch_load, io.BytesIO(value if isinstance(value, bytes) else saved(value)), classes=classes
    )


class Net(nn.Module):
    class Mode(enum.Enum):
        FAST = 1

    def __init__(self):
        super().__init__()
        self.fc, self.scale = nn.Linear(2, 2), 3

    def forward(self, x):
        return self.scale * self.fc(x)

    def export(self, path):
        Path(path).mkdir()


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    size: int


@dataclasses.dataclass
class Settings:
    lr: float


class Point(NamedTuple):
    x: int
    y: torch.Tensor


class Slotted:
    __slots__ = ("a",)

    def __init__(self, a):
        self.a = a

    def __repr__(self):
        return f"Slotted({self.a})"


class Config(dict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        vars(self)[key] = value


class History(list):
    pass


class Ordered(collections.OrderedDict):
    pass


class Marked(torch.Tensor):
    pass


class Packed:
    def __getstate__(self):
        return 1, 2

    def __setstate__(self, state):
        self.total = sum(state)


class Halving(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.5})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                self.state[parameter]["n"] = self.state[parameter].get("n", 0) + 1
                parameter *= group["lr"]


class Warmup(schedulers.LRScheduler):
    def get_lr(self):
        return [rate * (1 + self.last_epoch) / 10 for rate in self.base_lrs]


def config(**entries):
    made = Config()
    for key, value in entries.items():
        made[key] = value
    return made


CLASSES = Net, Net.Mode, Frozen, Settings, Point, Slotted, Config, History, Ordered, Marked, Packed


@pytest.mark.parametrize("protocol", [2, 4])
def test_trusted_classes_are_made_as_pickle_makes_them(protocol):
    value = [Net(), Net.Mode.FAST, Frozen(1), Settings(0.1), Point(1, torch.ones(1)), Slotted(2), config(a=1)]
    value += [History([1]), Ordered(a=1), torch.ones(2).as_subclass(Marked), Packed(), Net]
    expected = torch.load(io.BytesIO(saved(value)), weights_only=False)
    assert_alike(exact(value, *CLASSES, pickle_protocol=protocol), expected)


def test_the_oldest_protocols_make_them_too():
    value = [Point(1, 2), History([1]), Settings(0.1)]
    assert_alike(loose(pickle.dumps(value, 1), CLASSES), value)


def named(module, name="Settings"):
    return type(name, (), {"__module__": module})


def instances_of(*modules):
    return b"\x80\x02(" + b"".join(b"c%b\nSettings\n)\x81" % name.encode() for name in modules) + b"l."


def test_a_class_is_found_by_its_full_name_and_else_by_its_bare_one():
    a, b = named("a"), named("b")
    assert [*map(type, loose(instances_of("b", "a"), [a, b]))] == [b, a]
    assert type(loose(instances_of("moved"), a)[0]) is a
    assert [*map(type, loose(instances_of("x", "y"), {"x.Settings": b, "y.Settings": b}))] == [b, b]
    with pytest.raises(ckptcompat.UsageError, match=r"a\.Settings or b\.Settings"):
        loose(instances_of("moved"), [a, b])
    with pytest.raises(ckptcompat.UsageError, match="takes classes"):
        loose(1, ["a.Settings"])


def test_one_class_does_not_pass_for_two_of_the_same_bare_name():
    with pytest.warns(MigrationWarning, match="two classes of that name"):
        first, second = torch_load(io.BytesIO(instances_of("a", "b")), classes=[a := named("a")])
    assert type(first) is a
    assert type(second) is not a


def test_an_authors_class_does_not_replace_torchs_of_the_same_name():
    assert type(exact(nn.Linear(1, 1), type("Linear", (nn.Module,), {}))) is nn.Linear


# Stand-ins.


def test_stand_ins_give_their_fields_and_are_announced():
    value = [Settings(0.1), config(lr=1, model=config(depth=2)), Point(1, 2), History([3]), Slotted(4)]
    with pytest.warns(MigrationWarning, match=r"(?s)Settings: 0.*classes=.*Config: 1"):
        settings, options, point, history, slotted = torch_load(io.BytesIO(saved(value)))
    assert (settings.lr, settings["lr"], vars(settings), "lr" in settings) == (0.1, 0.1, {"lr": 0.1}, True)
    assert options.model.depth == options["model"]["depth"] == 2
    assert options.get("other") is None
    options.lr = 5
    assert (options["lr"], [*point], point[1], history, slotted.a) == (5, [1, 2], 2, [3], 4)
    assert not hasattr(settings, "other")
    assert "Settings" in repr(settings)


class Level(enum.IntEnum):
    OFF = 0
    ON = 1


class Augment(enum.Flag):
    FLIP = 1
    CROP = 2


class Words(set):
    pass


QUESTIONS = {
    "member": (Level.ON, lambda x: x == Level.ON),
    "member on the left": (Net.Mode.FAST, lambda x: x in (Net.Mode.FAST,)),
    "value of a member": (Level.ON, lambda x: x != 1),
    "truth of a member": (Level.OFF, bool),
    "dataclass": (Settings(0.1), lambda x: x == Settings(0.1)),
    "class": (Settings, lambda x: x == Settings),
    "function": (config, lambda x: x == config),
    "named tuple": (Point(1, 2), lambda x: x == (1, 2)),
    "flag": (Augment.FLIP | Augment.CROP, lambda x: Augment.FLIP in x),
    "subclass of set": (Words("ab"), len),
    "items": (Settings(0.1), list),
    "length": (Settings(0.1), len),
    "index": (Settings(0.1), lambda x: x[0]),
    "key": (Settings(0.1), lambda x: x["word"]),
    "search": (Settings(0.1), lambda x: "word" in x),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_stand_in_refuses_what_only_its_class_could_answer(name):
    value, ask = QUESTIONS[name]
    stand_in = loose(value)
    assert stand_in not in (None, "other", 7, Frozen(1))
    with pytest.raises(CheckpointError, match=r"(?s)stand-in for .*classes="):
        ask(stand_in)


def test_torchs_plain_datasets_come_back():
    rows = TensorDataset(torch.arange(6), torch.arange(6.0))
    dataset = ConcatDataset([Subset(rows, [4, 1]), rows])
    assert_alike([*exact(dataset)], [*dataset])


@pytest.mark.parametrize("ask", [bool, str, "{}".format, lambda x: x == "no"])
def test_an_interpolation_does_not_pass_for_its_text(ask):
    loaded = quietly(torch_load, FIXTURES / "libraries/interpolations.pt")
    with pytest.raises(CheckpointError, match=r"(?s)OmegaConf value .*\$\{.*classes="):
        ask(loaded["cfg"].rate)


def test_a_trusted_omegaconf_container_brings_the_classes_of_its_nodes():
    whole = OmegaConf.create({"on": False, "net": {"bias": "${on}", "widths": [2, "${.0}"], "seed": "???"}})
    OmegaConf.set_struct(whole, True)
    loaded = exact(whole.net, DictConfig)
    assert (loaded.bias, [*loaded.widths], OmegaConf.is_missing(loaded, "seed")) == (False, [2, 2], True)
    assert OmegaConf.to_yaml(loaded) == OmegaConf.to_yaml(whole.net)


def test_the_stand_in_of_a_module_has_its_weights_and_children_and_does_not_run():
    model, x = nn.Sequential(Net()), torch.ones(2)
    loaded = loose(model).double().float().eval()
    assert_alike(loaded.state_dict(), model.state_dict())
    assert torch.equal(loaded[0].fc(x), model[0].fc(x))
    assert loaded[0].scale == 3
    for call in (loaded, loaded[0].forward):
        with pytest.raises(CheckpointError, match=r"(?s)\.Net cannot be called.*classes="):
            call(x)


def test_stand_ins_can_be_copied_and_saved_again_without_losing_their_class():
    value = [Net(), Settings(0.1), config(a=1), History([1]), Frozen]
    again = saved(copy.deepcopy(loose(value)))
    assert_alike(loose(again, CLASSES), value)


def test_the_values_of_omegaconf_are_attributes():
    loaded = quietly(torch_load, FIXTURES / "libraries/configs.pt")
    plain = quietly(ckptcompat.load, FIXTURES / "libraries/configs.pt")
    configs = [key for key in plain if "omega" in key.lower() and isinstance(plain[key], dict)]
    assert configs
    for key in configs:
        assert loaded[key].keys() == plain[key].keys()
        assert all(getattr(loaded[key], x) is loaded[key][x] for x in plain[key] if isinstance(x, str))


def test_a_part_that_was_frozen_by_replacing_train_still_loads():
    model = nn.Sequential(nn.Dropout())
    model[0].train = config
    with pytest.warns(MigrationWarning, match=r"train\(\)"):
        assert not torch_load(io.BytesIO(saved(model))).eval()[0].training


# Optimizers and schedulers.


def advance(model, optimizer, scheduler=None, steps=3):
    def loss():
        optimizer.zero_grad()
        (value := model(torch.ones(2)).pow(2).sum()).backward()
        return value

    for _ in range(steps):
        value = loss()
        optimizer.step(*[loss] * isinstance(optimizer, optim.LBFGS))
        if scheduler:
            scheduler.step(*[value.item()] * isinstance(scheduler, schedulers.ReduceLROnPlateau))
    return [parameter.tolist() for parameter in model.parameters()], optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize(
    "name",
    "ASGD Adadelta Adagrad Adam AdamW Adamax LBFGS NAdam RAdam RMSprop Rprop SGD".split(),  # noqa: SIM905
)
def test_an_optimizer_goes_on_as_if_it_had_not_been_saved(name):
    model = nn.Linear(2, 2)
    advance(model, optimizer := getattr(optim, name)(model.parameters(), lr=0.01))
    loaded_optimizer, loaded = exact([optimizer, model])
    assert advance(loaded, loaded_optimizer) == advance(model, optimizer)


@pytest.mark.filterwarnings("ignore:.*optimizer.step")
@pytest.mark.parametrize(
    "make",
    [
        lambda x: schedulers.MultiStepLR(x, [2, 4]),
        lambda x: schedulers.CosineAnnealingLR(x, 9),
        lambda x: schedulers.OneCycleLR(x, 0.1, 20),
        lambda x: schedulers.CyclicLR(x, 0.01, 0.1, 2, mode="exp_range", gamma=0.9),
        lambda x: schedulers.ReduceLROnPlateau(x, "max", patience=1),
        lambda x: schedulers.SequentialLR(x, [schedulers.ConstantLR(x), schedulers.StepLR(x, 1)], [4]),
        lambda x: optim.swa_utils.SWALR(x, 0.5),
        Warmup,
    ],
)
def test_a_scheduler_goes_on_with_its_optimizer(make):
    model = nn.Linear(2, 2)
    optimizer = optim.SGD(model.parameters(), 0.01, 0.9)
    advance(model, optimizer, scheduler := make(optimizer))
    loaded = exact([scheduler, optimizer, model], Warmup)
    assert advance(*loaded[::-1]) == advance(model, optimizer, scheduler)


class As:
    """Pickles as an instance of `cls` with these fields."""

    def __init__(self, cls, **fields):
        self.cls, self.fields = cls, fields

    def __reduce_ex__(self, protocol):
        return copyreg._reconstructor, (self.cls, object, None), self.fields


def test_an_optimizer_and_a_scheduler_in_the_form_of_old_releases_go_on():
    model = nn.Linear(2, 1)
    optimizer = optim.Adam(model.parameters(), 0.01)
    advance(model, optimizer, scheduler := schedulers.MultiStepLR(optimizer, [4]))
    state = {
        key: {k: v.flatten() for k, v in entry.items()} | {"step": 3}
        for key, entry in optimizer.state.items()
    }
    group = {key: optimizer.param_groups[0][key] for key in ("params", "lr", "betas", "eps", "initial_lr")}
    old = As(optim.Adam, state=state, param_groups=[group])
    fields = {"milestones": [4], "gamma": 0.1, "base_lrs": [0.01], "last_epoch": 3}
    loaded = loose(saved([model, old, As(schedulers.MultiStepLR, optimizer=old, **fields)], legacy=True))
    assert advance(*loaded) == advance(model, optimizer, scheduler)


def test_an_authors_optimizer_steps_if_trusted_and_gives_its_state_if_not():
    model = nn.Linear(2, 2)
    advance(model, optimizer := Halving(model.parameters()))
    stand_in, trusted = loose(optimizer), exact([model, optimizer], Halving)
    assert stand_in.state_dict() == optimizer.state_dict()
    with pytest.raises(CheckpointError, match="Halving"):
        stand_in.step()
    assert advance(*trusted) == advance(model, optimizer)


# What a file cannot cause. Each of these would make the folder `made`.


class Maker:
    def __init__(self, *_):
        Path("made").mkdir()


class Calls:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def with_fields(value, **fields):
    vars(value).update(fields)
    return value


def bound():
    return with_fields(model := Net(), forward=model.export)


def duck():
    return argparse.Namespace(softmax=Maker, is_floating_point=Maker)


def hooked_in_a_cycle():
    hooks = collections.OrderedDict()
    hooks[0], hooks[1] = with_fields(Net(), _forward_pre_hooks=hooks), Maker
    return Calls(collections.deque, [hooks])


ATTEMPTS = {
    "function": lambda: Calls(os.mkdir, "made"),
    "trusted class": lambda: Calls(Maker),
    "forward": lambda: with_fields(Net(), forward=Maker),
    "method": bound,
    "hook": lambda: with_fields(Net(), _forward_pre_hooks={0: Maker}),
    "partial": lambda: with_fields(Net(), fc=functools.partial(Maker, 1)),
    "duck": lambda: with_fields(Net(), fc=functools.partial(torch.nn.functional.softmax, duck(), 0)),
    "duck made earlier": lambda: {"first": (x := duck()), 0: [with_fields(Net(), _buffers={"b": x})]},
    "factory": lambda: As(optim.SGD, state={}, param_groups=[collections.defaultdict(Maker)]),
    "child": lambda: with_fields(nn.Sequential(), _modules={"0": Maker}),
    "activation": lambda: with_fields(nn.TransformerEncoderLayer(2, 1, 2), _sa_block=Maker, activation=Maker),
    "wrapped hook": lambda: with_fields(Net(), _forward_pre_hooks={0: _WrappedHook(Maker)}),
    "compiled": lambda: with_fields(Net(), _compiled_call_impl=Maker),
    "copy": lambda: argparse.Namespace(__deepcopy__=Maker),
    "copy by entry": lambda: config(__deepcopy__=Maker),
    "copy by buffer": lambda: with_fields(Net(), _buffers={"__deepcopy__": Maker}),
    "copy of a tensor": lambda: with_fields(torch.ones(1), __deepcopy__=Maker),
    "cycle": hooked_in_a_cycle,
}


@pytest.mark.parametrize("name", ATTEMPTS)
def test_a_file_has_nothing_called(name):
    data = saved(ATTEMPTS[name]())
    for use in (lambda x: x("made"), copy.deepcopy, lambda x: x[0][0].float()("made")):
        try:
            use(loose(data, [Maker, *CLASSES]))
        except (CheckpointError, TypeError, LookupError, AttributeError, NotImplementedError):
            continue
    assert not Path("made").exists()


def test_a_trusted_class_is_a_value_only_where_torch_does_not_get_it():
    loaded = exact([argparse.Namespace(cls=Net), collections.defaultdict(History), Net()], *CLASSES)
    assert (loaded[0].cls, loaded[1].default_factory) == (Net, History)
    with pytest.warns(MigrationWarning, match="the class Settings: kind"):
        torch_load(io.BytesIO(saved(with_fields(Net(), kind=Settings))), classes=CLASSES)


def test_a_file_cannot_point_numpy_at_an_address():
    interface = {"data": (8, False), "shape": (4,), "typestr": "|u1", "version": 3}
    with pytest.raises(ValueError, match="__array_interface__"):
        np.asarray(loose(argparse.Namespace(__array_interface__=interface)))


def test_a_file_cannot_change_a_member_of_an_enum():
    data = b"\x80\x02cm\nMode\nK\x01\x85R}X\x07\0\0\0_value_K\x02sb."
    assert loose(data, [Net.Mode]) is Net.Mode.FAST
    assert Net.Mode.FAST.value == 1


def test_keys_that_would_take_for_ever_to_hash_are_refused():
    doubled = b"\x80\x02}K\0" + b"2\x86" * 40 + b"Ns."
    with pytest.raises(ckptcompat.UnreadableError, match="limit"):
        loose(doubled)

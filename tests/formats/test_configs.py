"""Configs and Enums become their values. The stand-ins pickle as the classes of the real libraries do."""

import decimal
import enum
import pickle
import sys
import types

import pytest
import torch
from torch import nn

import ckptcompat

from tests.support.helpers import assert_same, grades, migrated, quietly, saved
from tests.support.samples import named

VALUES = {"lr": 0.1, "steps": 1000, "widths": [2, 3]}


@pytest.fixture
def make(monkeypatch):
    """Makes an object that pickles under a library's name, with these parts."""

    def reduce(self, _):
        return type(self), self.arguments, self.state, None, iter(self.entries.items())

    def make(name, state=None, entries=(), arguments=()):
        module, _, cls = name.rpartition(".")
        parts = module.split(".")
        for package in (".".join(parts[: n + 1]) for n in range(len(parts))):
            if not hasattr(sys.modules.get(package), "is_stand_in"):
                monkeypatch.setitem(sys.modules, package, types.ModuleType(package))
                sys.modules[package].is_stand_in = True
        kind = type(cls, (), {"__module__": module, "__reduce_ex__": reduce})
        value = vars(sys.modules[module]).setdefault(cls, kind)()
        value.state, value.entries, value.arguments = state, dict(entries), arguments
        return value

    return make


def omega(make, value, parent=None):
    state = {"_metadata": make("omegaconf.base.Metadata", {"ref_type": dict}), "_parent": parent}
    if isinstance(value, dict):
        node = make("omegaconf.dictconfig.DictConfig", state)
        state["_content"] = {key: omega(make, item, node) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        kind = type(value).__name__
        node = make(f"omegaconf.{kind}config.{kind.title()}Config", state)
        state["_content"] = [omega(make, item, node) for item in value]
    else:
        node = make("omegaconf.nodes.AnyNode", state | {"_val": value})
    return node


def test_omegaconf_becomes_its_values_and_interpolations_are_named(make):
    values = VALUES | {"net": {"size": (1, 2), "none": None, "empty": {}, "rate": "${lr}", 1: "???"}}
    config = omega(make, values)
    result, report = migrated(saved({"part": config.state["_content"]["net"], "cfg": config}))
    assert_same(result, {"part": values["net"], "cfg": values})
    assert grades(report) == {("read/plain-value", "lossy")}
    assert "part.rate" in named(report, "read/plain-value")


@pytest.mark.parametrize("content", [None, "???", "${other}"])
def test_an_omegaconf_container_may_stand_for_a_single_value(make, content):
    config = omega(make, {"net": {}})
    config.state["_content"]["net"].state["_content"] = content
    assert migrated(saved(config))[0] == {"net": content}


def test_the_config_around_a_saved_part_is_named_with_its_tensors(make):
    config = omega(make, {"mean": torch.ones(2), "net": {"width": 2}})
    result, report = migrated(saved({"part": config.state["_content"]["net"]}))
    assert result == {"part": {"width": 2}}
    assert {key.rpartition(".")[2] for key in named(report, "read/left-out")} == {"part", "_val"}


def addict(make, name):
    value = make(name, None, VALUES, tuple(VALUES.items()))
    value.state = value
    return value


def references(make):
    name = "ml_collections.config_dict.config_dict"
    fields = {key: make(f"{name}.FieldReference", {"_value": v, "_ops": []}) for key, v in VALUES.items()}
    return make(f"{name}.ConfigDict", {"_fields": fields, "_locked": True})


def mmengine(make):
    content = make("mmengine.config.config.ConfigDict", arguments=(VALUES,))
    return make("mmengine.config.config.Config", (content, None, "", {}, True, set()))


def box(make):
    widths = make("box.box_list.BoxList", {"box_options": {}, "items": [2, 3]})
    return make("box.box.Box", {"_box_config": {"box_class": dict}}, VALUES | {"widths": widths})


LAYOUTS = {
    "yacs": lambda make: make("detectron2.config.CfgNode", {"__immutable__": True}, VALUES),
    "easydict": lambda make: make("easydict.EasyDict", VALUES, VALUES),
    "munch": lambda make: make("munch.DefaultMunch", (None, VALUES), VALUES),
    "addict": lambda make: addict(make, "addict.addict.Dict"),
    "addict's subclass": lambda make: addict(make, "mine.Settings"),
    "lightning": lambda make: make("pytorch_lightning.utilities.parsing.AttributeDict", None, VALUES),
    "transformers": lambda make: make("transformers.training_args.TrainingArguments", VALUES),
    "ml_collections": references,
    "mmengine": mmengine,
    "box": box,
}


@pytest.mark.parametrize("library", LAYOUTS)
def test_an_attribute_dict_becomes_its_values(make, library):
    result, report = migrated(saved({"cfg": LAYOUTS[library](make)}))
    assert_same(result, {"cfg": VALUES})
    assert grades(report) == {("read/plain-value", "lossy")}


def test_an_attribute_of_the_authors_own_is_kept(make):
    config = make("yacs.config.CfgNode", {"__immutable__": True, "note": "mine"}, VALUES)
    assert migrated(saved(config))[0].items() >= (VALUES | {"note": "mine"}).items()


class Phase(enum.Enum):
    WARM = 1
    MAIN = "main"
    BOTH = (1, 0.5)

    def __reduce_ex__(self, _):  # Some releases of Python save the name instead.
        return type(self), (self.value,)


def test_an_enum_becomes_its_value_also_as_a_key(make):
    known = make("transformers.trainer_utils.IntervalStrategy", arguments=("steps",))
    result, report = migrated(saved({"all": [*Phase, known], Phase.MAIN: 0}))
    assert_same(result, {"all": [1, "main", (1, 0.5), "steps"], "main": 0})
    assert grades(report) == {("read/plain-value", "lossy")}


def test_a_call_that_is_no_enum_keeps_its_name_and_arguments(make):
    calls = [
        decimal.Decimal("1.5"),
        make("mine.StopError", arguments=("why",)),
        make("mine.build", arguments=("small",)),
        make("mine.Size", arguments=(1, 2)),
        make("mine.Lazy", arguments=(True,)),
    ]
    assert all(set(call) == {"__call__", "__args__"} for call in migrated(pickle.dumps(calls))[0])


class Phased(nn.Linear):
    phase = Phase.MAIN

    def get_extra_state(self):
        return {"phase": self.phase}

    def set_extra_state(self, state):
        self.phase = state["phase"]


class Rate:
    def __init__(self, value):
        self.value = value

    def __reduce__(self):
        return Rate, (self.value,)


@pytest.mark.parametrize("path", ["old.pth", "new.pth"])
def test_a_wrong_guess_never_replaces_a_live_object(path):
    old, new = Phased(2, 2), Phased(2, 2)
    old.phase, new.phase = Rate(0.5), (live := Rate(1.0))
    torch.save(old.state_dict(), "old.pth")
    migrated("old.pth")
    report = quietly(ckptcompat.load_state_dict, new, path)
    assert new.phase is live
    assert any("kept the live value" in change.message for change in report.changes)


@pytest.mark.parametrize("phase", Phase)
@pytest.mark.parametrize("path", ["old.pth", "new.pth"])
def test_a_live_layer_gets_the_member_again_even_from_a_migrated_file(phase, path):
    old, new = Phased(2, 2), Phased(2, 2)
    old.phase = phase
    torch.save(old.state_dict(), "old.pth")
    migrated("old.pth")
    quietly(ckptcompat.load_state_dict, new, path)
    assert new.phase is phase

"""How a classifier is matched, against a small stand-in for torchvision."""

import importlib.machinery
import sys
import types
from collections import OrderedDict
from functools import partial

import pytest
import torch
from torch import nn

import ckptcompat
from ckptcompat.models.sources.auto import blueprint_of
from ckptcompat.models.sources.blueprint import Saved

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.linspace(-1, 1, 24).view(2, 3, 2, 2)


def resnet(depth, act=nn.ReLU, num_classes=1000):
    def block():
        layers = {"conv1": nn.Conv2d(4, 4, 1), "bn1": nn.BatchNorm2d(4), "act": act()}
        return nn.Sequential(OrderedDict(layers))

    stages = {f"layer{n}": nn.Sequential(*(block() for _ in range(depth))) for n in (1, 2, 3, 4)}
    layers = {"conv1": nn.Conv2d(3, 4, 2), **stages, "flat": nn.Flatten(), "fc": nn.Linear(4, num_classes)}
    return nn.Sequential(OrderedDict(layers)).eval()


MODELS = {f"resnet{depth}": partial(resnet, depth) for depth in (2, 3, 4, 5, 6)}
MODELS["resnext3"] = partial(resnet, 3, nn.Tanh)
SIZES = {name: sum(p.numel() for p in build().parameters()) for name, build in MODELS.items()}


@pytest.fixture(autouse=True)
def built(monkeypatch):
    """The names of the models that were built."""
    names, package, models = [], types.ModuleType("torchvision"), types.ModuleType("torchvision.models")
    package.__spec__ = importlib.machinery.ModuleSpec("torchvision", None)
    models.list_models = lambda module: [*MODELS, "vgg11"]
    models.get_model = lambda name, **arguments: names.append(name) or MODELS[name](**arguments)
    models.get_model_weights = lambda name: [types.SimpleNamespace(meta={"num_params": SIZES[name]})]
    monkeypatch.setitem(sys.modules, "torchvision", package)
    monkeypatch.setitem(sys.modules, "torchvision.models", models)
    return names


def refusal(saved, **options):
    torch.save(saved, "old.pth")
    with pytest.raises(ckptcompat.UsageError) as caught:
        ckptcompat.load_model("old.pth", **options)
    return str(caught.value)


@pytest.mark.parametrize(
    "saved",
    [
        lambda model: model.state_dict(),
        lambda model: {"epoch": 3, "state_dict": nn.DataParallel(model).state_dict()},
        lambda model: {"state_dict": nn.ModuleDict({"model": model}).state_dict(), "arch": "ResNet-5"},
        lambda model: {key: value for key, value in model.state_dict().items() if "tracked" not in key},
    ],
)
def test_the_model_and_its_classes_are_read_from_the_weights(saved, built):
    torch.save(saved(old := resnet(5, num_classes=7)), "old.pth")
    assert torch.equal(ckptcompat.load_model("old.pth")(X), old(X))
    assert set(built) == {"resnet5"}


def test_it_is_assumed_and_lists_the_other_candidates():
    blueprint = blueprint_of(Saved(resnet(3, num_classes=7).state_dict()), {})
    (change,) = blueprint.changes
    assert change.grade == "assumed"
    assert "resnext3 would fit as well" in change.message
    assert 'model="torchvision.models:resnet3", model_args={"num_classes": 7}' in change.hint
    assert blueprint.recipe == ("torchvision.models:resnet3", {"num_classes": 7})


def test_a_saved_architecture_decides_or_contradicts():
    torch.save({"arch": "resnext3", "net": (old := resnet(3, nn.Tanh)).state_dict()}, "old.pth")
    assert torch.equal(ckptcompat.load_model("old.pth")(X), old(X))
    assert "its arch is 'resnetblur3'" in refusal({"arch": "resnetblur3", "net": old.state_dict()})
    (change,) = blueprint_of(Saved({"arch": "vgg11", "net": old.state_dict()}), {}).changes
    assert "although arch says 'vgg11'" in change.message


def test_model_args_override():
    torch.save((old := resnet(4, nn.ELU)).state_dict(), "old.pth")
    assert torch.equal(ckptcompat.load_model("old.pth", model_args={"act": nn.ELU})(X), old(X))
    assert "unexpected keyword argument 'depht'" in refusal(old.state_dict(), model_args={"depht": 1})


@pytest.mark.parametrize(
    ("name", "layer", "words"),
    [
        ("fc", nn.Identity(), "resnet4 with no fc"),
        ("fc", nn.Sequential(nn.Dropout(), nn.Linear(4, 2)), "resnet4 with a head of its own in fc.1"),
        ("conv1", nn.Conv2d(1, 4, 2), "close to those of torchvision's resnet4, but the shape differs"),
        ("projector", nn.Linear(2, 2), "the model also has projector.weight"),
    ],
)
def test_a_model_that_was_changed_is_not_guessed(name, layer, words):
    setattr(old := resnet(4), name, layer)
    assert words in refusal(old.state_dict())


def test_select_chooses_among_several():
    saved = {"student": resnet(2).state_dict(), "teacher": (old := resnet(4)).state_dict()}
    assert 'select="student" or select="teacher"' in refusal(saved)
    assert torch.equal(ckptcompat.load_model("old.pth", select="teacher")(X), old(X))


def test_inspect_names_it():
    torch.save({"net": nn.ModuleDict({"model": resnet(2, num_classes=7)}).state_dict()}, "old.pth")
    (found,) = ckptcompat.inspect("old.pth").to_dict()["recognised"]
    expected = {"path": "net", "prefix": "model", "model": "torchvision.models:resnet2"}
    assert found.items() >= expected.items()
    assert found["model_args"] == {"num_classes": 7}


@pytest.mark.parametrize(
    ("absent", "words"), [("torchvision", "not installed"), ("torchvision.models", "raised")]
)
def test_without_a_working_torchvision_the_look_is_still_told(absent, words, monkeypatch):
    monkeypatch.setitem(sys.modules, absent, None)
    assert words in refusal(resnet(2).state_dict())
    (found,) = ckptcompat.inspect("old.pth").recognised
    assert found.model is None
    assert "resnet of torchvision" in found.note


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        ({"arch": "unet_small", "net": nn.Linear(1, 1).state_dict()}, "its arch is 'unet_small'"),
        ({"base_model.model.q.lora_A.weight": torch.ones(1, 2)}, "adapter_config.json"),
        ({"model.embed_tokens.weight": torch.ones(1, 2)}, "a transformers model"),
        ({"epoch": 3}, "no model and no state dict"),
    ],
)
def test_the_last_refusal_uses_what_the_file_shows(saved, words):
    assert words in refusal(saved)

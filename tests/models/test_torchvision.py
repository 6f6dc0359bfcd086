"""The installed torchvision judges what is recognised."""

import argparse
import re
from collections import OrderedDict

import pytest
import safetensors.torch
import torch
from torch import nn

import ckptcompat
from ckptcompat.models.sources.auto import blueprint_of
from ckptcompat.models.sources.blueprint import Saved
from ckptcompat.models.sources.torchvision.registry import Registry

torchvision = pytest.importorskip("torchvision", reason="needs torchvision")
models = torchvision.models
pytestmark = pytest.mark.filterwarnings("ignore")


def computes_as(old, source="old.pth", size=64, **options):
    x = torch.randn(2, 3, size, size)
    return torch.equal(ckptcompat.load_model(source, **options).eval()(x), old.eval()(x))


def renamed(model, rename):
    return OrderedDict((rename(key), value) for key, value in model.state_dict().items())


def refusal(state, **model_args):
    with pytest.raises(ckptcompat.UsageError) as caught:
        blueprint_of(Saved(state), model_args)
    return str(caught.value)


def test_every_classifier_is_recognised():
    registry = Registry()
    for name in models.list_models(models):
        state = registry.outline(name, {"num_classes": 7}, {}).state_dict()
        spec, arguments = blueprint_of(Saved(state), {}).recipe
        assert (spec, arguments["num_classes"]) == (f"torchvision.models:{name}", 7)


def test_a_densenet_with_its_first_names_and_no_counters():
    old = models.densenet121(num_classes=3)
    state = renamed(old, lambda key: re.sub(r"(denselayer\d+\.(norm|conv))", r"\1.", key))
    torch.save({key: value for key, value in state.items() if "tracked" not in key}, "old.pth")
    assert computes_as(old)


def test_features_that_were_wrapped_alone():
    old = models.squeezenet1_0(num_classes=3)
    torch.save(renamed(old, lambda key: key.replace("features.", "features.module.")), "old.pth")
    assert computes_as(old)


def test_a_vit_with_its_first_names_and_another_image_size():
    old = models.vit_b_32(num_classes=3, image_size=64, representation_size=8)
    nn.init.normal_(old.heads.head.weight)
    state = renamed(old, lambda key: key.replace("mlp.0", "mlp.linear_1").replace("mlp.3", "mlp.linear_2"))
    torch.save(state, "old.pth")
    assert computes_as(old)


def test_an_mnasnet_with_its_first_stem():
    old = models.mnasnet0_5(num_classes=3)
    versions = OrderedDict()
    versions._metadata = {"": {"version": 1}}
    old.load_state_dict(versions, strict=False)
    torch.save(old.state_dict(), "old.pth")
    assert old.layers[0].out_channels == 32
    assert computes_as(old)


def test_an_mnasnet_without_versions():
    old = models.mnasnet0_5(num_classes=3)
    safetensors.torch.save_file(old.state_dict(), "old.safetensors")
    assert computes_as(old, "old.safetensors")


@pytest.mark.parametrize("aux_logits", [False, True])
def test_a_googlenet_whose_last_layer_alone_was_replaced(aux_logits):
    old = models.googlenet(aux_logits=aux_logits, transform_input=True, init_weights=False)
    old.fc = nn.Linear(1024, 3)
    torch.save({"net": old.state_dict(), "args": argparse.Namespace(transform_input=True)}, "old.pth")
    assert computes_as(old)


def test_an_argument_that_weights_cannot_show_is_named_and_can_be_given():
    dilation = {"replace_stride_with_dilation": [False, True, True]}
    torch.save((old := models.resnet50(**dilation)).state_dict(), "old.pth")
    assert "replace_stride_with_dilation" in ckptcompat.inspect("old.pth").recognised[0].note
    assert computes_as(old, model_args=dilation)
    assert not computes_as(old)


def test_a_width_that_torchvision_does_not_publish_can_be_given():
    torch.save((old := models.mobilenet_v2(width_mult=0.5)).state_dict(), "old.pth")
    assert "mobilenet_v2" in refusal("old.pth")
    assert computes_as(old, model_args={"width_mult": 0.5})


def test_a_classifier_of_the_authors_is_not_guessed():
    old = Registry().outline("vgg16", {}, {})
    old.classifier = nn.Sequential(OrderedDict(fc1=nn.Linear(25088, 4), fc2=nn.Linear(4, 2)))
    assert "vgg16 with a head of its own in classifier.fc1" in refusal(old.state_dict())


def test_a_pickled_model_gets_torchvisions_classes():
    torch.save(old := models.resnet18(num_classes=3, norm_layer=torchvision.ops.FrozenBatchNorm2d), "old.pth")
    assert computes_as(old)


def test_a_pickled_model_gets_timms_classes():
    timm = pytest.importorskip("timm", reason="needs timm")
    for name in ("test_vit", "test_efficientnet", "test_convnext", "test_resnet"):
        torch.save(old := timm.create_model(name), "old.pth")
        assert computes_as(old, size=160)

"""The classes and settings that a pickled model records are compared with the target's."""

import io
from collections import OrderedDict
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations

import ckptcompat

from tests.support.helpers import saved
from tests.support.samples import named
from tests.support.verifying import verified

pytestmark = pytest.mark.filterwarnings("ignore::ckptcompat.MigrationWarning", "ignore::FutureWarning")


class Own(nn.Module):
    def __init__(self, **settings):
        super().__init__()
        for name, value in settings.items():
            setattr(self, name, value)


class Renamed(nn.Linear):
    pass


def without(layer, name):
    delattr(layer, name)
    return layer


def conv(**settings):
    return nn.Conv2d(1, 1, 3, **settings)


def block(**settings):
    return nn.TransformerEncoderLayer(4, **{"nhead": 2, "dim_feedforward": 4} | settings)


def chain(names):
    return nn.Sequential(OrderedDict((name, nn.Linear(1, 1)) for name in names))


def flagged(old, new, **options):
    return named(ckptcompat.load_state_dict(new, io.BytesIO(saved(old)), **options), "load/setting")


ALIKE = {
    "int and tuple": lambda: (nn.MaxPool2d(2), nn.MaxPool2d((2, 2), stride=[2, 2])),
    "same padding": lambda: (conv(padding=2, dilation=2), conv(padding="same", dilation=2)),
    "inplace and mode": lambda: (nn.ReLU(inplace=True), nn.ReLU().eval()),
    "added since": lambda: (without(conv(), "padding_mode"), conv()),
    "default spelled out": lambda: (
        nn.Upsample(None, 2, "bilinear"),
        nn.Upsample(None, 2.0, "bilinear", align_corners=False),
    ),
    "renamed by torch": lambda: (nn.UpsamplingNearest2d(scale_factor=2), nn.Upsample(scale_factor=2)),
    "synchronised": lambda: (nn.SyncBatchNorm(2), nn.BatchNorm2d(2)),
    "lazy": lambda: (conv(), nn.LazyConv2d(1, 3)),
    "parametrized": lambda: (nn.utils.weight_norm(conv()), parametrizations.weight_norm(conv())),
    "wrapped": lambda: (nn.DataParallel(nn.Tanh()), nn.Tanh()),
    "wrapped now": lambda: (conv(), nn.DataParallel(conv())),
    "subclass": lambda: (nn.Linear(1, 1), Renamed(1, 1)),
    "was a subclass": lambda: (Renamed(1, 1), nn.Linear(1, 1)),
    "function and layer": lambda: (block(activation=functional.gelu), block(activation=nn.GELU())),
    "layer and function": lambda: (Own(act=nn.LeakyReLU()), Own(act=functional.leaky_relu)),
    "dropout and none": lambda: (Own(drop=nn.Dropout()), Own(drop=None)),
    "size of a cache": lambda: (Own(cached=128), Own(cached=None)),
    "sets": lambda: (Own(taps={8, 0, 16}), Own(taps=frozenset([16, 8, 0]))),
    "of the run": lambda: (
        Own(device="cuda", where="/a/b", losses=[1.0], act=torch.relu),
        Own(device="cpu", where="/c", losses=[], act=functional.relu),
    ),
}
DIFFERENT = {
    "stride": lambda: (conv(stride=2), conv(), "1.stride", "fail"),
    "padding": lambda: (conv(padding=(1, 0)), conv(padding=1), "1.padding", "fail"),
    "eps": lambda: (nn.BatchNorm2d(1, eps=1e-3), nn.BatchNorm2d(1), "1.eps", "fail"),
    "class": lambda: (nn.Tanh(), nn.Sigmoid(), "1", "fail"),
    "bounds": lambda: (nn.ReLU6(), nn.Hardtanh(0, 1), "1.max_val", "fail"),
    "under a norm": lambda: (conv(dilation=2), parametrizations.weight_norm(conv()), "1.dilation", "fail"),
    "heads": lambda: (block(nhead=4), block(), "1.self_attn.num_heads", "fail"),
    "torch's function": lambda: (block(activation="gelu"), block(), "1.activation", "fail"),
    "dropout": lambda: (nn.Dropout(0.1), nn.Dropout(0.5), "1.p", "warn"),
    "no dropout": lambda: (nn.Dropout(0.1), nn.Identity(), "1", "warn"),
    "momentum": lambda: (nn.BatchNorm2d(1, momentum=0.5), nn.BatchNorm2d(1), "1.momentum", "warn"),
    "axis from the end": lambda: (nn.Softmax(1), nn.Softmax(-1), "1.dim", "warn"),
    "author's function": lambda: (Own(act=functional.relu), Own(act=functional.gelu), "1.act", "warn"),
    "author's number": lambda: (Own(scale=2.0), Own(scale=1), "1.scale", "warn"),
    "author's list": lambda: (Own(_std=[0.5] * 99), Own(_std=torch.ones(99)), "1._std", "warn"),
    "layer to function": lambda: (Own(act=nn.ReLU()), Own(act=functional.gelu), "1.act", "warn"),
    "layer to none": lambda: (Own(act=nn.ReLU()), Own(act=None), "1.act", "warn"),
    "none to layer": lambda: (Own(act=None), Own(act=nn.ReLU()), "1.act", "warn"),
    "partial": lambda: (
        *(Own(f=partial(functional.elu, alpha=x)) for x in (1, 2)),
        "1.f.keywords.alpha",
        "warn",
    ),
    "none to number": lambda: (Own(scale=None), Own(scale=2), "1.scale", "warn"),
    "number to none": lambda: (Own(scale=0.5), Own(scale=None), "1.scale", "warn"),
    "function to partial": lambda: (
        Own(f=torch.relu),
        Own(f=partial(functional.elu, alpha=2)),
        "1.f",
        "warn",
    ),
    "partial to function": lambda: (
        Own(f=partial(functional.elu, alpha=2)),
        Own(f=torch.relu),
        "1.f",
        "warn",
    ),
    "longer list": lambda: (*(nn.ModuleList([nn.Tanh()] * n) for n in (1, 2)), "1", "warn"),
    "plain list": lambda: (Own(acts=[nn.Tanh()]), Own(acts=[nn.Sigmoid()]), "1.acts.0", "warn"),
    "slice": lambda: (Own(part=slice(0, 2)), Own(part=slice(1, 3)), "1.part", "warn"),
    "set": lambda: (Own(taps={1, 2}), Own(taps={1, 3}), "1.taps", "warn"),
    "order of like layers": lambda: (chain("ab"), chain("ba"), "1", "warn"),
    "author's class": lambda: (Own(), nn.SiLU(), "1", "warn"),
}


@pytest.mark.parametrize("name", ALIKE)
def test_another_spelling_is_no_difference(name):
    assert not flagged(*(nn.Sequential(nn.Linear(1, 1), layer) for layer in ALIKE[name]()))


@pytest.mark.slow
@pytest.mark.parametrize("name", DIFFERENT)
def test_only_what_changes_the_output_of_torchs_layers_fails(name):
    *layers, place, severity = DIFFERENT[name]()
    old, new = (nn.Sequential(nn.Linear(1, 1), layer) for layer in layers)
    assert flagged(old, new) == {place}
    torch.save(old, "old.pth")
    report = verified(lambda: nn.Sequential(nn.Linear(1, 1), DIFFERENT[name]()[1]), "old.pth")
    about_the_file = [f for f in report.findings if f.check in ("weights", "settings")]
    assert [(f.names, f.severity) for f in about_the_file] == [((place,), severity)]


def test_a_renumbered_sequential_is_compared_by_the_order_of_its_layers():
    def new(*last):
        return nn.Sequential(nn.Linear(1, 1), nn.Dropout(), nn.LeakyReLU(0.2), nn.Linear(1, 1), *last)

    old = nn.Sequential(nn.Linear(1, 1), nn.LeakyReLU(0.2), nn.Linear(1, 1), nn.Tanh())
    assert not flagged(old, new(nn.Tanh()), rename=["2=3"])
    assert flagged(old, new(), rename=["2=3"]) == {""}
    old[1].negative_slope = 0.1
    assert flagged(old, new(nn.Tanh()), rename=["2=3"]) == {"2.negative_slope"}


def test_a_load_warns_with_both_values():
    with pytest.warns(ckptcompat.MigrationWarning, match=r"stride is \(2, 2\) in the file and \(1, 1\)"):
        flagged(conv(stride=2), conv())

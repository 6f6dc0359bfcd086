"""A pickled model is its own blueprint. The model that was saved is the judge."""

import argparse
import importlib.machinery
import sys
import types
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import ckptcompat
from ckptcompat.models.sources.auto import blueprint_of
from ckptcompat.models.sources.blueprint import Saved

from tests.support.helpers import FIXTURES

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.linspace(-1, 1, 8).view(2, 4)
SCRIPT = """
from torch import nn
class Block(nn.Linear):
    def forward(self, x): return super().forward(x).sin()
class Net(nn.Sequential):
    def forward(self, x): return self.finish(super().forward(x))
    def finish(self, x): return self.act(x)
def swish(x): return x * x.sigmoid()
"""


def small():
    return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.LeakyReLU(0.3)).eval()


def refusal(source="old.pth", **options):
    with pytest.raises(ckptcompat.UsageError) as caught:
        ckptcompat.load_model(source, **options)
    return str(caught.value)


@pytest.fixture
def script(monkeypatch):
    """The module of a training script, whose file must never be run whole."""
    Path("trainer.py").write_text(SCRIPT + "open('ran', 'w')")
    monkeypatch.setitem(sys.modules, "trainer", module := types.ModuleType("trainer"))
    module.__spec__ = importlib.machinery.ModuleSpec("trainer", None)
    exec(SCRIPT, vars(module))
    module.net = module.Net(module.Block(4, 2))
    module.net.act = torch.tanh
    return module


@pytest.mark.parametrize(
    "saved",
    [
        lambda model: model,
        nn.DataParallel,
        lambda model: {"model": nn.DataParallel(model), "epoch": 3},
        lambda model: {"run": argparse.Namespace(net=model), "loss": nn.CrossEntropyLoss(torch.ones(3))},
        lambda model: [model, {"mean": torch.ones(7)}],
    ],
)
def test_it_is_found_wherever_it_lies(saved):
    torch.save(saved(old := small()), "old.pth")
    new = ckptcompat.load_model("old.pth")
    assert type(new) is nn.Sequential
    assert torch.equal(new(X), old(X))


def test_select_chooses_among_several():
    saved = {"model": small(), "ema": small(), "state_dict": nn.Sequential(nn.Linear(1, 1)).state_dict()}
    torch.save(saved, "old.pth")
    assert 'select="model" or select="ema" or select="state_dict"' in refusal()
    assert torch.equal(ckptcompat.load_model("old.pth", select="ema")(X), saved["ema"](X))
    assert "does not say how its model is built" in refusal(select="state_dict")


def test_it_builds_the_model_for_the_state_dict_beside_it():
    torch.save({"model": small(), "state_dict": (best := small()).state_dict()}, "old.pth")
    assert torch.equal(ckptcompat.load_model("old.pth", select="state_dict")(X), best(X))


def test_each_build_is_a_model_of_its_own():
    torch.save(old := nn.utils.weight_norm(nn.Linear(4, 2)), "old.pth")
    build = blueprint_of(Saved("old.pth"), {}).build
    for _ in range(3):
        new = build()
        assert torch.equal(new(X), old(X))
        new.weight_v.data.normal_()


def test_the_classes_that_it_needs_are_named_and_the_advice_works(script):
    torch.save(script.net, "old.pth")
    assert 'classes=["trainer.py:Net", "trainer.py:Block"]' in refusal()
    assert 'classes=["trainer.py:Block"]' in refusal(classes=script.Net)
    renamed = type("Renamed", (script.Block,), {})
    for classes in (
        ["trainer.py:Net", "trainer.py:Block"],
        {"Net": "trainer.py:Net", "trainer.Block": renamed},
    ):
        assert torch.equal(ckptcompat.load_model("old.pth", classes=classes)(X), script.net(X))
    assert not Path("ran").exists()


def test_a_function_is_refused_only_where_the_model_would_call_it(script):
    classes = script.Net, script.Block
    script.net.unused = script.swish
    torch.save(script.net, "unused.pth")
    assert torch.equal(ckptcompat.load_model("unused.pth", classes=classes)(X), script.net(X))
    script.net.act = script.swish
    torch.save(script.net, "called.pth")
    (hooked := small()).register_forward_hook(script.swish)
    torch.save(hooked, "hooked.pth")
    for file in ("called.pth", "hooked.pth"):
        assert "A file cannot supply trainer.swish" in refusal(file, classes=classes)


def test_bad_options_are_refused():
    torch.save(small(), "old.pth")
    assert "is not a class" in refusal(classes=[len])
    assert "is not a class" in refusal(classes="json:loads")
    assert "no Python file" in refusal(classes="absent.py:Net")
    assert "takes no arguments" in refusal(model_args={"width": 3})


def test_torchscript_is_never_built():
    torch.jit.trace(small(), X).save("old.pth")
    assert "torch.jit.load" in refusal()


def test_a_model_of_transformers_gets_its_classes_and_chooses_no_kernel():
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    old, ids = (
        transformers.BertModel(transformers.BertConfig(**sizes, vocab_size=9)).eval(),
        torch.eye(3).long(),
    )
    torch.save(old, "old.pth")
    assert torch.equal(ckptcompat.load_model("old.pth")(ids)[0], old(ids)[0])
    old.config._attn_implementation_internal = "someone/kernel"
    torch.save(old, "old.pth")
    assert "a file chooses no code" in refusal()


@pytest.mark.slow
def test_an_old_releases_model_is_verified_alone():
    with zipfile.ZipFile(FIXTURES / "layers/1.0.0.zip") as archive:
        Path("old.pth").write_bytes(archive.read("BatchNorm2d.pth"))
    report = ckptcompat.verify("auto", "old.pth", inputs="4x4x5x5")
    passed = {check.name for check in report.checks if check.status == "passed"}
    assert {"weights", "forward", "backward", "replicas"} <= passed


def test_nothing_is_reported_as_lost_of_a_model_that_is_whole():
    torch.save(small(), "old.pth")
    ckptcompat.load_model("old.pth", on_report=(reports := []).append)
    assert {change.grade for change in reports[0].changes} <= {"exact"}


def test_a_pickled_llama_runs_although_it_holds_objects_of_kernels():
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=9)).eval()
    torch.save(model, "old.pth")
    tokens = torch.tensor([[3, 7, 2]])
    assert torch.equal(ckptcompat.load_model("old.pth")(tokens).logits, model(tokens).logits)

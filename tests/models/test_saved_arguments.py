"""A constructor's arguments come from the checkpoint, and its file may lie in a package."""

import argparse
import json
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import save_file
from torch import nn

import ckptcompat
from ckptcompat.core.options.declaration import spelled_by
from ckptcompat.core.options.flags import as_flags
from ckptcompat.core.options.groups import ModelOptions
from ckptcompat.models.sources.blueprint import Saved
from ckptcompat.models.sources.builder import Builder
from ckptcompat.verification.builders import builder_of
from ckptcompat.verification.call import VerifyCall

from tests.support.verifying import check, summary

WEIGHTS = nn.Linear(6, 2).state_dict()
SIZES = {"width": 6, "classes": 2}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        if str(tmp_path) in str(getattr(sys.modules[name], "__spec__", "")):
            del sys.modules[name]


class Net(nn.Linear):
    def __init__(self, width, classes, activation="relu"):
        super().__init__(width, classes)
        self.width, self.classes = width, classes


@dataclass
class Config:
    width: int
    classes: int = 9


def from_dataclass(settings: Config):
    assert type(settings) is Config
    return Net(settings.width, settings.classes)


def built(factory, saved, **model_args):
    if not isinstance(saved, str):
        torch.save(saved, saved := "old.pth")
    builder = Builder(factory, model_args, Saved(saved))
    return builder(), builder


def write(**files):
    for name, text in files.items():
        path = Path(name.replace("__", "/").replace("INIT", "__init__") + ".py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


@pytest.mark.parametrize(
    ("saved", "place"),
    [
        ({"args": argparse.Namespace(**SIZES, lr=0.1), "net": WEIGHTS}, "args"),
        ({"hyper_parameters": SIZES, "state_dict": WEIGHTS}, "hyper_parameters"),
        ({"cfg": OmegaConf.create({"model": SIZES, "data": {"width": 224}}), "net": WEIGHTS}, "cfg.model"),
        ({**SIZES, "net": WEIGHTS}, "the file"),
        (nn.DataParallel(Net(6, 2)), "the pickled model"),
        ({"other": nn.Linear(1, 1), "net": Net(6, 2)}, "the pickled net"),
    ],
)
def test_required_arguments_are_filled_by_name(saved, place):
    model, builder = built(Net, saved)
    assert model.weight.shape == builder().weight.shape == (2, 6)
    assert (builder.account, builder.findings) == (f"built with width=6, classes=2 from {place}", [])


def test_they_may_be_annotations_or_lie_beside_the_weights():
    save_file(WEIGHTS, "old.safetensors", {"width": "6"})
    Path("config.json").write_text(json.dumps({"classes": 2}), encoding="utf-8-sig")
    assert built(Net, "old.safetensors")[0].weight.shape == (2, 6)


@pytest.mark.parametrize(
    "factory",
    [
        lambda args: Net(args.width, vars(args)["classes"]),
        lambda config: Net(**config),
        lambda h: Net(h["width"], h.get("classes")),
        from_dataclass,
    ],
)
def test_a_set_of_settings_is_given_whole(factory):
    # As nanoGPT saves them: the table of the parameter's own name is that of the run.
    model, builder = built(factory, {"config": {"batch": 8}, "model_args": SIZES, "model": WEIGHTS})
    assert model.weight.shape == (2, 6)
    assert builder.account.endswith("from model_args")


def test_an_option_supplies_a_setting_that_the_set_lacks():
    saved, factory = {"args": {"width": 6}, "net": WEIGHTS}, lambda args: Net(args.width, args.classes)
    with pytest.raises(ckptcompat.UsageError) as caught:
        built(factory, saved)
    assert 'model_args={"classes": ...}' in caught.value.next_step
    assert built(factory, saved, classes=2)[0].weight.shape == (2, 6)


@pytest.mark.parametrize("value", ["gelu", "None", "1", 0.123456789, [1, "a b"], True])
def test_another_saved_value_is_a_warning_whose_advice_can_be_pasted(value):
    saved = {"args": {**SIZES, "activation": value}, "net": WEIGHTS}
    with spelled_by(as_flags):
        (finding,) = built(Net, saved)[1].findings
    assert (finding.kind, finding.names, finding.severity) == ("saved-argument", ("activation",), "warn")
    word = shlex.split(finding.fix.partition("--model-arg ")[2].removesuffix("."))
    model_args = ModelOptions.declared()["model_args"].from_command_line(word)
    assert model_args == {"activation": value}
    assert built(Net, saved, **model_args)[1].findings == []


def test_a_given_value_wins_and_the_optimizers_settings_are_not_the_models():
    saved = {"args": SIZES, "cfg": {"optimizer": {"activation": "other"}}, "net": WEIGHTS}
    model, builder = built(Net, saved, classes=3)
    assert (model.out_features, [finding.names for finding in builder.findings]) == (3, [("classes",)])


def test_two_equally_likely_values_are_refused():
    saved = {"cfg": {"encoder": {"width": 6}, "decoder": {"width": 7}, "classes": 2}, "net": WEIGHTS}
    with pytest.raises(ckptcompat.UsageError, match=r"6 in cfg\.encoder and 7 in cfg\.decoder"):
        built(Net, saved)


def test_a_similar_name_is_shown_and_never_taken():
    with pytest.raises(ckptcompat.UsageError, match="needs classes") as caught:
        built(Net, {"args": {"width": 6, "num_classes": 2}, "net": WEIGHTS})
    assert "num_classes=2" in caught.value.next_step


@pytest.mark.parametrize(
    "text",
    ["open('ran', 'w')", "os.system", "exec", "pathlib:Path", "[os.system][0]", "ｅｘｅｃ", "-os.x"],  # noqa: RUF001
)
@pytest.mark.parametrize("factory", [lambda layer: eval(layer), lambda args: eval(str(args.layer))])
def test_saved_text_that_could_be_code_reaches_no_constructor(factory, text):
    with pytest.raises(ckptcompat.UsageError, match="may be run as code"):
        built(factory, {"args": {"layer": text}, "net": WEIGHTS})
    assert not Path("ran").exists()


@pytest.mark.parametrize("text", ["relu", "nn.ReLU", "3,4,6", "[1, 2]", "1e-3", "vit_b/16", "cuda:0", "0.5"])
def test_ordinary_text_does(text):
    seen = []
    built(lambda layer: seen.append(layer) or nn.ReLU(), {"args": {"layer": text}, "net": WEIGHTS})
    assert seen == [text]


def test_a_factory_that_passes_its_arguments_on_is_compared_too():
    class Kept(Net):
        def __init__(self, scale=1):
            super().__init__(6, 2)
            self.scale = scale

    saved, factory = {"args": {"scale": 3}, "net": WEIGHTS}, lambda **options: Kept(**options)
    assert [finding.names for finding in built(factory, saved)[1].findings] == [("scale",)]
    assert built(factory, saved, scale=3)[1].findings == []


def test_a_lightning_module_gets_its_hyperparameters_back():
    class Lit(Net):
        load_from_checkpoint = None

        def __init__(self, width=128, pretrained=False, **rest):
            super().__init__(width, rest["classes"])
            assert not pretrained

    model, builder = built(Lit, {"hyper_parameters": SIZES | {"pretrained": True}, "state_dict": WEIGHTS})
    assert (model.weight.shape, builder.findings) == ((2, 6), [])


def test_options_make_up_a_set_that_was_not_saved_and_a_misspelt_one_is_noticed():
    def factory(configs):
        return Net(configs.width, configs.classes)

    assert built(factory, WEIGHTS, **SIZES)[0].weight.shape == (2, 6)
    (finding,) = built(factory, {"args": SIZES, "net": WEIGHTS}, widths=7)[1].findings
    assert finding.names == ("widths",)


def test_load_model_takes_the_factory_that_its_refusal_names():
    torch.save({"args": SIZES | {"activation": "gelu"}, "net": WEIGHTS}, "old.pth")
    with pytest.raises(ckptcompat.UsageError, match='factory="models/net'):
        ckptcompat.load_model("old.pth")
    with pytest.warns(ckptcompat.MigrationWarning, match="gelu"):
        model = ckptcompat.load_model("old.pth", factory=Net)
    assert torch.equal(model.weight, WEIGHTS["weight"])


LAYER = "from torch.nn import Linear\n"
NET = "def net(): return Linear(6, 2)\n"


@pytest.mark.parametrize(
    ("spec", "files"),
    [
        ("pkg/net.py", {"pkg__INIT": "", "pkg__parts": LAYER, "pkg__net": "from .parts import Linear\n"}),
        ("pkg/net.py", {"pkg__parts": LAYER, "pkg__net": "from pkg.parts import Linear\n"}),
        ("pkg/pkg.py", {"pkg__parts": LAYER, "pkg__pkg": "from pkg.parts import Linear\n"}),
        ("pkg/net.py", {"pkg__INIT": "", "pkg__parts": LAYER, "pkg__net": "from parts import Linear\n"}),
        ("pkg/net.py", {"parts": LAYER, "pkg__net": "from parts import Linear\n"}),
        ("pkg/__init__.py", {"pkg__parts": LAYER, "pkg__INIT": "from .parts import Linear\n"}),
        ("src/pkg/a/net.py", {"src__pkg__parts": LAYER, "src__pkg__a__net": "from ..parts import Linear\n"}),
    ],
)
def test_a_file_is_imported_as_its_own_imports_need(spec, files):
    write(**files)
    Path(spec).write_text(Path(spec).read_text() + NET)
    before = list(sys.path)
    assert Builder(f"{spec}:net")().weight.shape == (2, 6)
    assert sys.path == before


def test_a_missing_import_is_named_with_its_line():
    write(net="import torch\nimport absent_library.part")
    with pytest.raises(ckptcompat.UsageError, match=r"absent_library', at .*net\.py:2") as caught:
        Builder("net.py:net")()
    assert caught.value.next_step.startswith("Install absent_library")


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = nn.Linear(6, 2)

    def act(self, observation):
        return self.actor(observation).tanh()

    def value(self, observation):
        return self.actor(observation).sum(1)


class Classifier(nn.Linear):
    def predict(self, x):
        return self(x).softmax(1)


@pytest.mark.parametrize(
    ("factory", "method", "expected"),
    [
        (Policy, None, Policy.act),
        (Policy, "value", Policy.value),
        (Policy, "actor", lambda model, x: model.actor(x)),
        (
            lambda: Classifier(6, 2),
            "predict",
            lambda m, x: nn.functional.linear(x, m.weight, m.bias).softmax(1),
        ),
        (lambda: Classifier(6, 2), None, nn.Linear.forward),
    ],
)
def test_a_model_is_run_by_another_method(factory, method, expected):
    model, x = builder_of(VerifyCall(factory, method=method), None)(), torch.randn(3, 6)
    assert torch.equal(model(x), expected(model, x))


def test_an_unknown_method_is_refused_with_the_choices():
    with pytest.raises(ckptcompat.UsageError, match="no method 'step'") as caught:
        builder_of(VerifyCall(Policy, method="step"), None)()
    assert "act, value" in caught.value.next_step


@pytest.mark.slow
def test_weights_alone_are_verified_with_the_arguments_of_their_input():
    write(
        pkg__parts=LAYER,
        pkg__net="from torch import nn\nfrom .parts import Linear\nclass Net(nn.Module):\n"
        "    def __init__(self, width, classes): super().__init__(); self.fc = Linear(width, classes)\n"
        "    def act(self, x): return self.fc(x)",
    )
    torch.save({"args": SIZES, "net": {f"fc.{key}": value for key, value in WEIGHTS.items()}}, "old.pth")
    report = ckptcompat.migrate(
        "old.pth", "new.safetensors", model="pkg/net.py:Net", verify=True, inputs="5x6"
    )
    assert summary(report.verification) == ("pass", set())
    assert check(report.verification, "replicas").status == "passed"
    assert report.verification.checkpoint_verdict == "pass"
    assert report.built == "built with width=6, classes=2 from args"
    assert check(report.verification, "model").detail == f"{report.built}, and run by its method act"


@pytest.mark.slow
def test_another_interpreter_gets_the_package_the_arguments_and_the_method():
    write(
        pkg__parts=LAYER,
        pkg__net="from .parts import Linear\nclass Net(Linear):\n"
        "    def __init__(self, args, classes): super().__init__(args.width, classes)\n"
        "    def act(self, x): return self(x).tanh()",
    )
    torch.save({"args": SIZES | {"data": "a.txt"}, "net": WEIGHTS}, "old.pth")
    x, python = torch.randn(3, 6), [sys.executable, "-B"]
    report = ckptcompat.record(
        "pkg/net.py:Net", "old.pth", "old.npz", inputs=[x], python=python, method="act"
    )
    assert report.built == "built with args, classes=2 from args"
    expected = nn.functional.linear(x, **WEIGHTS).tanh()
    torch.testing.assert_close(torch.from_numpy(np.load("old.npz")["output"]), expected)

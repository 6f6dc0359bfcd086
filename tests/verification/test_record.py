"""References that old releases recorded name the layer and the change, and `record` makes such references."""

import ast
import linecache
import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ckptcompat
from ckptcompat import IncompatibleError, RecordingError, UsageError, WriteError
from ckptcompat.verification import portable

from fixtures import recorded_models
from tests.support.helpers import FIXTURES, MAIN, cli, cli_json, fixture, reference, spec
from tests.support.verifying import check, summary, verified

pytestmark = pytest.mark.filterwarnings("ignore:Default grid_sample")
# Commands for `--python`, separated by semicolons.
OLD_PYTHONS = list(filter(None, os.environ.get("CKPTCOMPAT_OLD_PYTHONS", "").split(";")))


def against_recording(name, weights=None, **model_args):
    factory, stem = getattr(recorded_models, name.partition("-")[0]), f"recorded/{name}"
    return verified(factory, weights or fixture(stem), reference=reference(stem), model_args=model_args)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layer", "change"),
    [
        ("warper-1.0.0", "warp", "align_corners"),
        ("warper-1.2.0", "warp", "align_corners"),
        ("ring-1.2.0", "wrap", "padding"),
        ("zoom-1.2.0", "resize", "recompute_scale_factor"),
        ("halver-1.2.0", "shift", "rounding_mode"),
        ("filler-1.2.0", "gain", "dtype"),
    ],
)
def test_the_layer_and_the_change_are_named_and_the_fix_works(name, layer, change):
    report = against_recording(name)
    (finding,) = report.findings
    assert (report.verdict, finding.kind, finding.names[:2]) == (
        "fail",
        "reference-mismatch",
        (layer, change),
    )
    assert f"The first difference is in {layer} " in finding.message
    assert [(row.name, row.matches) for row in (*report.layers[:2], *report.layers[-2:])] == [
        ("stem", True),
        ("norm", True),
        ("head", False),
        ("", False),
    ]
    fixed = against_recording(name, fixed=True)
    assert summary(fixed) == ("pass", set())
    assert max(row.error for row in fixed.layers) < 1e-5


@pytest.mark.slow
def test_a_change_that_makes_the_model_raise_is_named():
    (finding,) = against_recording("masker-1.0.0").findings
    assert (finding.kind, "comparisons give bool" in finding.fix) == ("model-error", True)
    assert against_recording("masker-1.0.0", fixed=True).verdict == "pass"


@pytest.mark.slow
def test_the_command_line_shows_the_layers_and_the_line():
    stem = "recorded/warper-1.2.0"
    model = f"{FIXTURES / 'recorded_models.py'}:warper"
    arguments = "verify", fixture(stem), "--model", model, "--reference", reference(stem), "--devices", "cpu"
    document = cli_json(*arguments)
    file, _, line = document["findings"][0]["location"].rpartition(":")
    assert "grid_sample" in linecache.getline(file, int(line))
    assert document["layers"][0].keys() == {"name", "type", "error", "relative_error", "matches"}
    assert "differs   warp (Warp)" in cli(*arguments).stdout
    assert cli(*arguments, "--model-arg", "fixed=true").exit_code == 0


@pytest.mark.slow
@pytest.mark.parametrize(("key", "is_change_named"), [("stem.bias", False), ("head.bias", True)])
def test_a_wrong_weight_is_not_blamed_on_a_change(key, is_change_named):
    weights = torch.load(fixture("recorded/warper-1.2.0"), weights_only=False)
    weights[f"module.{key}"] += 0.01
    (finding,) = against_recording("warper-1.2.0", weights, fixed=True).findings
    assert finding.names[0] == key.partition(".")[0]
    assert "No known change" in finding.fix
    (finding,) = against_recording("warper-1.2.0", weights).findings
    assert ("align_corners" in finding.names) == is_change_named
    assert "the model matches" not in finding.message


@pytest.mark.slow
def test_a_change_is_named_without_layers_too():
    name = "0.3.1/upsample_default"
    (finding,) = verified(spec("upsampler"), fixture(name), reference=reference(name)).findings
    assert finding.names[:2] == ("resize", "align_corners")


@pytest.mark.slow
def test_a_wrong_parameter_gradient_is_caught():
    def factory():
        model = recorded_models.warper(fixed=True)
        model.head.weight.register_hook(lambda gradient: 2 * gradient)
        return model

    stem = "recorded/warper-1.2.0"
    (finding,) = verified(factory, fixture(stem), reference=reference(stem)).findings
    assert finding.names == ("parameter_grad",)
    assert "head.weight" in finding.message


@pytest.mark.slow
def test_a_relu_that_rounding_flips_is_no_mismatch():
    model, x = nn.Sequential(nn.Linear(4, 3000), nn.ReLU(), nn.Linear(3000, 1)), torch.randn(1, 4)
    gradients = []
    for margin in (1e-6, -1e-6):
        model[0].bias.data[0] += margin - model[0](x)[0, 0].item()
        gradients += torch.autograd.grad(model(x.requires_grad_()).sum(), x)
    assert not torch.allclose(*gradients, rtol=1e-3)
    np.savez("r.npz", input=x.detach(), output=model(x).detach(), input_grad=gradients[0])
    assert summary(verified(lambda: model, reference="r.npz")) == ("pass", set())
    assert summary(verified(lambda: model, reference="r.npz", rtol=1e-5)) == ("fail", {"reference-mismatch"})
    # That so touchy a gradient may jump does not excuse a wrong factor.
    np.savez("r.npz", input=x.detach(), output=model(x).detach(), input_grad=gradients[1] * 1.001)
    assert summary(verified(lambda: model, reference="r.npz")) == ("fail", {"reference-mismatch"})


@pytest.mark.slow
def test_a_match_that_is_owed_to_a_tiny_output_warns():
    model, x = nn.Linear(4, 4, bias=False), torch.eye(4)
    model.weight.data.fill_(1e-5)
    np.savez("r.npz", input=x, output=model(x).detach() * 1.08)
    assert summary(verified(lambda: model, reference="r.npz")) == ("warn", {"weak-reference"})


@pytest.mark.slow
def test_wrong_weights_behind_an_argmax_warn():
    Path("voter.py").write_text(
        "import torch\n"
        "class Voter(torch.nn.Sequential):\n"
        "    def forward(self, x): return super().forward(x).argmax(1)\n"
        "def make(): return Voter(torch.nn.Linear(4, 2))\n"
    )
    weights = {"0.weight": torch.ones(2, 4), "0.bias": torch.tensor([0.0, 1.0])}
    torch.save(weights, "voter.pth")
    ckptcompat.record("voter.py:make", "voter.pth", "r.npz", inputs=["5x4"])
    assert "weak-reference" not in summary(verified("voter.py:make", weights, reference="r.npz"))[1]
    report = verified("voter.py:make", weights | {"0.weight": torch.zeros(2, 4)}, reference="r.npz")
    assert ("weak-reference", ("0",)) in [(finding.kind, finding.names) for finding in report.findings]


MODELS = """
import os, time, torch

class Net(torch.nn.Module):
    def __init__(self, width, trouble=""):
        super(Net, self).__init__()
        self.embed, self.fc, self.trouble = torch.nn.Embedding(7, width), torch.nn.Linear(width, 3), trouble

    def forward(self, words, extras, mask=None):
        exec(self.trouble)
        h = self.embed(words).sum(1) * extras["scale"] + extras["shifts"][0]
        return {"scores": torch.softmax(self.fc(h), -1) * mask, "best": (h.max(1)[1],)}
"""
INPUTS = ["2x5:int64", {"scale": 0.5, "shifts": [torch.ones(2, 4)]}, "mask=2x3:1..1"]


class Planting:
    def __reduce__(self):
        return os.mkdir, ("planted",)


@pytest.fixture
def record():
    Path("old models é.py").write_text(MODELS)
    weights = {
        "module.embed.weight": torch.randn(7, 4),
        "module.fc.weight": torch.randn(3, 4),
        "module.fc.bias": torch.randn(3),
    }
    torch.save({"net": weights, "other": {"a.b": torch.ones(1)}, "code": Planting()}, "old.pth")
    return partial(
        ckptcompat.record, "old models é.py:Net", "old.pth", "r.npz", inputs=INPUTS, model_args={"width": 4}
    )


@pytest.mark.slow
@pytest.mark.parametrize("python", [None, *OLD_PYTHONS])
def test_a_recording_holds_what_stock_torch_computes_and_verifies(record, python):
    report = record(python=python)
    assert not Path("planted").exists()
    assert (report.selected, report.layers, report.parameter_gradients) == ("net", 3, 3)
    recorded = np.load("r.npz")
    with pytest.warns(ckptcompat.MigrationWarning):
        weights = ckptcompat.load("old.pth")["net"]
    h = weights["embed.weight"][recorded["input.0"]].sum(1) * 0.5 + 1
    expected = (h @ weights["fc.weight"].T + weights["fc.bias"]).softmax(-1)
    np.testing.assert_allclose(recorded["output.scores"], expected, atol=1e-5)
    # The sum of a softmax has no gradient but noise.
    assert [name for name in recorded if name.startswith("input_grad")] == ["input_grad.mask"]
    result = verified("old models é.py:Net", "old.pth", reference="r.npz", model_args={"width": 4})
    assert (result.verdict, check(result, "reference").status, len(result.layers)) == ("pass", "passed", 3)


@pytest.mark.slow
@pytest.mark.parametrize("python", [sys.executable, *OLD_PYTHONS])
def test_the_command_records_a_file_from_0_3(python):
    document = cli_json(
        "record",
        fixture(MAIN),
        "--model",
        spec("vocoder"),
        "--python",
        python,
        "--input",
        "2x4x5",
        "-o",
        "r.npz",
    )
    assert document["arrays"] == ["input", "output", "input_grad"]
    report = verified(spec("vocoder_parametrized"), fixture(MAIN), reference="r.npz")
    assert summary(report) == ("pass", set())
    assert [row.name for row in report.layers] == ["pre", "tanh", "up", ""]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"model_args": {"width": 5}}, IncompatibleError, "old.pth: none of its 2 state dicts fits"),
        ({"model_args": {"width": 4, "trouble": "1 / 0"}}, RecordingError, r"ZeroDivisionError.*é\.py:\d+"),
        ({"model_args": {"width": 4, "trouble": "words.data.random_(7)"}}, RecordingError, "random"),
        ({"python": [sys.executable, "-c", "import os; os._exit(9)"]}, RecordingError, "status 9"),
        (
            {"python": [sys.executable, "-c", "import time; time.sleep(600)"], "timeout": 0.2},
            RecordingError,
            "finish",
        ),
        ({"python": [sys.executable, "-I", "-S"]}, UsageError, "cannot import torch"),
        ({"python": "no-such-python"}, UsageError, "not a program"),
        ({"select": "absent"}, UsageError, "not a state dict"),
        ({"inputs": None}, RecordingError, "no input"),
        ({"inputs": [object()]}, UsageError, "cannot be handed"),
    ],
)
def test_a_failure_is_explained_and_writes_nothing(record, options, error, cause):
    with pytest.raises(error, match=cause):
        record(**options)
    assert sorted(path.name for path in Path().iterdir()) == ["old models é.py", "old.pth"]


def test_an_existing_output_is_kept(record):
    Path("r.npz").write_text("mine")
    with pytest.raises(WriteError, match="exists"):
        record()
    assert Path("r.npz").read_text() == "mine"


@pytest.mark.parametrize("file", sorted(Path(portable.__file__).parent.glob("*.py")), ids=lambda f: f.name)
def test_what_runs_there_needs_nothing_of_ours_and_no_python_3(file):
    tree = ast.parse(file.read_text(), feature_version=(3, 4))
    for node in ast.walk(tree):
        assert not isinstance(node, ast.JoinedStr | ast.AnnAssign | ast.YieldFrom | ast.Nonlocal)
        assert not (isinstance(node, ast.Raise) and node.cause)
        if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
            names = (
                [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            )
            assert {name.partition(".")[0] for name in names} <= {
                "numpy",
                "torch",
                *sys.stdlib_module_names,
            } - {"pickle"}

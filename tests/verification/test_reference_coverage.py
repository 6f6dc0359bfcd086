"""What a reference covers, how it is recorded, and what is remarked without one."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import ckptcompat
from ckptcompat import MigrationWarning, UnreadableError
from ckptcompat.verification.checks import plausibility
from ckptcompat.verification.portable import running
from ckptcompat.verification.reference_file import Reference
from ckptcompat.verification.report_builder import ReportBuilder

from tests.support.verifying import check, summary, verified

# With an argument, this interpreter counts as another one.
OTHER_PYTHONS = [
    [sys.executable, "-B"],
    *filter(None, os.environ.get("CKPTCOMPAT_OLD_PYTHONS", "").split(";")),
]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def record_here(model, lengths, dtype=None):
    """As `record` writes it, but in this process."""

    class Built(running.Original):
        def build(self):
            return model

    shape = {"lengths": lengths, "dtype": dtype, "bounds": None}
    job = {"args": {"tuple": [{"array": "input"}]}, "kwargs": {"dict": []}, "shapes": [("input", shape)]}
    np.savez("job.npz")
    running.record(job | {"model": "", "given": [], "state_dicts": None, "rounded": []}, ".", Built)
    return model.state_dict()


def against_it(factory, state, **options):
    return verified(factory, state, reference="reference.npz", **options)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.kinds = nn.Embedding(1000, 8), nn.Embedding(2, 8)
        self.frozen, self.detached = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8)
        self.head, self.aux, self.discarded = nn.Linear(8, 3), nn.Linear(8, 3), nn.Linear(8, 3)

    def forward(self, ids):
        hidden = self.frozen(self.words(ids) + self.kinds(torch.zeros_like(ids)))
        self.discarded(hidden)
        return self.head(hidden + self.detached(hidden).detach())


@pytest.mark.slow
def test_the_vocabulary_is_covered_and_what_is_not_is_named():
    state = record_here(Encoder(), [5, 12], "int64")
    report = against_it(Encoder, state)
    (finding,) = report.findings
    assert finding.kind == "not-covered"
    assert finding.names == ("aux.weight", "aux.bias", "discarded.weight", "discarded.bias")
    read = len(np.unique(np.load("reference.npz")["input"]))
    assert f"reads {read} of 1,000 rows of words" in check(report, "reference").detail
    state["words.weight"][500:] = 0
    assert against_it(Encoder, state).findings[-1].names[0] == "words"


def two_layers():
    return nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "factor"), [(torch.float16, 1.004), (torch.bfloat16, 1.04)])
def test_rounding_is_told_from_a_fault(dtype, factor):
    state = record_here(two_layers(), [5, 16])
    rounded = {key: value.to(dtype) for key, value in state.items()}
    report = against_it(two_layers, rounded)
    assert summary(report) == ("pass", set())
    assert f"rounding to {str(dtype)[6:]} explains" in check(report, "reference").detail
    (finding,) = against_it(
        two_layers, rounded | {"2.weight": (state["2.weight"] * factor).to(dtype)}
    ).findings
    assert (finding.kind, finding.names[0]) == ("reference-mismatch", "2")
    assert against_it(two_layers, rounded, rtol=1e-5).verdict == "fail"


@pytest.mark.slow
def test_weights_that_were_recorded_in_half_get_no_allowance():
    def slightly_off():
        model = two_layers()
        model[2].register_forward_hook(lambda _, __, output: output * 1.0005)
        return model

    state = two_layers().half().state_dict()
    ckptcompat.record(two_layers, state, "reference.npz", inputs=["5x16"])
    assert [against_it(build, state).verdict for build in (two_layers, slightly_off)] == ["pass", "fail"]


def wide():
    return nn.Sequential(nn.Conv2d(3, 64, 1), nn.ReLU(), nn.Conv2d(64, 2, 1), nn.AdaptiveAvgPool2d(2))


@pytest.mark.slow
def test_a_small_reference_names_a_layer_in_which_one_value_differs():
    def spoilt():
        def spoil(_, __, output):
            return output + (torch.arange(output.numel()) == 12345).view_as(output) * 1e3

        model = wide()
        model[0].register_forward_hook(spoil)
        return model

    state = record_here(wide(), [2, 3, 128, 128])
    assert Path("reference.npz").stat().st_size < 2 * 3 * 128 * 128 * 4 / 2
    reference, model = Reference.read("reference.npz"), wide()
    model.load_state_dict(state)
    torch.testing.assert_close(model(*reference.arguments.args), reference.outputs["output"])
    assert summary(against_it(wide, state)) == ("pass", set())
    assert against_it(spoilt, state).findings[-1].names[0] == "0"


@pytest.mark.parametrize("change", [{"lengths": [10**6, 10**6]}, {"seed": 7}, {"dtype": "O"}])
def test_an_input_that_cannot_be_drawn_again_is_refused(change):
    record_here(nn.Linear(200, 1), [100, 200])
    arrays = dict(np.load("reference.npz"))
    about = json.loads(arrays["about"].item())
    about["drawn"]["input"] |= change
    np.savez("reference.npz", **arrays | {"about": json.dumps(about)})
    with pytest.raises(UnreadableError, match="input"):
        Reference.read("reference.npz")


TIED = """
from torch import nn

def make():
    model = nn.Sequential(nn.Embedding(100, 4), nn.Linear(4, 4), nn.Linear(4, 100, False))
    model[2].weight = model[0].weight
    return model
"""


def tied_weights():
    Path("tied.py").write_text(TIED)
    return {"0.weight": torch.randn(100, 4), "1.weight": torch.randn(4, 4), "1.bias": torch.randn(4)}


def assert_recorded(weights):
    recorded = np.load("reference.npz")
    assert recorded["input"].max() > 50
    hidden = weights["0.weight"][recorded["input"]] @ weights["1.weight"].T + weights["1.bias"]
    np.testing.assert_allclose(recorded["output"], hidden @ weights["0.weight"].T, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("python", [None, *OTHER_PYTHONS])
def test_a_file_that_needs_migration_is_recorded_and_every_report_says_so(python):
    weights = tied_weights()
    renamed = {key.replace("1.", "middle."): value for key, value in weights.items()}
    save_file(renamed | {"stale": torch.ones(1)}, "a.safetensors")
    options = {"rename": ["middle=1"], "drop": ["stale"]}
    with pytest.warns(MigrationWarning, match="option/rename"):
        made = ckptcompat.record(
            "tied.py:make", "a.safetensors", "reference.npz", inputs=["5x3:int64"], python=python, **options
        )
    assert_recorded(weights)
    report = against_it("tied.py:make", "a.safetensors", **options)
    (finding,) = report.findings
    assert (finding.kind, finding.names) == ("migrated-reference", made.migrated)
    assert set(made.migrated) == {"option/drop", "option/rename"}
    assert check(report, "weights").detail == "4 tensors loaded; in the file, but left out: stale"


@pytest.mark.slow
def test_no_rule_takes_part_where_the_model_loads_the_file_without():
    def make():
        return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))

    state = make().state_dict() | {"stale": torch.ones(1)}
    options = {"rename": ["0=1", "1=0"], "drop": ["stale"]}
    with pytest.warns(MigrationWarning):
        assert ckptcompat.record(make, state, "reference.npz", inputs=["5x4"], **options).migrated == (
            "option/drop",
        )
    assert against_it(make, state, **options).verdict == "fail"


def normed():
    return nn.Sequential(nn.Embedding(100, 4), nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))


@pytest.mark.parametrize(
    ("values", "names"),
    [
        ({"2.running_var": torch.zeros(8)}, ["2.running_var"]),
        ({"2.num_batches_tracked": torch.tensor(9)}, ["2.running_var"]),
        ({"2.num_batches_tracked": torch.tensor(-9)}, ["2.num_batches_tracked"]),
        ({"1.bias": torch.arange(8.0) * 1e30}, ["1.bias"]),
        ({"0.weight": torch.eye(100, 4)}, ["0.weight"]),
        # Dead channels, layers that start at zero, and a mask.
        ({"2.running_var": torch.eye(8)[0], "2.num_batches_tracked": torch.tensor(9)}, []),
        ({"2.weight": torch.zeros(8), "3.weight": torch.zeros(2, 8), "1.weight": torch.zeros(8, 4)}, []),
        ({"1.bias": torch.eye(8)[0] * torch.finfo().min}, []),
    ],
)
def test_implausible_weights_are_remarked_and_sound_ones_are_not(values, names):
    model, report = normed(), ReportBuilder("")
    model.load_state_dict(values, strict=False)
    plausibility.check(model, report)
    assert [name for finding in report.findings for name in finding.names] == names

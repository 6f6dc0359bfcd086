"""An input is worked out for a model that is given none, and a guess never fails a model."""

import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ckptcompat
from ckptcompat import RecordingError, UsageError
from ckptcompat.core.reports import Finding
from ckptcompat.verification.call import VerifyCall
from ckptcompat.verification.checks import single
from ckptcompat.verification.guess import Guess
from ckptcompat.verification.guessing import watching
from ckptcompat.verification.guessing.search import work_out
from ckptcompat.verification.guessing.trials import Trials
from ckptcompat.verification.inputs import drawn, read_inputs
from ckptcompat.verification.replicas import stage
from ckptcompat.verification.report_builder import ModelTraits, ReportBuilder

from tests.support import idioms, zoos
from tests.support.helpers import cli
from tests.support.verifying import check, summary, verified


def guess_for(factory, batch_dim=0):
    return work_out(Trials(factory, "cpu", lambda _: False), batch_dim)


def checked(factory, source=None, *, replicas=False, **options):
    """The report of the stages, run in this process."""
    call, report = (
        VerifyCall(factory, source, **options),
        ReportBuilder("model", ModelTraits(), is_strict=True),
    )
    single.check(call, report)
    if replicas:
        stage.check(call, report, True, [0, 1])
    return report.finished()


# The input, and the dimension of its batch if it has one.
EXPECTED = {
    "Mnist": ("5x1x28x28", 0),
    "Folding": ("5x3x32x32", 0),
    "WordModel": ("12x5:int64 None", 1),
    "DetachingWordModel": ("12x5:int64 (2x5x7,2x5x7)", 1),
    "NameClassifier": ("5x37 5x36", 0),
    "Vae": ("5x784", 0),
    "Gcn": ("5x33 5x5:0..1", None),
    "Translator": ("12x5:int64 5:int64:12..12 12x5:int64 1.0", None),
    "Atari": ("5x4x84x84", 0),
    "ActorCritic": ("(5x1x48x48,(5x7,5x7))", 0),
    "Critic": ("5x12 5x11", 0),
    "LateCritic": ("5x11 5x3", 0),
    "ConditionalGenerator": ("5x100 5:int64", 0),
    "Masked": ("5x12:int64 5x12:bool:0..0", 0),
    "Gpt": ("5x6:int64", 0),
    "Patches": ("5x3x96x96", 0),
    "Denoiser": ("5x2x64x64 5:int64 steps=+1", 0),
    "Stepper": ("12x5x3", 1),
    "EmbeddedSequence": ("5x12x3", 0),
    "FixedBatch": ("12x32x3", None),
    "Remembering": ("5x3x10x10", 0),
    "Hooking": ("5x4", 0),
    "Logarithm": ("5x3:0.1..0.9", 0),
    "Recommender": ("5:int64 5:int64", 0),
    "TextCnn": ("5x32:int64", 0),
    "dcgan": ("5x100x1x1", 0),
    "super_resolution": ("5x1x64x64", 0),
    "oblong": ("5x3x142x240", 0),
    "signal": ("5x2x1000", 0),
    "volume": ("5x1x28x28x28", 0),
    "lazy": ("5x3x64x64", 0),
    "scripted": ("5x1x28x28", 0),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", EXPECTED)
def test_the_guess_is_what_the_model_was_written_for(name):
    guess, model = guess_for(getattr(idioms, name)), getattr(idioms, name)()
    assert (" ".join(guess.inputs), guess.batch_dim if guess.is_batch else None) == EXPECTED[name]
    arguments = drawn(read_inputs(guess.inputs), model)
    assert model(*arguments.args, **arguments.kwargs) is not None


def test_a_wrapper_is_given_what_the_model_inside_takes():
    assert guess_for(lambda: nn.DataParallel(idioms.LateCritic())).inputs == ("5x11", "5x3")


def test_an_example_gives_the_shapes_and_a_config_the_size():
    example, configured = idioms.Critic(), idioms.super_resolution()
    example.example_input_array = {"state": torch.randn(1, 17), "action": torch.randn(1, 6)}
    configured.pretrained_cfg = {"input_size": (1, 20, 30)}
    assert guess_for(lambda: example).inputs == ("state=5x17", "action=5x6")
    assert guess_for(lambda: configured).inputs == ("5x1x20x30",)


def test_a_config_of_transformers_gives_the_decoder_its_tokens():
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(vocab_size=50, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    tokens = "5x12:int64:2..49"  # Without padding, which is 0, and the end, which is 1.
    guess = guess_for(lambda: transformers.T5ForConditionalGeneration(config))
    assert guess == Guess((f"input_ids={tokens}", f"decoder_input_ids={tokens}", "use_cache=False"), 0, True)


def test_the_callers_batch_dimension_is_kept():
    assert guess_for(lambda: nn.Embedding(9, 2), batch_dim=1) == Guess(("12x5:int64",), 1, True)
    assert guess_for(idioms.Mnist, batch_dim=1) == Guess(("5x1x28x28",), 1, False)


def test_a_pass_that_takes_much_memory_gets_fewer_rows(monkeypatch):
    monkeypatch.setattr(watching, "_MOST_VALUES", 3 * 20 * 64 * 64)
    assert guess_for(idioms.super_resolution).inputs == ("2x1x64x64",)


class Doing(nn.Linear):
    def __init__(self, function):
        super().__init__(3, 3)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


def test_no_input_says_what_was_tried_and_how_it_ended():
    def refuse(y):
        raise ValueError("give me a molecule")

    report = checked(lambda: Doing(refuse))
    assert (summary(report), report.inputs) == (("inconclusive", {"no-input"}), ())
    assert 'inputs=["5x3"], ended in ValueError: give me a molecule' in report.findings[0].message
    assert isinstance(guess_for(nn.Module), Finding)


@pytest.mark.parametrize("factory", [idioms.Remembering, idioms.lazy, idioms.DetachingWordModel])
def test_trials_leave_no_trace_in_the_models_that_are_checked(factory):
    assert summary(checked(factory)) == ("pass", set())


def test_a_time_first_model_is_split_where_its_batch_is():
    report = checked(lambda: nn.TransformerEncoderLayer(4, 2, 4), replicas=True)
    assert (report.inputs, report.batch_dim, check(report, "replicas").status) == (("12x5x4",), 1, "passed")


def test_an_input_that_is_no_batch_fails_no_replicas_unless_it_was_given():
    guessed = checked(idioms.Gcn, replicas=True)
    assert (guessed.replication_verdict, check(guessed, "backward").status) == ("inconclusive", "passed")
    assert "The input was guessed" in guessed.findings[0].message
    assert checked(idioms.Gcn, replicas=True, inputs=guessed.inputs).replication_verdict == "fail"


def test_a_fault_of_devices_fails_on_any_input():
    report = checked(lambda: Doing(lambda y: y + torch.zeros(3)), replicas=True)
    assert summary(report) == ("fail", {"created-on-cpu"})


@pytest.mark.parametrize(
    ("key", "value"), [("0.weight", torch.nan), ("0.weight", 1e38), ("1.running_var", -1.0)]
)
def test_nan_from_the_weights_fails(key, value):
    def factory():
        return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), Doing(torch.square))

    state = factory().state_dict()
    state[key].fill_(value)
    torch.save(state, "bad.pth")
    report = checked(factory, "bad.pth")
    assert (report.verdict, report.inputs, check(report, "forward").status) == ("fail", ("5x3",), "failed")


@pytest.mark.parametrize("source", [None, "sound.pth"])
def test_nan_that_any_weights_give_on_the_guess_fails_nothing(source):
    torch.save(nn.Linear(3, 3).state_dict(), "sound.pth")
    report = checked(lambda: Doing(lambda y: (y.abs() * 1e6).exp()), source)
    assert summary(report) == ("inconclusive", {"input-domain"})


@pytest.mark.slow
def test_a_crash_in_a_trial_fails_no_model_of_a_zoo():
    Path("dying.py").write_text(
        "import os, torch\nclass Net(torch.nn.Identity):\n    def forward(self, x): os._exit(9)\n"
        "def net(): return torch.nn.Sequential(torch.nn.Linear(2, 2), Net())"
    )
    torch.save(nn.Sequential(nn.Linear(2, 2)).state_dict(), "net.pth")
    Path("zoo.toml").write_text('[[model]]\ncheckpoint = "net.pth"\nfactory = "dying.py:net"')
    (result,) = ckptcompat.check_zoo("zoo.toml", cache=False).models
    assert (result.verdict, zoos.kinds(result)) == ("inconclusive", ["crash"])


@pytest.mark.slow
def test_a_model_that_insists_on_a_gpu_gets_its_input_on_a_simulated_one():
    def factory():
        return nn.Sequential(nn.GRU(3, 3), Insisting())

    report = verified(factory)
    assert (report.verdict, report.devices, report.inputs) == ("pass", ("sim:0",), ("12x5x3",))


class Insisting(nn.Module):
    def forward(self, x):
        return x[0] + torch.zeros(3).cuda()


@pytest.mark.slow
def test_the_printed_input_can_be_pasted():
    command = ["verify", "--model", f"{idioms.__file__}:DetachingWordModel", "--devices", "sim:2"]
    guessed = cli(*command).stdout
    (line,) = (line for line in guessed.splitlines() if line.startswith("  --input"))
    assert line == "  --input 12x5:int64 --input '(2x5x7,2x5x7)' --batch-dim 1"
    pasted = cli(*command, *shlex.split(line)).stdout
    assert "--input" not in pasted
    assert pasted.splitlines()[:6] == guessed.splitlines()[:6]


@pytest.mark.slow
@pytest.mark.parametrize("python", [None, [sys.executable, "-B"]])
def test_a_recording_keeps_the_guess_and_its_batch_dimension(python):
    Path("m.py").write_text(
        "from torch import nn\nclass Net(nn.GRU):\n    def __init__(self): super().__init__(3, 4)\n"
        "    def forward(self, x, hidden, scale: float): return super().forward(x, hidden)[0] * scale"
    )
    torch.save((original := nn.GRU(3, 4)).state_dict(), "old.pth")
    assert ckptcompat.record("m.py:Net", "old.pth", "r.npz", python=python).inputs == (
        "12x5x3",
        "None",
        "1.0",
    )
    recorded = np.load("r.npz")
    expected = original(torch.tensor(recorded["input.0"]))[0].detach()
    np.testing.assert_allclose(recorded["output"], expected, atol=1e-6)
    report = checked("m.py:Net", "old.pth", reference="r.npz", replicas=True)
    assert (summary(report), check(report, "replicas").status) == (("warn", {"weak-reference"}), "passed")


@pytest.mark.slow
def test_a_recording_without_an_input_says_why_there_is_none():
    Path("old.py").write_text("import only_in_the_old_environment")
    with pytest.raises(UsageError, match=r"cannot be built here.*only_in_the_old_environment"):
        ckptcompat.record("old.py:net", None, "r.npz", python=[sys.executable, "-B"])
    with pytest.raises(RecordingError, match="no input was given"):
        ckptcompat.record(nn.Module, None, "r.npz")
    assert not Path("r.npz").exists()


@pytest.mark.slow
def test_a_recorded_guess_without_a_mask_is_a_weak_reference():
    class Masked(nn.Linear):
        def __init__(self):
            super().__init__(4, 2)

        def forward(self, x, mask):
            return super().forward(x if mask is None else x * mask)

    assert ckptcompat.record(Masked, None, "old.npz").inputs[1:] == ("None",)
    findings = verified(Masked, reference="old.npz").findings
    assert [(finding.kind, finding.names) for finding in findings] == [("weak-reference", ("mask",))]

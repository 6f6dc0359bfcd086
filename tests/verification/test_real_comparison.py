"""The code for real GPUs, on simulated ones that it is not told of. That says nothing of CUDA itself."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from ckptcompat.verification.call import VerifyCall
from ckptcompat.verification.checks import single
from ckptcompat.verification.closeness import beyond_tolerance, distance
from ckptcompat.verification.devices import DeviceSet
from ckptcompat.verification.model_under_test import ModelUnderTest
from ckptcompat.verification.passes import non_finite, random_weights, weighted_sum
from ckptcompat.verification.replicas.checks import ReplicaChecks
from ckptcompat.verification.replicas.runs import ReplicaRuns
from ckptcompat.verification.report_builder import ModelTraits, ReportBuilder
from ckptcompat.verification.simulation.patches import simulated_gpus
from ckptcompat.workers.pickled_values import PickledValue, placed, unpickled

from tests.support.faulty_models import FAULTY
from tests.support.healthy_models import ROWS, SEQUENCES, net
from tests.support.helpers import jit

pytestmark = pytest.mark.filterwarnings("ignore:.*CUDA is not available", "ignore:.*torch.jit.script")


def checked(factory, inputs=ROWS, *, replicas=2, is_real=True, traits=None):
    """The kinds of the findings, and the summary."""
    with simulated_gpus(replicas) as gpus:
        devices = DeviceSet(gpus.indices) if is_real else gpus
        call = VerifyCall(factory, inputs=inputs)
        tested = ModelUnderTest(call, traits or ModelTraits(trains=True), devices)
        checks = ReplicaChecks(ReplicaRuns(tested))
        with tested.running():
            return [finding.kind for finding in checks.findings()], checks.summary()


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("name", ["small penalty", "integer output"])
def test_small_differences_are_found(name, trains):
    assert checked(*FAULTY[name][:2], traits=ModelTraits(trains=trains))[0] == ["replica-mismatch"]


class DropPath(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop_prob = 0.5

    def forward(self, x):
        return x * (torch.rand_like(x) >= self.drop_prob * self.training)


DROPOUTS = {
    "layer": (lambda s, x: s.drop(x), nn.Dropout),
    "function": (lambda s, x: functional.dropout(x, training=s.training), None),
    "attention": (
        lambda s, x: s.drop(x, x, x, need_weights=False)[0],
        partial(nn.MultiheadAttention, 4, 2, 0.5, batch_first=True),
    ),
    "rnn": (lambda s, x: s.drop(x)[0], partial(nn.GRU, 4, 4, 2, dropout=0.5, batch_first=True)),
    "path": (lambda s, x: s.drop(x), DropPath),
}


@pytest.mark.parametrize("name", DROPOUTS)
@pytest.mark.parametrize("is_faulty", [False, True])
def test_train_mode_is_compared_without_dropout(name, is_faulty):
    dropped, layer = DROPOUTS[name]

    def forward(self, x):
        y = dropped(self, self.fc(x))
        if self.training and getattr(self, "_is_replica", False):  # Each real GPU has its own generator.
            y = dropped(self, self.fc(x))
        return y + (sum(p.square().sum() for p in self.parameters()) if is_faulty and self.training else 0)

    kinds, summary = checked(net(forward, drop=layer), SEQUENCES)
    assert kinds == ["replica-mismatch"] * is_faulty
    assert is_faulty or summary.endswith("eval and train mode; train mode was compared with dropout at p=0")


def test_rounding_that_the_model_magnifies_is_no_fault():
    def forward(self, x):
        rounding = 1 + 2e-7 * getattr(self, "_is_replica", False)  # As by another kernel.
        return (300 * self.fc(x) * rounding).sin()

    kinds, summary = checked(net(forward))
    assert (kinds, "wider tolerance" in summary) == ([], True)


@pytest.mark.parametrize(("rows", "replicas"), [(9, 4), (20, 8)])
def test_every_device_runs_a_replica(rows, replicas):
    def forward(self, x):
        assert x.get_device() != replicas - 1
        return self.fc(x)

    assert checked(net(forward), [f"{rows}x4"], replicas=replicas, is_real=False)[0] == ["replica-error"]


def test_a_device_that_gets_no_rows_is_no_pass():
    def forward(self, x):
        assert len(x) <= 9
        return self.fc(x)

    assert checked(net(forward), ["9x4"], replicas=4, is_real=False)[0] == ["batch-too-small"]


@pytest.mark.parametrize(("is_faulty", "kinds"), [(False, []), (True, ["created-on-cpu"])])
def test_train_mode_is_checked_on_inputs_without_grad_if_it_needs_those(is_faulty, kinds):
    def forward(self, x):
        hidden = x[:, None]
        if self.training:
            hidden.requires_grad = True
        return self.fc(hidden) + (torch.ones(4) if is_faulty and self.training else 0)

    report = ReportBuilder("model")
    single.check(VerifyCall(net(forward), inputs=ROWS), report)
    assert (report.findings, report.traits.trains) == ([], True)
    assert checked(net(forward), is_real=False, traits=report.traits)[0] == kinds


def test_a_scripted_rnn_does_without_cudnn():
    """cuDNN refuses a backward pass in eval mode."""
    script, devices = jit().script, DeviceSet([])
    devices.has_cuda_kernels = True
    tested = ModelUnderTest(VerifyCall(lambda: script(nn.LSTM(2, 2))), ModelTraits(), devices)
    with tested.running():
        assert (tested.fresh().training, torch.backends.cudnn.enabled) == (False, False)
    assert torch.backends.cudnn.enabled


def test_the_loss_does_not_follow_the_default_device():
    outputs = {"output": torch.ones(3, requires_grad=True)}
    expected = weighted_sum(outputs, random_weights).item()
    with torch.device("meta"):
        assert weighted_sum(outputs, random_weights).item() == expected
        assert beyond_tolerance({}, outputs, are_gradients=True) == {"output": 1.0}


def test_the_callers_gpu_tensors_go_to_the_stages_device(monkeypatch):
    """CPU tensors that pickle with the tag cuda:1 stand in for them."""
    weights = torch.arange(6.0)[2:]
    with monkeypatch.context() as patches:
        patches.setattr(torch.serialization, "location_tag", lambda _: "cuda:1")
        closure = PickledValue("loss=", lambda: weights)
    assert torch.equal(unpickled(closure)(), weights)
    with simulated_gpus(2):
        moved = placed(closure, "cuda:1")()
        assert (moved.get_device(), moved.tolist()) == (1, [2, 3, 4, 5])


def test_distances_in_blocks_are_those_of_the_whole():
    expected = torch.randn(600, 1000)
    actual = expected + 1e-3 * torch.randn_like(expected)
    exact = float((actual.double() - expected.double()).norm() / expected.double().norm())
    assert distance(actual, expected) == pytest.approx(exact)
    actual[-1, -1] = expected[-1, -1] = -torch.inf
    assert distance(actual, expected) == pytest.approx(exact, rel=1e-3)
    actual[-1, -1] = torch.nan
    assert distance(actual, expected) == torch.inf


@pytest.mark.parametrize(("masked", "size"), [(0, 2.0), (300_000, 2.0), (600_000, 1e9)])
def test_masks_do_not_widen_the_tolerance_unless_all_values_are_that_large(masked, size):
    expected = torch.full([600_000], 2.0, dtype=torch.float64)
    expected[:masked] = -1e9
    assert distance(expected + 1, expected) == pytest.approx(1 / size)


def test_a_sum_that_overflows_is_not_taken_for_an_infinity():
    assert non_finite({"large": torch.full([4], 3e38), "both": torch.tensor([torch.inf, -torch.inf])}) == [
        "both"
    ]

"""Real DistributedDataParallel processes, on loopback."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import distributed, nn

import ckptcompat

from fixtures import models
from tests.support.healthy_models import ROWS, net
from tests.support.helpers import MAIN, fixture, reference, spec
from tests.support.verifying import check, summary

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not distributed.is_available(), reason="torch was built without it"),
]


def on_rank_1(action):
    def forward(self, x):
        if distributed.is_initialized() and distributed.get_rank() == 1:
            action(self)
        return self.fc(x)

    return net(forward)


def verify(factory, inputs=ROWS, **options):
    return ckptcompat.verify(factory, inputs=inputs, **{"devices": "cpu", "ddp": 2} | options)


@pytest.mark.parametrize(
    ("factory", "inputs", "ranks"),
    [
        (models.conv_net, ["5x3x8x8"], 3),
        (
            lambda: nn.Sequential(nn.Embedding(5, 4, sparse=True), nn.Dropout(), nn.Linear(4, 1)),
            ["1x3:int64"],
            2,
        ),
    ],
)
def test_a_healthy_model_passes(factory, inputs, ranks):
    report = verify(factory, inputs, ddp=ranks)
    assert (summary(report), check(report, "ddp").status) == (("pass", set()), "passed")
    assert f"{ranks} processes (gloo" in check(report, "ddp").detail


def test_a_migrated_file_trains():
    report = ckptcompat.verify(models.vocoder, fixture(MAIN), reference=reference(MAIN), devices="cpu", ddp=2)
    assert (report.verdict, check(report, "ddp").status) == ("pass", "passed")


def test_unused_parameters_are_named():
    report = verify(net(lambda self, x: self.fc(x), spare=lambda: nn.Linear(1, 1, bias=False)))
    assert [(f.kind, f.names) for f in report.findings] == [("unused-parameter", ("spare.weight",))]
    assert check(report, "ddp").status == "passed"


def test_a_parameter_that_is_left_out_from_the_second_call_on():
    def forward(self, x):
        self.calls += 1
        return self.fc(x) + (self.extra(x) if self.calls == 1 else 0)

    assert summary(verify(net(forward, calls=0, extra=lambda: nn.Linear(4, 4)))) == ("fail", {"ddp-error"})


def test_a_hidden_state_is_detached_between_steps():
    def forward(self, x):
        self.hidden = self.cell(self.fc(x), self.hidden)
        return self.hidden[0]

    assert summary(verify(net(forward, cell=lambda: nn.LSTMCell(4, 4), hidden=None))) == ("pass", set())


@pytest.mark.parametrize(
    ("factory", "kind"), [(nn.Tanh, "ddp-unavailable"), (lambda: nn.SyncBatchNorm(4), "gpus-unavailable")]
)
def test_what_cannot_train_here_is_neither_a_pass_nor_a_fault(factory, kind):
    assert summary(verify(factory)) == ("inconclusive", {kind})


def test_ranks_that_drift_apart():
    report = verify(on_rank_1(lambda self: self.fc.bias.data.add_(1)))
    assert [(f.kind, f.names) for f in report.findings] == [("ranks-diverge", ("fc.bias",))]


@pytest.mark.parametrize(
    ("action", "expected", "cause"),
    [
        (lambda _: 1 / 0, ("fail", {"ddp-error"}), "rank 1 raised ZeroDivisionError"),
        (lambda _: os._exit(7), ("inconclusive", {"crash"}), "rank 1 exited with status 7"),
        (lambda _: time.sleep(600), ("inconclusive", {"timeout"}), "rank 1 ran out of time"),
    ],
)
def test_a_rank_that_raises_dies_or_hangs_is_named(action, expected, cause):
    report = verify(on_rank_1(action), timeout=8 if "time" in cause else 120)
    assert summary(report) == expected
    assert cause in report.findings[0].message
    assert check(report, "backward").status == "passed"


def test_a_rank_that_raises_does_not_wait_for_one_that_misses_it():
    """The sleep stands in for a collective of NCCL, which does not notice that a peer has gone."""

    def forward(self, x):
        if distributed.is_initialized():
            1 / 0 if distributed.get_rank() else time.sleep(600)
        return self.fc(x)

    assert summary(verify(net(forward))) == ("fail", {"ddp-error"})


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.cuda.OutOfMemoryError("CUDA out of memory"), ("inconclusive", {"out-of-memory"})),
        (distributed.DistBackendError("NCCL: unhandled system error"), ("inconclusive", {"ddp-unavailable"})),
        (distributed.DistBackendError("NCCL: invalid usage"), ("fail", {"ddp-error"})),
    ],
)
def test_a_trouble_of_the_machine_in_a_rank_is_no_fault_of_the_model(error, expected):
    """The errors are stand-ins."""
    kind, message = type(error).__name__, str(error)

    def fail(_):
        raise getattr(distributed, kind, torch.cuda.OutOfMemoryError)(message)

    assert summary(verify(on_rank_1(fail))) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_under_torchrun_it_joins_the_group():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = (
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    )
    arguments = "verify", "--model", spec("mlp"), "--input=5x6", "--devices=cpu", "--ddp=2", "--json"
    command = [
        sys.executable,
        "-m",
        *launcher,
        "--log-dir=logs",
        "--redirects=1",
        "-m",
        "ckptcompat",
        *arguments,
    ]
    subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=200)
    reports = [json.loads(log.read_text()) for log in Path("logs").rglob("stdout.log")]
    assert [(report["verdict"], report["checks"][-1]["status"]) for report in reports] == [
        ("pass", "passed")
    ] * 2


def test_under_torchrun_the_size_must_be_the_groups(monkeypatch):
    for name, value in {
        "RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": "4",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
    }.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ckptcompat.UsageError, match="torchrun started 4"):
        verify(models.mlp)


def test_a_gradient_that_turns_nan_in_a_later_step_is_named_as_such():
    def forward(self, x):
        self.calls += 1
        return self.fc(x) * (float("nan") if self.calls == 3 else 1)

    report = ckptcompat.verify(net(forward, calls=0), inputs=ROWS, devices="cpu", ddp=2)
    assert summary(report) == ("fail", {"non-finite-gradient"})

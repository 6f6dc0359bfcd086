"""DistributedDataParallel with a GPU for each rank."""

import pytest
import torch
from torch import distributed, nn

from fixtures import models
from tests.gpu.machine import GPUS, needs_two
from tests.support.healthy_models import IMAGES, ROWS, net
from tests.support.verifying import check, summary, verified

pytestmark = [pytest.mark.slow, needs_two]


@pytest.mark.parametrize(
    ("factory", "devices", "ranks"),
    [
        (models.conv_net, "cuda:1,cuda:0", 2),
        (models.conv_net, "auto", GPUS),
        (lambda: nn.Sequential(nn.Conv2d(3, 2, 1), nn.SyncBatchNorm(2)), "cuda:0,cuda:1", 2),
    ],
    ids=["named", "all", "sync"],
)
def test_a_healthy_model_passes(factory, devices, ranks):
    report = verified(factory, inputs=IMAGES, devices=devices, ddp=ranks)
    assert (summary(report), check(report, "ddp").status) == (("pass", set()), "passed")
    assert f"{ranks} processes (nccl" in check(report, "ddp").detail


def overfill(x):
    torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=torch.uint8, device=x.device)


@pytest.mark.parametrize(
    ("action", "expected"),
    [(lambda _: 1 / 0, ("fail", {"ddp-error"})), (overfill, ("inconclusive", {"out-of-memory"}))],
    ids=["raises", "out of memory"],
)
def test_the_error_of_one_rank_is_kept_while_the_other_waits(action, expected):
    def forward(self, x):
        if distributed.is_initialized() and distributed.get_rank() == 1:
            action(x)
        return self.fc(x)

    report = verified(net(forward), inputs=ROWS, devices="cuda:0,cuda:1", ddp=2, timeout=180)
    assert summary(report) == expected
    assert "rank 1" in report.findings[0].message


def test_nccl_that_cannot_start_is_no_fault(monkeypatch):
    monkeypatch.setenv("NCCL_NET", "none of that name")
    report = verified(models.mlp, inputs=["5x6"], devices="auto", ddp=2)
    verdict, kinds = summary(report)
    assert (verdict, check(report, "ddp").status) == ("warn", "passed")
    assert kinds <= {"gpus-unavailable", "ddp-unavailable"}  # DataParallel uses NCCL too.

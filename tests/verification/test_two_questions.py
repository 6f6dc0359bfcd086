"""A report says apart whether the checkpoint is right, and whether the code survives replication."""

import pytest
import torch

from fixtures import models
from tests.support.faulty_models import listed
from tests.support.healthy_models import ROWS
from tests.support.verifying import verified

pytestmark = pytest.mark.slow


def answers(report):
    found = report.to_dict()
    return found["checkpoint_verdict"], found["replication_verdict"], found["verdict"]


@pytest.mark.parametrize(("devices", "overall"), [("sim:2", "fail"), ("auto", "warn")])
def test_a_fault_of_the_code_is_not_held_against_the_checkpoint(devices, overall):
    report = verified(listed, listed().state_dict(), inputs=ROWS, devices=devices)
    assert answers(report) == ("pass", "fail", overall)
    assert [finding.check for finding in report.findings] == ["replicas"]


def test_a_wrong_checkpoint_says_nothing_of_the_code():
    report = verified(models.mlp, {"other": torch.ones(2)}, inputs=["5x6"], devices="sim:2")
    assert answers(report) == ("fail", None, "fail")


def test_without_a_checkpoint_only_the_code_is_judged():
    assert answers(verified(models.mlp, inputs=["5x6"], devices="sim:2")) == (None, "pass", "pass")

"""`verify` rebuilds the optimizer in a file, and takes a step."""

import re

import pytest
import torch
from torch import nn, optim

from fixtures import models
from tests.support.helpers import fixture, train_step
from tests.support.verifying import check, summary, verified

pytestmark = pytest.mark.slow


def trained(make_optimizer, factory=models.mlp):
    model = factory()
    optimizer = make_optimizer(model)
    for _ in range(2):
        train_step(model, optimizer, torch.randn(5, 6))
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def resumed(checkpoint, factory=models.mlp, **options):
    report = verified(factory, checkpoint, inputs=["5x6"], **options)
    return summary(report), check(report, "resume")


@pytest.mark.parametrize(
    "name",
    ["SGD", "Adam", "Adamax", "NAdam", "RAdam", "Adagrad", "Adadelta", "ASGD", "RMSprop", "Rprop", "LBFGS"],
)
def test_the_class_is_recognised(name):
    outcome, resume = resumed(trained(lambda model: getattr(optim, name)(model.parameters(), lr=0.01)))
    assert (outcome, resume.status) == (("pass", set()), "passed")
    assert re.match(f"a step of {name} from optimizer is finite and moves [1-4] of 4", resume.detail)


@pytest.mark.parametrize("release", ["1.0.0-py27", "1.4.0", "1.12.1"])
def test_what_old_releases_saved_resumes(release):
    outcome, resume = resumed(fixture(f"{release}/train_critic"), models.critic)
    assert (outcome, resume.status) == (("pass", set()), "passed")


@pytest.mark.parametrize(
    ("groups", "moved"),
    [
        (
            lambda m: [
                {"params": [m.fc1.bias, m.fc2.bias], "weight_decay": 0},
                {"params": [m.fc1.weight, m.fc2.weight]},
            ],
            4,
        ),
        (lambda m: m.fc2.parameters(), 2),
    ],
)
def test_groups_and_subsets_are_found_by_their_shapes(groups, moved):
    _, resume = resumed(trained(lambda model: optim.AdamW(groups(model))))
    assert f"moves {moved} of {moved}" in resume.detail


@pytest.mark.parametrize("value", [torch.nan, -1e9])
def test_a_broken_moment_fails(value):
    checkpoint = trained(lambda model: optim.Adam(model.parameters()))
    checkpoint["optimizer"]["state"][1]["exp_avg_sq"][0] = value
    report = verified(models.mlp, checkpoint, inputs=["5x6"])
    assert [(f.kind, f.names) for f in report.findings] == [("non-finite-step", ("fc1.bias",))]
    assert report.verdict == "fail"


def test_a_state_that_loads_and_cannot_step_fails():
    checkpoint = trained(lambda model: optim.Adam(model.parameters()))
    del checkpoint["optimizer"]["state"][0]["exp_avg"]
    assert resumed(checkpoint)[0] == ("fail", {"resume-error"})


def test_moments_in_another_order_are_not_resumed():
    outcome, resume = resumed(trained(lambda model: optim.Adam([*model.parameters()][::-1])))
    assert (outcome, resume.status) == (("warn", {"optimizer-mismatch"}), "not run")


def test_another_models_optimizer_is_left_alone():
    checkpoint = trained(lambda model: optim.Adam(model.parameters()))
    checkpoint["critic"] = trained(lambda model: optim.Adam(model.parameters()), lambda: nn.Linear(6, 9))
    outcome, resume = resumed(checkpoint)
    assert (outcome, resume.status) == (("pass", set()), "passed")
    assert "not tried: critic.optimizer" in resume.detail


def test_an_optimizer_from_elsewhere_is_not_taken_for_torchs():
    checkpoint = trained(lambda model: optim.Adam(model.parameters()))
    checkpoint["optimizer"]["state"][0]["slow_buffer"] = torch.zeros(5, 6)
    outcome, resume = resumed(checkpoint)
    assert (outcome, resume.status) == (("pass", set()), "not run")

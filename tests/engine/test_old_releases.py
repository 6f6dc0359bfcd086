"""Files that real releases wrote, judged by stock torch against what those releases computed."""

from collections import Counter
from pathlib import Path

import pytest
import torch
from packaging.version import Version
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import MultiStepLR

import ckptcompat

from fixtures import models
from tests.support.helpers import (
    FIXTURES,
    MAIN,
    assert_computes_as_recorded,
    assert_resumes_as_recorded,
    fixture,
    grades,
    migrated,
    old_file,
    quietly,
)

WEIGHTS = [
    ("0.3.1/dp_root", models.conv_net),
    ("0.3.1/dp_nested", models.conv_net),
    ("0.3.1/dp_child_named_module", models.skip),
    ("0.3.1/instance_norm_affine", models.style_net),
    ("0.3.1/storage_views", models.mlp),
    ("0.3.1/tied_embedding", models.word_model),
    ("0.4.0/conv_bn", models.conv_net),
]
TRAINING = [
    (MAIN, models.vocoder, Adam),
    (MAIN, models.vocoder_parametrized, Adam),
    ("0.3.1/train_adam_reordered", models.mixer, Adam),
    ("0.3.1/train_adam_reordered", models.mixer_parametrized, Adam),
    ("0.4.0/train_sgd", models.conv_net, SGD),
    ("1.0.0-py27/train_critic", models.critic, SGD),
    ("1.4.0/train_critic", models.critic, SGD),
    ("1.12.1/train_critic", models.critic, SGD),
]
ALL = sorted(f"{path.parent.name}/{path.stem}" for path in FIXTURES.glob("[0-9]*/*.pth"))


def training_for(model, optimizer_class):
    optimizer = optimizer_class(model.parameters(), lr=123.0)
    return optimizer, MultiStepLR(optimizer, [999]) if optimizer_class is SGD else None


@pytest.mark.parametrize(("name", "factory"), WEIGHTS)
def test_weights_compute_what_the_old_release_computed(name, factory):
    state, _ = migrated(fixture(name), model=factory())
    model = factory()
    model.load_state_dict(state)
    assert state.keys() == model.state_dict().keys()
    assert_computes_as_recorded(model, name)


@pytest.mark.parametrize(("name", "factory", "optimizer_class"), TRAINING)
def test_training_resumes_from_the_migrated_file(name, factory, optimizer_class):
    checkpoint, _ = migrated(fixture(name), model=factory())
    model = factory()
    optimizer, scheduler = training_for(model, optimizer_class)
    model.load_state_dict(checkpoint["state_dict"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    if scheduler:
        scheduler.load_state_dict(checkpoint["scheduler"])
    assert_computes_as_recorded(model, name)
    assert_resumes_as_recorded(model, optimizer, scheduler, name)


@pytest.mark.parametrize(("name", "factory", "optimizer_class"), TRAINING)
def test_training_resumes_in_one_call(name, factory, optimizer_class):
    model = factory()
    optimizer, scheduler = training_for(model, optimizer_class)
    quietly(ckptcompat.load_state_dict, model, fixture(name), optimizer=optimizer, scheduler=scheduler)
    assert_resumes_as_recorded(model, optimizer, scheduler, name)


def test_the_main_job_needs_no_model():
    source = old_file()
    report = ckptcompat.migrate(source)
    assert report.destination == "old.migrated.pth"
    assert source.read_bytes() == fixture(MAIN).read_bytes()

    checkpoint = torch.load("old.migrated.pth", mmap=True, weights_only=True)
    assert (checkpoint["epoch"], checkpoint["best"], checkpoint["args"]["arch"]) == (5, 0.9137, "tiny")
    assert checkpoint["state_dict"]["pre.weight_g"].shape == ()
    model = models.vocoder()
    optimizer = Adam(model.parameters())
    model.load_state_dict(checkpoint["state_dict"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    assert_resumes_as_recorded(model, optimizer, None, MAIN)
    assert {("module-prefix", "assumed"), ("weight-norm-g", "exact")} <= grades(report)


@pytest.mark.parametrize("release", ["1.0.0-py27", "1.4.0", "1.12.1"])
def test_values_beside_the_weights_survive(release):
    checkpoint, _ = migrated(fixture(f"{release}/train_critic"))
    assert checkpoint["args"] == {"arch": "critic", "city": "Zürich"}
    assert checkpoint["best"] == 0.75
    assert checkpoint["history"].tolist() == [[-1.5, -0.5, 0.5], [1.5, 2.5, 3.5]]
    assert checkpoint["scheduler"]["milestones"] == Counter([2, 5, 7, 8, 30, 40])
    assert checkpoint["state_dict"]._metadata["norm"]["version"] == 2


def test_rank_zero_meant_empty_before_scalars_existed():
    state, _ = migrated(fixture("0.3.1/empty_buffer"))
    assert state["history"].shape == (0,)


def test_tied_weights_stay_tied():
    state, _ = migrated(fixture("0.3.1/tied_embedding"))
    assert state["encoder.weight"].data_ptr() == state["decoder.weight"].data_ptr()


@pytest.mark.parametrize("name", ALL)
def test_dating_brackets_the_true_release(name):
    origin = ckptcompat.migrate(fixture(name), dry_run=True).origin
    truth = Version(name.partition("/")[0].removesuffix("-py27"))
    assert origin.earliest or origin.latest
    assert Version(origin.earliest or "0") <= truth
    assert origin.latest is None or truth.release[:2] <= Version(origin.latest).release[:2]
    assert origin.earliest in {evidence.earliest for evidence in origin.evidence}


@pytest.mark.parametrize(
    ("name", "bounds"),
    [
        (MAIN, ("0.1.11", "0.3.1")),
        ("0.4.0/conv_bn", ("0.4.0", "0.4.0")),
        ("1.0.0-py27/train_critic", ("1.0", "1.5")),
        ("1.12.1/train_critic", ("1.9", "2.0")),
    ],
)
def test_dating_is_as_tight_as_the_evidence_and_survives_migration(name, bounds):
    _, first = migrated(fixture(name))
    second = ckptcompat.migrate("new.pth", dry_run=True)
    assert (first.origin.earliest, first.origin.latest) == bounds
    assert second.origin.evidence == first.origin.evidence
    assert "module-prefix" in second.origin.rules or name == "0.4.0/conv_bn"


@pytest.mark.parametrize(
    ("name", "factory"), [(name, None) for name in ALL] + [case[:2] for case in WEIGHTS + TRAINING]
)
def test_migrating_again_gives_the_same_bytes(name, factory):
    migrated(fixture(name), model=factory and factory())
    for model in (factory and factory(), None):
        report = ckptcompat.migrate("new.pth", "again.pth", model=model, overwrite=True)
        assert not report.needs_migration
        assert Path("again.pth").read_bytes() == Path("new.pth").read_bytes()


@pytest.mark.parametrize(("name", "factory"), WEIGHTS)
def test_a_model_can_still_decide_after_a_migration_without_one(name, factory):
    migrated(fixture(name))
    model = factory()
    quietly(ckptcompat.load_state_dict, model, "new.pth")
    assert_computes_as_recorded(model, name)

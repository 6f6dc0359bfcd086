"""Weight norm and the norm layers, with the cases that only resemble them."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import ckptcompat
from ckptcompat import IncompatibleError, MigrationWarning

from fixtures import models
from tests.support.helpers import (
    assert_computes_as_recorded,
    assert_same,
    fixture,
    grades,
    migrated,
    quietly,
    saved,
)

FORMS = [nn.utils.weight_norm, parametrizations.weight_norm]
STYLE = "0.3.1/instance_norm_affine"


@pytest.mark.parametrize("dim", [None, 0, 1])
@pytest.mark.parametrize("old_form", FORMS)
@pytest.mark.parametrize("new_form", FORMS)
def test_weight_norm_takes_the_form_of_the_model(old_form, new_form, dim):
    old, new = (
        form(form(nn.GRU(3, 2), "weight_hh_l0", dim), "weight_ih_l0", dim) for form in (old_form, new_form)
    )
    state = quietly(ckptcompat.migrate_state_dict, old.state_dict(), model=new)
    assert list(state) == list(new.state_dict())
    new.load_state_dict(state)
    x = torch.randn(4, 3)
    torch.testing.assert_close(new(x), old(x))


@pytest.mark.parametrize("form", FORMS)
def test_without_a_model_both_forms_stay(form):
    assert migrated(form(nn.Linear(2, 3), dim=None).state_dict())[1].changes == ()


@pytest.mark.parametrize(("to", "name"), [("2.0.1", "weight_g"), ("1.13", "weight_g"), ("2.1", "original0")])
@pytest.mark.parametrize("model", [None, models.vocoder_parametrized()], ids=["alone", "with model"])
def test_to_decides_which_names_the_release_can_hold(to, name, model):
    state, _ = migrated(models.vocoder_parametrized().state_dict(), to=to, model=model)
    assert list(state)[1].endswith(name)


def test_going_back_to_0_3_undoes_each_rule_in_turn():
    layer = models.Named(
        ("fc", parametrizations.weight_norm(nn.Linear(2, 2), dim=None)), ("bn", nn.BatchNorm1d(2))
    )
    with pytest.warns(MigrationWarning, match="lossy.*num_batches_tracked"):
        state = ckptcompat.migrate_state_dict(layer.state_dict(), to="0.3.1")
    assert state["fc.weight_g"].shape == (1,)
    assert "bn.num_batches_tracked" not in state
    assert state._metadata["bn"]["version"] == 1


@pytest.mark.parametrize(
    "shapes",
    [{"a_g": [1]}, {"a_g": [1, 1], "a_v": [1, 4]}, {"a_g": [1], "a_v": [1]}, {"a_g": [1], "b.a_v": [3, 3]}],
    ids=["no v", "dim=0 with one row", "one element", "v in another layer"],
)
def test_lookalikes_of_an_old_weight_g_keep_their_shape(shapes):
    state = {key: torch.ones(shape) for key, shape in shapes.items()}
    assert_same(migrated(state)[0], state)


class Product(nn.Module):
    def forward(self, a, b):
        return a * b

    def right_inverse(self, weight):
        return torch.ones(()), weight


def test_another_parametrization_with_two_tensors_is_not_weight_norm():
    model = parametrize.register_parametrization(nn.Linear(2, 2), "weight", Product())
    with pytest.raises(IncompatibleError):
        ckptcompat.load_state_dict(model, nn.utils.weight_norm(nn.Linear(2, 2), dim=None).state_dict())


def test_a_file_with_both_forms_is_a_collision():
    state = models.vocoder().state_dict() | models.vocoder_parametrized().state_dict()
    with pytest.raises(IncompatibleError, match="would both become"):
        ckptcompat.load_state_dict(models.vocoder_parametrized(), state, strict=False)


@pytest.mark.parametrize(("in_file", "in_model"), [((1,), ()), ((), (1,))])
def test_a_single_number_takes_the_models_shape(in_file, in_model):
    model = nn.ParameterDict({"scale": nn.Parameter(torch.zeros(in_model))})
    ckptcompat.load_state_dict(model, {"scale": torch.full(in_file, 3.0)})
    assert model["scale"].item() == 3


@pytest.mark.parametrize("name", ["0.3.1/dp_root", "0.4.0/conv_bn"])
def test_old_batch_norm_gets_a_counter_without_a_model(name):
    state, _ = migrated(fixture(name))
    assert_same(state["features.1.num_batches_tracked"], torch.tensor(0))
    assert list(state) == list(models.conv_net().state_dict())


def without_counter():
    state = nn.BatchNorm1d(2).state_dict()
    del state["num_batches_tracked"]
    return state


def test_what_may_be_a_frozen_batch_norm_gets_no_counter():
    state, report = migrated(saved(without_counter()))
    assert_same(state, without_counter())
    assert grades(report) == {("batch-norm-counter", "undecided")}


def test_a_model_gets_the_counter_that_its_version_promises():
    with pytest.raises(RuntimeError, match="num_batches_tracked"):
        nn.BatchNorm1d(2).load_state_dict(without_counter())
    nn.BatchNorm1d(2).load_state_dict(
        ckptcompat.migrate_state_dict(without_counter(), model=nn.BatchNorm1d(2))
    )


def test_instance_norm_statistics_stay_until_something_decides():
    state, report = migrated(fixture(STYLE))
    assert "norm.running_mean" in state
    assert ("instance-norm-stats", "undecided") in grades(report)


@pytest.mark.parametrize("options", [{"model": models.style_net()}, {"apply": ["instance-norm-stats:norm"]}])
def test_instance_norm_statistics_are_dropped_and_named(options):
    state, report = migrated(fixture(STYLE), **options)
    model = models.style_net()
    model.load_state_dict(state)
    assert_computes_as_recorded(model, STYLE)
    assert [c.keys for c in report.changes if c.grade == "lossy"] == [
        ("norm.running_mean", "norm.running_var")
    ]


def test_statistics_are_not_dropped_for_another_kind_of_layer():
    model = models.style_net()
    model.norm = nn.GroupNorm(2, 4)
    with pytest.raises(IncompatibleError, match="running_mean"):
        ckptcompat.load_state_dict(model, fixture(STYLE))


def test_statistics_that_a_newer_release_used_are_dropped_only_on_request():
    state = models.style_net(track_running_stats=True).state_dict()
    with pytest.raises(IncompatibleError, match=r'apply=\["instance-norm-stats"\]'):
        ckptcompat.load_state_dict(models.style_net(), state)
    report = quietly(ckptcompat.load_state_dict, models.style_net(), state, apply=["instance-norm-stats"])
    assert grades(report) == {("instance-norm-stats", "lossy")}


def test_turning_tracking_on_to_quiet_the_error_is_warned_about():
    with pytest.warns(MigrationWarning, match="instance-norm-tracking"):
        ckptcompat.load_state_dict(models.style_net(track_running_stats=True), fixture(STYLE))

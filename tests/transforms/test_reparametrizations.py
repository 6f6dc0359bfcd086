"""Every form of weight norm, spectral norm and pruning into every other, judged by what torch computes."""

import copy
from collections import OrderedDict
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import parametrizations, parametrize, prune

import ckptcompat
from ckptcompat import IncompatibleError, MigrationWarning, UsageError

from fixtures import models
from fixtures.models import Named
from tests.support.helpers import (
    assert_computes_as_recorded,
    assert_same,
    fixture,
    grades,
    jit,
    migrated,
    quietly,
    train_step,
)


def plain(layer, **_):
    return layer


WEIGHT_NORMS = {"hook": nn.utils.weight_norm, "parametrized": parametrizations.weight_norm, "plain": plain}
SPECTRAL_NORMS = {
    "hook": nn.utils.spectral_norm,
    "parametrized": parametrizations.spectral_norm,
    "plain": plain,
}
X = torch.linspace(-3, 3, 2 * 4 * 5).view(2, 4, 5).sin()


def net(form, **options):
    """Its channel counts are equal, so that no shape shows an axis."""
    return Named(
        ("down", form(nn.Conv1d(4, 4, 3), **options)), ("up", form(nn.ConvTranspose1d(4, 4, 2), **options))
    )


def trained(model, optimizer_class=optim.Adam):
    optimizer = optimizer_class(model.parameters(), lr=0.01)
    for _ in range(3):
        train_step(model, optimizer, X)
    return copy.deepcopy({"model": model.eval().state_dict(), "optimizer": optimizer.state_dict()})


def assert_loads_alike(state, new, old):
    new.load_state_dict(state)
    torch.testing.assert_close(new.eval()(X), old.eval()(X))


@pytest.mark.parametrize("old_form", WEIGHT_NORMS)
@pytest.mark.parametrize("new_form", WEIGHT_NORMS)
@pytest.mark.parametrize(("old_dim", "new_dim"), [(0, 0), (None, None), (1, 1), (2, -1), (None, 1)])
def test_weight_norm_from_any_form_to_any_other(old_form, new_form, old_dim, new_dim):
    old, new = net(WEIGHT_NORMS[old_form], dim=old_dim), net(WEIGHT_NORMS[new_form], dim=new_dim)
    state, report = migrated(trained(old)["model"], model=new)
    assert_loads_alike(state, new, old)
    # Only a plain weight, or what stock torch loads itself, leaves no doubt about the file's formula.
    is_proved = old_form == "plain" or (old_dim == new_dim and new_form in (old_form, "parametrized"))
    assert ({change.grade for change in report.changes} <= {"exact"}) == is_proved


@pytest.mark.parametrize("old_form", SPECTRAL_NORMS)
@pytest.mark.parametrize("new_form", SPECTRAL_NORMS)
def test_spectral_norm_from_any_form_to_any_other(old_form, new_form):
    old, new = net(SPECTRAL_NORMS[old_form]), net(SPECTRAL_NORMS[new_form])
    state, report = migrated(trained(old)["model"], model=new)
    assert_loads_alike(state, new, old)
    assert (("spectral-norm-fold", "lossy") in grades(report)) == (old_form == "plain" != new_form)


@pytest.mark.parametrize("forms", [WEIGHT_NORMS, SPECTRAL_NORMS], ids=["weight", "spectral"])
@pytest.mark.parametrize("old_form", ["hook", "parametrized"])
@pytest.mark.parametrize("new_form", ["hook", "parametrized", "plain"])
def test_without_a_model_an_option_chooses_the_form(forms, old_form, new_form):
    old = net(forms[old_form])
    assert_loads_alike(migrated(trained(old)["model"], form=new_form)[0], net(forms[new_form]), old)


@pytest.mark.parametrize("options", [{"form": "folded"}, {"form": "plain", "model": net(plain)}])
def test_a_form_that_is_unknown_or_beside_a_model_is_refused(options):
    with pytest.raises(UsageError, match="form="):
        migrated(net(plain).state_dict(), **options)


def test_an_unusual_axis_of_spectral_norm_is_asked_about_and_then_read_from_the_values():
    old = net(nn.utils.spectral_norm, dim=1)
    state = trained(old)["model"]
    with pytest.raises(IncompatibleError, match="which axis"):
        migrated(state, model=net(plain))
    assert_loads_alike(migrated(state, model=net(plain), apply="spectral-norm-fold")[0], net(plain), old)


def as_0_4_1(model):
    """It kept the weight of the last forward pass, which the step after it left behind."""
    state = OrderedDict((key, value) for key, value in model.state_dict().items() if not key.endswith("_v"))
    state |= {f"{name}.weight": getattr(model, name).weight.detach() for name in ("down", "up")}
    expected = net(plain)
    expected.load_state_dict(state, strict=False)
    return state, expected


@pytest.mark.parametrize("new_form", SPECTRAL_NORMS)
def test_the_spectral_norm_of_0_4_1_keeps_its_stale_weight(new_form):
    old, new = net(nn.utils.spectral_norm), net(SPECTRAL_NORMS[new_form])
    trained(old)
    old.down.weight.data[0, 0, 0] = 0
    state, expected = as_0_4_1(old)
    assert_loads_alike(migrated(state, model=new)[0], new, expected)


def test_a_downgrade_to_0_4_1_stores_the_weight():
    old = net(parametrizations.spectral_norm)
    state = quietly(ckptcompat.load, trained(old)["model"], to="0.4.1")
    assert {key for key in state if key.startswith("up.")} == {
        "up.bias",
        "up.weight_orig",
        "up.weight",
        "up.weight_u",
    }
    torch.testing.assert_close(state["up.weight"], old.up.weight)


@pytest.mark.parametrize("new_form", SPECTRAL_NORMS)
def test_the_spectral_norm_that_1_9_wrote(new_form):
    name, model = "1.9.1/spectral_norm_parametrized", models.discriminator(SPECTRAL_NORMS[new_form])
    ckptcompat.load_state_dict(model, fixture(name))
    assert_computes_as_recorded(model, name)


def test_the_spectral_norm_of_a_vector_gives_up_u_and_v():
    old, new = (
        net(nn.utils.spectral_norm, name="bias", dim=0),
        net(parametrizations.spectral_norm, name="bias", dim=0),
    )
    old(X)
    state, report = migrated(old.state_dict(), model=new)
    assert_loads_alike(state, new, old)
    assert grades(report) == {("spectral-norm-vector", "lossy")}


@pytest.mark.parametrize("form", WEIGHT_NORMS)
def test_the_old_meaning_of_dim_minus_one(form):
    name, model = "0.4.0/weight_norm_dim_minus1", models.plain_vocoder(partial(WEIGHT_NORMS[form], dim=-1))
    ckptcompat.load_state_dict(model, fixture(name), apply=["weight-norm-fold"] if form == "plain" else [])
    assert_computes_as_recorded(model, name)
    assert ("weight-norm-dim", "undecided") in grades(migrated(fixture(name))[1])


def test_a_slice_of_zeros_does_not_become_nan():
    old, new = net(plain), net(nn.utils.weight_norm)
    old.down.weight.data[1] = 0
    assert_loads_alike(migrated(old.state_dict(), model=new)[0], new, old)


def test_float16_is_folded_without_overflow_or_a_second_rounding():
    old, new = net(nn.utils.weight_norm), net(plain)
    old.down.weight_v.data *= 2000
    old.load_state_dict(state := {key: value.half() for key, value in old.state_dict().items()})
    assert_loads_alike(migrated(state, model=new)[0], new, old)


def pruned(layer, amount=0.5):
    return prune.random_unstructured(layer, "weight", amount)


@pytest.mark.parametrize("is_folding", [True, False])
def test_pruning_to_and_from_a_plain_weight(is_folding):
    old, new = net(pruned), net(plain) if is_folding else net(pruned, amount=0)
    if not is_folding:
        masks = [prune.remove(layer, "weight").weight != 0 for layer in old]
    state, _ = migrated(old.state_dict(), model=new)
    assert_loads_alike(state, new, old)
    assert is_folding or all(
        layer.weight_mask.equal(mask.float()) for layer, mask in zip(new, masks, strict=True)
    )


@pytest.mark.parametrize(
    "shapes",
    [
        {"fc.weight_orig": [4, 3], "fc.weight": [4, 3], "fc.weight_u": [4, 1, 1, 1]},
        {"fc.weight_g": [4], "fc.weight_v": [4, 3]},
        {"fc.weight_bar": [4, 3], "fc.weight_u": [4], "fc.weight_v": [3]},
        {"attn.bias_k": [1, 1, 4], "attn.bias_v": [1, 1, 4], "attn.pos_bias_u": [4], "attn.pos_bias_v": [4]},
        {"fc.weight_orig": [4, 3], "fc.weight_mask": [4]},
    ],
)
def test_authors_variants_are_left_alone(shapes):
    state = {key: torch.ones(shape) for key, shape in shapes.items()}
    result, report = migrated(state, form="plain")
    assert_same(result, state)
    assert report.changes == ()


def test_a_plain_weight_is_not_split_for_an_authors_own_g_and_v():
    model = nn.ParameterDict({"weight_g": torch.ones(4, 1), "weight_v": torch.ones(4, 3)})
    with pytest.raises(IncompatibleError, match="weight_g"):
        ckptcompat.load_state_dict(model, {"weight": torch.ones(4, 3)})


@pytest.mark.parametrize("optimizer_class", [optim.Adam, optim.Adagrad])
@pytest.mark.parametrize("keeps_metadata", [True, False])
@pytest.mark.parametrize("form", [nn.utils.weight_norm, parametrizations.spectral_norm])
def test_a_folded_weight_starts_anew_and_the_other_moments_stay(form, keeps_metadata, optimizer_class):
    old, new = net(form), net(plain)
    checkpoint, optimizer = trained(old, optimizer_class), optimizer_class(new.parameters())
    checkpoint["model"] = checkpoint["model"] if keeps_metadata else dict(checkpoint["model"])
    with pytest.warns(MigrationWarning, match=r"lossy.*start without moments.*down.weight, up.weight"):
        ckptcompat.load_state_dict(new, checkpoint, optimizer=optimizer)
    position = [name for name, _ in old.named_parameters()].index("up.bias")
    assert_same(optimizer.state[new.up.bias], checkpoint["optimizer"]["state"][position])
    train_step(new, optimizer, X)


def test_moments_follow_a_pruned_weight_to_its_new_place():
    old, new = net(pruned), net(plain)
    checkpoint, optimizer = trained(old), optim.Adam(new.parameters())
    quietly(ckptcompat.load_state_dict, new, checkpoint, optimizer=optimizer)
    assert_same(optimizer.state[new.up.weight]["exp_avg"], checkpoint["optimizer"]["state"][3]["exp_avg"])


def test_folding_without_a_model_says_that_the_optimizer_no_longer_fits():
    _, report = migrated(trained(net(nn.utils.weight_norm)), form="plain")
    assert ("optimizer/order", "undecided") in grades(report)


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


@pytest.mark.parametrize("form", [parametrizations.weight_norm, parametrizations.spectral_norm])
def test_a_parametrization_with_another_on_top_is_left_alone(form):
    stacked = net(lambda layer: parametrize.register_parametrization(form(layer), "weight", Doubled()))
    assert migrated(stacked.state_dict(), form="plain")[1].changes == ()
    for source, model in ((stacked, net(plain)), (net(getattr(nn.utils, form.__name__)), stacked)):
        with pytest.raises(IncompatibleError):
            ckptcompat.load_state_dict(model, source.state_dict())


def test_a_spectral_norm_is_not_renamed_into_one_along_another_axis():
    state = trained(net(nn.utils.spectral_norm, dim=1))["model"]
    with pytest.raises(IncompatibleError, match="another dim"):
        ckptcompat.load_state_dict(net(parametrizations.spectral_norm, dim=0), state)


def test_a_scripted_model_shows_its_transposed_convolutions():
    old, new = net(nn.utils.spectral_norm), jit().script(net(plain))
    assert_loads_alike(migrated(trained(old)["model"], model=new)[0], new, old)


@pytest.mark.parametrize("form", ["plain", "parametrized"])
def test_pruning_on_top_of_weight_norm(form):
    old = net(lambda layer: prune.random_unstructured(nn.utils.weight_norm(layer), "weight_v", 0.3))
    new = net(WEIGHT_NORMS[form])
    old(X)
    assert_loads_alike(migrated(old.state_dict(), model=new)[0], new, old)


def test_a_shared_layer_is_folded_into_one_parameter():
    old, new = (nn.Sequential(*[form(nn.Conv1d(4, 4, 1))] * 2) for form in (nn.utils.weight_norm, plain))
    quietly(ckptcompat.load_state_dict, new, trained(old), optimizer=optim.Adam(new.parameters()))
    torch.testing.assert_close(new(X), old(X))


@pytest.mark.parametrize(("dtype", "scale"), [(torch.half, 1e-9), (torch.float, 1e-25), (torch.float, 1e20)])
def test_a_row_of_any_size_survives_the_split_into_a_weight_norm(dtype, scale):
    old, new = nn.Linear(4, 3), nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)).to(dtype)
    old.weight.data[1] *= scale
    quietly(ckptcompat.load_state_dict, new, old.state_dict())
    torch.testing.assert_close(new.weight, old.weight.to(dtype), atol=0, rtol=4 * torch.finfo(dtype).eps)

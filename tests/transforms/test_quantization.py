"""Quantized layers and observers, against what 1.4.0 and 1.6.0 computed."""

import io

import numpy as np
import pytest
import torch
from torch.ao import quantization

import ckptcompat

from fixtures import models
from tests.support.helpers import fixture, migrated, quietly, reference, saved

pytestmark = pytest.mark.filterwarnings("ignore")
RELEASES = pytest.mark.parametrize("release", ["1.4.0", "1.6.0"])


def dynamic():
    return quantization.quantize_dynamic(models.mlp())


def without_overflow(layer, inputs, _):
    """A dynamic Linear's result. Before version 4 it uses 8 bits, which overflow on CPUs without VNNI."""
    (x,) = inputs
    levels = 255 if (layer.version or 0) < 4 else 127
    low, high = min(x.min().item(), 0), max(x.max().item(), 0)
    scale = (high - low) / levels
    x = torch.fake_quantize_per_tensor_affine(x, scale, round(-low / scale), 0, levels)
    return torch.nn.functional.linear(x, layer.weight().dequantize(), layer.bias())


def assert_output_as_recorded(model, name):
    recorded = np.load(reference(name))
    np.testing.assert_allclose(
        model.eval()(torch.tensor(recorded["input"])).detach(), recorded["output"], atol=1e-5
    )


@RELEASES
@pytest.mark.parametrize("keeps_metadata", [True, False])
def test_a_model_in_quantization_aware_training(release, keeps_metadata):
    name, model = f"{release}/qat", models.fake_quantized()
    source = fixture(name) if keeps_metadata else dict(torch.load(fixture(name), weights_only=False))
    model.load_state_dict(migrated(source, model=model)[0])
    assert_output_as_recorded(model.apply(quantization.disable_observer), name)


@RELEASES
def test_observers_that_had_seen_no_data_start_like_new_ones(release):
    model, fresh, x = models.fake_quantized(), models.fake_quantized(), torch.randn(4, 2, 2, 2)
    quietly(ckptcompat.load_state_dict, model, fixture(f"{release}/qat_unused"))
    fresh.load_state_dict(dict(model.named_parameters()), strict=False)
    assert model(x).equal(fresh(x))


@RELEASES
@pytest.mark.parametrize("keeps_metadata", [True, False])
def test_a_dynamically_quantized_model_without_a_target(release, keeps_metadata):
    name, model = f"{release}/quantized_dynamic", dynamic()
    source = fixture(name) if keeps_metadata else dict(torch.load(fixture(name), weights_only=False))
    model.load_state_dict(migrated(source)[0])
    for layer in (model.fc1, model.fc2):
        layer.register_forward_hook(without_overflow)
    assert_output_as_recorded(model, name)


def test_todays_quantized_model_survives_the_loss_of_its_metadata():
    old, new, x = dynamic(), dynamic(), torch.randn(3, 6)
    with pytest.raises(KeyError):
        dynamic().load_state_dict(dict(old.state_dict()))
    ckptcompat.load_state_dict(new, {"nested": (dict(old.state_dict()),)})
    assert new(x).equal(old(x))


def test_a_saved_eps_survives_the_loss_of_its_version():
    old, new = (
        models.Named(("activation_post_process", quantization.MinMaxObserver(eps=e))) for e in (0.25, 0.5)
    )
    new.load_state_dict(ckptcompat.migrate_state_dict(dict(old.state_dict())))
    assert new[0].eps.item() == 0.25


def test_buffers_that_merely_resemble_an_observers_are_left_alone():
    state = {"scaler.min_val": torch.ones(1), "scaler.max_val": torch.ones(1), "scaler.scale": torch.ones(1)}
    assert migrated(state)[1].changes == ()


def test_a_downgrade_has_the_keys_that_1_4_wrote():
    (model := models.fake_quantized())(torch.randn(4, 2, 2, 2))
    for name, today in (("qat", model), ("quantized_dynamic", dynamic())):
        written = torch.load(fixture(f"1.4.0/{name}"), weights_only=False)
        keys = {key for key in written if not key.startswith("5.")}
        assert set(quietly(ckptcompat.load, today.state_dict(), to="1.4")) == keys


def test_a_quantized_rnn_loads_from_memory_and_is_refused_from_a_file():
    old, new = (quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.LSTM(3, 3))) for _ in range(2))
    with pytest.raises(ckptcompat.IncompatibleError, match="cannot be rebuilt"):
        ckptcompat.load_state_dict(new, io.BytesIO(saved(old.state_dict())))
    ckptcompat.load_state_dict(new, old.state_dict())
    x = torch.randn(2, 1, 3)
    assert new(x)[0].equal(old(x)[0])

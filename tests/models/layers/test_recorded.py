"""Layers that real releases pickled, against what those releases computed."""

import copy
import functools
import io
import warnings
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import ckptcompat

from fixtures import write_layers
from tests.support.helpers import FIXTURES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::UserWarning:fixtures")

archive = functools.cache(lambda stem: zipfile.ZipFile(FIXTURES / "layers" / f"{stem}.zip"))
CASES = [
    (path.stem, name.removesuffix(".pth"))
    for path in sorted((FIXTURES / "layers").glob("*.zip"))
    for name in archive(path.stem).namelist()
    if name.endswith(".pth")
]
# No other layer may give a warning.
NOTICES = {
    ("settings-1.2.0", "changed(BatchNorm1d(4), track_running_stats=False)"): "layer/batch-norm-untracked",
    ("settings-1.2.0", "Dropout3d(0.2)"): "layer/dropout-3d",
    ("settings-1.8.1", "Dropout3d(0.2)"): "layer/dropout-3d",
    ("settings-1.8.1", "Dropout2d(0.3)"): "layer/dropout-2d",
    ("1.9.1", "Dropout2d"): "layer/dropout-2d",
}


def load(stem, name):
    file = io.BytesIO(archive(stem).read(f"{name}.pth"))
    if (stem, name) not in NOTICES:
        return ckptcompat.torch_load(file)
    with pytest.warns(ckptcompat.MigrationWarning, match=NOTICES[stem, name]):
        return ckptcompat.torch_load(file)


def assert_as_recorded(layer, stem, name):
    recorded = dict(np.load(io.BytesIO(archive(stem).read(f"{name}.npz"))))
    inputs = [torch.from_numpy(recorded.pop(key)) for key in sorted(recorded) if key.startswith("input")]
    seen = write_layers.observe(layer, inputs)
    for key, expected in recorded.items():
        np.testing.assert_allclose(seen[key], expected, atol=2e-5, rtol=1e-4, err_msg=key)


def saved_again(layer):
    torch.save(layer, file := io.BytesIO())
    file.seek(0)
    return file


@pytest.mark.parametrize(("stem", "name"), CASES)
def test_a_layer_computes_and_trains_as_it_did(stem, name):
    layer = load(stem, name)
    assert type(layer).__name__ in repr(layer)
    layer.load_state_dict(layer.state_dict())
    copies = [
        copy.deepcopy(layer).to(torch.float64).to("cpu", torch.float32),
        torch.load(saved_again(layer), weights_only=False),
        ckptcompat.torch_load(saved_again(layer)),
    ]
    for each in (layer, *copies):
        assert_as_recorded(each, stem, name)


@pytest.mark.parametrize(
    ("name", "remove"),
    [
        ("weight_norm(Linear(4, 3), dim=1)", nn.utils.remove_weight_norm),
        ("spectral_norm(Linear(4, 3), n_power_iterations=2)", nn.utils.remove_spectral_norm),
        (
            next(name for _, name in CASES if "ln_structured" in name),
            lambda layer: prune.remove(layer, "weight"),
        ),
    ],
)
def test_torch_takes_a_hook_off(name, remove):
    layer, x = load("settings-1.8.1", name).eval(), torch.randn(2, 4)
    before = layer(x)
    remove(layer)
    assert set(layer.state_dict()) == {"weight", "bias"}
    torch.testing.assert_close(layer(x), before)


def test_a_hook_that_is_added_later_takes_no_old_one_s_place(monkeypatch):
    monkeypatch.setattr(torch.utils.hooks.RemovableHandle, "next_id", 0)
    layer = load("settings-1.8.1", "weight_norm(Linear(4, 3), dim=1)")
    for _ in range(50):
        layer.register_forward_pre_hook(lambda *_: None)
    assert len(layer._forward_pre_hooks) == 51


def test_a_layer_of_today_comes_back_as_it_is():
    names = vars(nn) | vars(write_layers) | vars(nn.utils)
    for expression, _ in write_layers.cases():
        if "'same'" in expression or "Parallel" in expression or "fused" in expression:
            continue
        layer = eval(expression, names)
        with warnings.catch_warnings():
            warnings.simplefilter("error", ckptcompat.MigrationWarning)
            loaded = ckptcompat.torch_load(saved_again(layer))
        assert repr(loaded) == repr(layer)
        assert vars(loaded).keys() == vars(layer).keys(), expression
        torch.testing.assert_close(loaded.state_dict(), layer.state_dict(), rtol=0, atol=0)

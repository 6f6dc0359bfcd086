"""A model that DeepSpeed holds. The classes here have the fields that those of DeepSpeed 0.20 have."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from ckptcompat import IncompatibleError, load_state_dict

from tests.support.helpers import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::ckptcompat.MigrationWarning")


class Engine(nn.Module):
    def __init__(self, module, optimizer):
        super().__init__()
        self.module, self.optimizer = module, optimizer


class Mastering:
    __module__ = "deepspeed.runtime"

    def __init__(self, optimizer, field="bit16_groups"):
        self.optimizer = optimizer
        setattr(self, field, [group["params"] for group in optimizer.param_groups])


@pytest.fixture(autouse=True)
def _deepspeed(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", SimpleNamespace(DeepSpeedEngine=Engine))


def training():
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2).requires_grad_(False))
    return model, torch.optim.Adam(model[0].parameters())


@pytest.mark.parametrize("field", ["bit16_groups", "bf16_groups", "fp16_groups"])
def test_weights_with_master_copies_are_refused_while_the_engine_lives(field):
    (model, optimizer), source = training(), training()[0].state_dict()
    engine = Engine(model, Mastering(optimizer, field))
    for target in (engine, model):
        with pytest.raises(IncompatibleError, match=r"before deepspeed\.initialize") as caught:
            load_state_dict(target, source)
        assert [name[-6:] for name in caught.value.findings[0].names] == ["weight", "0.bias"]
    assert not torch.equal(model[0].weight, source["0.weight"])
    engine._destroyed = True
    load_state_dict(model, source)
    assert_same(model.state_dict(), source)


def test_what_has_no_master_copy_is_loaded():
    (model, optimizer), old = training(), training()[0]
    engine = Engine(model, Mastering(optimizer))
    load_state_dict(model[1], old[1].state_dict())
    assert_same(model[1].state_dict(), old[1].state_dict())
    engine.optimizer = optimizer  # Stage 0 in float32.
    load_state_dict(
        engine, {"model": old.state_dict(), "optimizer": optimizer.state_dict()}, optimizer=optimizer
    )
    assert_same(model.state_dict(), old.state_dict())


def test_its_optimizer_is_refused_under_any_wrapper():
    model, optimizer = training()
    source = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    engine = Engine(model, Mastering(optimizer))
    for holder in (optimizer, engine.optimizer, SimpleNamespace(optimizer=engine.optimizer)):
        with pytest.raises(IncompatibleError, match=r"engine\.load_checkpoint"):
            load_state_dict(training()[0], source, optimizer=holder)


def test_partitioned_weights_are_refused_until_they_are_gathered():
    model, source = nn.Linear(2, 3), nn.Linear(2, 3).state_dict()
    vars(model.weight).update(ds_id=0, ds_shape=model.weight.shape)
    model.weight.data = torch.empty(0)
    with pytest.raises(IncompatibleError, match="GatheredParameters"):
        load_state_dict(model, source)
    model.weight.data = torch.empty(3, 2)
    load_state_dict(model, source)
    assert_same(model.state_dict(), source)

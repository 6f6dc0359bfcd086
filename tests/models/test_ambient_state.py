"""What the caller has set in torch changes no result, and is still set afterwards."""

import io
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import ckptcompat
from ckptcompat.core.dtypes import DTYPES
from ckptcompat.pipeline import opening
from ckptcompat.tensors.lazy import computed

from tests.support.helpers import assert_same, migrated, quietly, saved


@contextmanager
def setting(set_value, value, usual):
    set_value(value)
    try:
        yield
    finally:
        set_value(usual)


STATES = {
    "autocast": lambda: torch.autocast("cpu"),
    "device context": lambda: torch.device("meta"),
    "default device": lambda: setting(torch.set_default_device, "meta", None),
    "default dtype": lambda: setting(torch.set_default_dtype, torch.bfloat16, torch.float32),
    "inference": torch.inference_mode,
    "no_grad": torch.no_grad,
    "precision": lambda: setting(torch.set_float32_matmul_precision, "medium", "highest"),
}
pytestmark = pytest.mark.parametrize("state", STATES.values(), ids=STATES)


def observed():
    """What torch does now, as far as it shows."""
    grid = torch.linspace(1, 2, 64 * 64, dtype=torch.float32, device="cpu").view(64, 64)
    made = torch.zeros(1)
    return (grid @ grid).tolist(), made.dtype, made.device, made.is_inference(), torch.is_grad_enabled()


def test_a_fold_gives_what_the_layer_computed(state):
    old, new = nn.utils.spectral_norm(nn.Linear(96, 64)), nn.Linear(96, 64)
    for mode in (True, True, False):
        old.train(mode)(torch.ones(96))
    data = saved(old.state_dict())
    with state():
        before = observed()
        quietly(ckptcompat.load_state_dict, new, io.BytesIO(data))
        results = [
            quietly(ckptcompat.load, io.BytesIO(data), form="plain"),
            quietly(ckptcompat.migrate_state_dict, old.state_dict(), model=new),
        ]
        ckptcompat.migrate(io.BytesIO(data), "plain.pth", form="plain")
        assert observed() == before
    for result in (new.state_dict(), *results, torch.load("plain.pth")):
        torch.testing.assert_close(result["weight"], old.weight, rtol=1e-6, atol=0)


def test_a_formula_runs_as_in_a_fresh_interpreter(state):
    seen, usual = [], observed()
    tensor = computed(DTYPES["float32"], (1,), lambda: seen.append(observed()) or torch.ones(1))
    with state():
        tensor.storage.check()
    assert seen == [usual]


def test_the_checks_of_values_still_decide(state):
    weight = torch.zeros(2, 2)
    model = nn.ParameterDict({"a": weight, "b": weight.t()})
    values = torch.arange(4.0).view(2, 2)
    good, bad = {"a": values, "b": values.t().clone()}, {"a": values, "b": values.clone()}
    with state():
        for call in (ckptcompat.load, ckptcompat.migrate_state_dict, migrated):
            call(good, model=model)
            with pytest.raises(ckptcompat.IncompatibleError, match="ties"):
                call(bad, model=model)
        ckptcompat.load_state_dict(model, good)
    assert_same(weight, values)


def test_rules_decide_under_the_defaults(state, monkeypatch):
    seen, usual, plan = [], observed(), opening.plan
    monkeypatch.setattr(opening, "plan", lambda *args, **kw: seen.append(observed()) or plan(*args, **kw))
    data = saved({"a": torch.ones(1)})
    with state():
        ckptcompat.migrate(io.BytesIO(data), "new.pth")
    assert seen == [usual]


def test_sparse_tensors_are_compared(state):
    one, other = (io.BytesIO(saved({"a": (torch.eye(2) * factor).to_sparse()})) for factor in (1, 3))
    with state():
        assert ckptcompat.diff(one, other).changed[0].largest_difference == 2


def test_a_meta_model_can_train_afterwards(state):
    model, data = nn.Linear(2, 2, device="meta"), saved(nn.Linear(2, 2).state_dict())
    with state():
        ckptcompat.load_state_dict(model, io.BytesIO(data))
    model(torch.ones(2, requires_grad=True)).sum().backward()
    torch.optim.SGD(model.parameters()).step()
    assert model.weight.grad.equal(torch.ones(2, 2))

"""`migrate(format="dcp")` names the moments of a GPT-2 that was trained with and without decay."""

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import ckptcompat

from tests.support.adapters import TOKENS, gpt2
from tests.support.helpers import quietly

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
SPARED = {
    "vectors": lambda name, parameter: parameter.ndim < 2,
    "biases": lambda name, _: "bias" in name,
    "embeddings too": lambda name, parameter: parameter.ndim < 2 or ".w" in name[:13],
    "unusual": lambda name, _: "ln_1.bias" in name,
}


def training(spared, order=list):
    named = order((model := gpt2()).named_parameters())
    groups = [[p for name, p in named if SPARED[spared](name, p) == is_spared] for is_spared in (False, True)]
    return model, torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0.0}])


def migrated(model, optimizer, is_tied=True):
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    weights = {key: value if is_tied else value.clone() for key, value in model.state_dict().items()}
    torch.save({"model": weights, "optimizer": optimizer.state_dict()}, "in.pth")
    report = ckptcompat.migrate("in.pth", "out", format="dcp", model=gpt2())
    return [c.grade for c in report.changes if (c.rule, c.path) == ("write/format", "optimizer")]


@pytest.mark.parametrize("spared", ["vectors", "biases", "embeddings too"])
@pytest.mark.parametrize(("order", "is_tied"), [(list, True), (list, False), (sorted, True)])
def test_the_usual_splits_are_named_as_torch_names_them(spared, order, is_tied):
    run = training(spared, order)
    assert migrated(*run, is_tied) == ["assumed"]
    dcp_to_torch_save("out", "out.pth")
    actual, expected = torch.load("out.pth")["optimizer"], get_optimizer_state_dict(*run)
    torch.testing.assert_close(actual["state"], expected["state"], rtol=0, atol=0)
    assert actual["param_groups"] == expected["param_groups"]


@pytest.mark.parametrize(("spared", "order", "is_tied"), [("unusual", list, True), ("biases", sorted, False)])
def test_the_advice_works_where_nothing_decides(spared, order, is_tied):
    run = training(spared, order)
    assert migrated(*run, is_tied) == ["undecided"]
    model, optimizer = training(spared, order)
    quietly(ckptcompat.load_state_dict, model, "in.pth", optimizer=optimizer)
    actual, expected = get_optimizer_state_dict(model, optimizer), get_optimizer_state_dict(*run)
    torch.testing.assert_close(actual["state"], expected["state"], rtol=0, atol=0)

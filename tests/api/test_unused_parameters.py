"""`find_unused_parameters` predicts which gradients a real backward pass leaves None."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from ckptcompat import UsageError, find_unused_parameters, keep_unused_gradients_none

from tests.support.helpers import assert_same, snapshot

STEPS = {
    "call": lambda layer, h: layer(h),
    "square": lambda layer, h: (lambda y: y * y)(layer(h).tanh()),
    "residual": lambda layer, h: h + layer(h),
    "discard": lambda layer, h: (layer(h), h)[1],
    "detach": lambda layer, h: layer(h).detach().requires_grad_(),
    "times zero": lambda layer, h: h + 0 * layer(h),
    "weight only": lambda layer, h: h @ layer.weight,
    "checkpoint": lambda layer, h: checkpoint(layer, h, use_reentrant=False),
    "reentrant checkpoint": lambda layer, h: checkpoint(layer, h, use_reentrant=True),
}


@given(st.lists(st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 4)), max_size=8))
def test_it_agrees_with_backward(program):
    layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(5))
    layers[3].weight = layers[0].weight
    layers[4].bias.requires_grad_(False)
    h = torch.randn(3, 2, requires_grad=True)
    for step, index in program:
        h = STEPS[step](layers[index], h)
    loss = h.sum()
    predicted = find_unused_parameters(layers, loss)
    assert all(parameter.grad is None for parameter in layers.parameters())
    loss.backward()
    assert predicted == [name for name, p in layers.named_parameters() if p.requires_grad and p.grad is None]


def test_a_loss_without_a_graph():
    model = nn.Linear(1, 1)
    assert find_unused_parameters(model, torch.zeros(())) == ["weight", "bias"]
    assert find_unused_parameters(model, model.bias) == ["weight"]


def test_a_graph_deeper_than_the_stack():
    model = nn.Linear(1, 1)
    h = model.bias
    for _ in range(3000):
        h = h * h
    assert find_unused_parameters(model, h) == ["weight"]


def test_looking_into_a_checkpoint_changes_no_buffer_and_no_random_state():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout())
    loss = checkpoint(model, torch.randn(4, 2, requires_grad=True), use_reentrant=True).sum()
    before = snapshot(model), torch.get_rng_state()
    assert find_unused_parameters(model, loss) == []
    assert_same((snapshot(model), torch.get_rng_state()), before)


def test_the_remedy_changes_nothing_on_one_device():
    model = nn.DataParallel(nn.Linear(1, 1), device_ids=[0] if torch.cuda.is_available() else None)
    keep_unused_gradients_none(model)
    model(torch.ones(3, 1)).sum().backward()
    assert model.module.bias.grad.item() == 3


@pytest.mark.parametrize(
    "call",
    [
        lambda: find_unused_parameters(nn.Linear(1, 1), 0.5),
        lambda: find_unused_parameters(torch.zeros(()), nn.Linear(1, 1)),
        lambda: keep_unused_gradients_none(nn.Sequential(nn.DataParallel(nn.Linear(1, 1)))),
    ],
)
def test_wrong_arguments(call):
    with pytest.raises(UsageError):
        call()


def test_an_input_that_a_checkpointed_part_ignores_is_unused():
    model, x = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)), torch.ones(2, 4)
    loss = checkpoint(lambda y, _: model[2](y), model[0](x), model[1](x), use_reentrant=True).sum()
    found = find_unused_parameters(model, loss)
    loss.backward()
    assert found == [name for name, p in model.named_parameters() if p.grad is None] == ["1.weight", "1.bias"]

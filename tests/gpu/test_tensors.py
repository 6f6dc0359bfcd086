"""Tensors, models and optimizers that the caller holds on a GPU."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ckptcompat

from fixtures import models
from tests.gpu.machine import PAIR, needs_one
from tests.support.healthy_models import Net
from tests.support.verifying import summary, verified

pytestmark = [pytest.mark.slow, needs_one]


@pytest.mark.parametrize("devices", ["cpu", "auto", PAIR])
def test_verify_takes_a_checkpoint_and_an_input_on_a_gpu(devices):
    state, x = models.mlp().cuda().state_dict(), torch.randn(5, 6).cuda()
    assert summary(verified(models.mlp, state, inputs=[x], devices=devices)) == ("pass", set())


def test_verify_takes_an_argument_of_the_model_on_a_gpu():
    def factory(scale):
        return Net(lambda self, x: self.fc(x) * self.scale, buffers={"scale": scale.clone})

    report = verified(factory, inputs=["5x4"], model_args={"scale": torch.ones(4).cuda()}, devices="auto")
    assert summary(report) == ("pass", set())


def test_an_input_function_may_return_tensors_on_a_gpu():
    def inputs():
        return torch.randn(2, 6, device="cuda" if torch.cuda.is_available() else "cpu")

    assert summary(verified(models.mlp, inputs=inputs, devices=PAIR)) == ("pass", set())


def step(model, optimizer, x):
    optimizer.zero_grad()
    model(x.to(model.fc1.weight.device)).square().mean().backward()
    optimizer.step()


@pytest.mark.filterwarnings("ignore::ckptcompat.MigrationWarning")  # It tells of the other kernel.
@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}], ids=str)
def test_training_from_the_cpu_goes_on_on_a_gpu(options):
    original, model, x = models.mlp(), models.mlp().cuda(), torch.randn(5, 6)
    before = torch.optim.Adam(original.parameters(), lr=0.1)
    step(original, before, x)
    torch.save({"model": original.state_dict(), "optimizer": before.state_dict()}, "run.pth")

    optimizer = torch.optim.Adam(model.parameters(), **options)
    ckptcompat.load_state_dict(model, "run.pth", optimizer=optimizer)
    assert options.items() <= optimizer.param_groups[0].items()
    step(original, before, x)
    step(model, optimizer, x)
    assert all(parameter.is_cuda for parameter in model.parameters())
    reached = {key: value.cpu() for key, value in model.state_dict().items()}
    torch.testing.assert_close(reached, dict(original.state_dict()), rtol=1e-3, atol=1e-4)


def test_a_file_from_a_gpu_loads_on_the_cpu():
    original, model = models.mlp(), models.mlp()
    torch.save(copy.deepcopy(original).cuda().state_dict(), "gpu.pth")
    ckptcompat.load_state_dict(model, "gpu.pth")
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)


def test_layers_that_the_gpus_generator_dropped_are_unused():
    layers = nn.ModuleList(nn.Linear(2, 2, bias=False) for _ in range(24)).cuda()

    def some(x):
        for layer in layers:
            x = x + layer(x) if torch.rand((), device=x.device) < 0.5 else x
        return x

    loss = checkpoint(some, torch.ones(2, device="cuda").requires_grad_(), use_reentrant=True).sum()
    unused = ckptcompat.find_unused_parameters(layers, loss)
    loss.backward()
    assert unused == [name for name, parameter in layers.named_parameters() if parameter.grad is None]

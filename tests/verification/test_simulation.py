"""Under the simulation, torch's own DataParallel does what it does on real GPUs. There the same tests run."""

import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.parallel import gather, scatter

import ckptcompat
from ckptcompat.verification.simulation.patches import simulated_gpus

from fixtures import models
from tests.support.healthy_models import Net
from tests.support.helpers import MAIN, fixture, quietly

REAL = pytest.param(
    "real", marks=pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two real GPUs")
)


@pytest.fixture(params=["simulated", REAL])
def two_gpus(request):
    with simulated_gpus(2) if request.param == "simulated" else nullcontext():
        yield


pytestmark = pytest.mark.usefixtures("two_gpus")


@pytest.mark.parametrize(
    "ids", [[0, 1], [1, 0], [torch.device("cuda:1"), torch.device("cuda:0")], [1], [0, 0]]
)
def test_any_order_of_devices_computes_what_the_cpu_does(ids):
    model, x = models.mlp(), torch.randn(5, 6)
    expected = model(x)
    (slope,) = torch.autograd.grad(expected.square().sum(), model.fc1.weight)
    first = torch.device("cuda", ids[0]) if isinstance(ids[0], int) else ids[0]
    output = nn.DataParallel(model.to(first), ids)(x)
    output.square().sum().backward()
    assert output.device == model.fc1.weight.grad.device == first
    assert torch.allclose(output.cpu(), expected, atol=1e-5)
    assert torch.allclose(model.fc1.weight.grad.cpu(), slope, atol=1e-5)


def test_the_output_device_can_be_another_gpu_or_the_cpu():
    model, x = models.mlp().cuda(), torch.randn(4, 6)
    assert nn.DataParallel(model, [0, 1], output_device=1)(x).get_device() == 1
    assert gather(scatter(x, [0, 1]), "cpu").equal(x)


def test_parameters_must_be_on_the_first_device():
    with pytest.raises(RuntimeError, match="must have its parameters and buffers on device cuda:0"):
        nn.DataParallel(models.mlp().cuda(1), [0, 1])(torch.randn(4, 6))


def test_an_exception_keeps_its_type_and_names_its_replica():
    model = Net(lambda self, x: self.fc(x) * (1 / (1 - x.get_device()))).cuda()
    with pytest.raises(ZeroDivisionError, match="replica 1 on device 1"):
        nn.DataParallel(model, [0, 1])(torch.randn(4, 4))


def test_no_grad_reaches_the_replicas():
    model = Net(lambda self, x: x.new_full([1], torch.is_grad_enabled())).cuda()
    with torch.no_grad():
        assert nn.DataParallel(model, [0, 1])(torch.randn(4, 4)).tolist() == [0, 0]


def test_a_buffer_that_requires_grad_receives_it():
    model = Net(lambda self, x: x * self.gain).cuda()
    model.register_buffer("gain", torch.ones(4, device="cuda", requires_grad=True))
    x = torch.randn(5, 4)
    nn.DataParallel(model, [0, 1])(x).sum().backward()
    assert torch.allclose(model.gain.grad.cpu(), x.sum(0), atol=1e-5)


def test_sparse_gradients_stay_sparse():
    model = nn.Embedding(3, 1, sparse=True).cuda()
    nn.DataParallel(model, [0, 1])(torch.tensor([0, 2, 2, 2])).sum().backward()
    assert model.weight.grad.is_sparse
    assert model.weight.grad.to_dense().flatten().tolist() == [1, 0, 3]


@pytest.mark.slow
def test_first_and_second_derivatives_through_replicas_match_finite_differences():
    parallel = nn.DataParallel(nn.Sequential(nn.Linear(2, 2), nn.Tanh()).double().cuda(), [0, 1])
    x = torch.randn(3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: parallel(x).cpu(), x)
    assert torch.autograd.gradgradcheck(lambda x: parallel(x).cpu(), x)


def test_a_call_leaves_no_reference_cycle():
    replicas = []
    model = Net(lambda self, x: replicas.append(weakref.ref(self)) or self.fc(x)).cuda()
    gc.disable()
    try:
        nn.DataParallel(model, [0, 1])(torch.randn(4, 4))
        assert [replica() for replica in replicas] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("operation", "is_allowed"),
    [
        (lambda gpu: gpu * torch.tensor(2.0), True),
        (lambda gpu: gpu[torch.tensor([0])], True),
        (lambda gpu: gpu.copy_(torch.ones(2, device="cuda:1")), True),
        (lambda gpu: gpu + torch.ones(2), False),
        (lambda gpu: gpu + torch.ones((), device="cuda:1"), False),
        (lambda gpu: gpu + torch.ones(4, device="cuda:1").data[:2].sin(), False),
        (lambda gpu: torch.tensor(0.0).add_(gpu.sum()), False),
        (lambda gpu: torch.ones(2) * gpu.sum(), False),
        (lambda gpu: torch.ones(2)[gpu.long()], False),
        (lambda gpu: nn.utils.rnn.pack_padded_sequence(gpu.expand(1, 2), gpu.long()), False),
    ],
)
def test_which_devices_may_meet(operation, is_allowed):
    with nullcontext() if is_allowed else pytest.raises(RuntimeError, match=r"device|CPU"):
        operation(torch.ones(2, device="cuda:0"))


@pytest.mark.slow
def test_a_weight_norm_without_a_dim_from_0_3_trains_as_on_one_device():
    alone, replicated, x = models.vocoder(), models.vocoder(), torch.randn(5, 4, 5)
    for model in (alone, replicated):
        quietly(ckptcompat.load_state_dict, model, fixture(MAIN))
    start = alone.pre.weight_g.item()
    for model in (alone, nn.DataParallel(replicated.cuda(), [0, 1])):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for _ in range(5):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    assert replicated.pre.weight_g.shape == ()
    assert abs(alone.pre.weight_g.item() - start) > 1e-3
    for one, other in zip(alone.parameters(), replicated.parameters(), strict=True):
        assert torch.allclose(one, other.cpu(), atol=1e-3)


def drifting():
    """`down` has a gradient of exactly zero, `spare` has none, and `odd` has one in one replica only."""

    def forward(self, x):
        return self.fc(x) + 0 * self.down(x) + (self.odd(x) if len(x) % 2 else 0)

    return Net(forward, **{name: lambda: nn.Linear(4, 4) for name in ("down", "spare", "odd")}).cuda()


@pytest.mark.parametrize("has_remedy", [False, True])
def test_the_remedy_stops_an_unused_layer_from_drifting(has_remedy):
    model = drifting()
    parallel, before = nn.DataParallel(model, [0, 1]), model.spare.weight.clone()
    if has_remedy:
        ckptcompat.keep_unused_gradients_none(parallel)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
    for _ in range(5):
        optimizer.zero_grad()
        parallel(torch.randn(5, 4)).square().mean().backward()
        optimizer.step()
    assert model.spare.weight.equal(before) == has_remedy
    assert model.down.weight.grad.count_nonzero() == 0
    assert model.odd.weight.grad.count_nonzero() > 0


def test_the_remedy_keeps_what_was_accumulated_and_can_be_removed():
    model = drifting()
    parallel, handle = nn.DataParallel(model, [0, 1]), ckptcompat.keep_unused_gradients_none(model)
    for rows in (5, 4):
        parallel(torch.randn(rows, 4)).sum().backward()
    assert (model.odd.bias.grad.tolist(), model.fc.bias.grad.tolist()) == ([3] * 4, [9] * 4)
    assert model.spare.bias.grad is None
    handle.remove()
    parallel(torch.randn(4, 4)).sum().backward()
    assert model.spare.bias.grad.tolist() == [0] * 4


def test_unused_parameters_are_found_through_the_broadcast():
    model = drifting()
    model.fc.weight.requires_grad_(False)
    parallel = nn.DataParallel(model, [0, 1])
    loss = parallel(torch.randn(5, 4)).sum()
    assert ckptcompat.find_unused_parameters(parallel, loss) == ["module.spare.weight", "module.spare.bias"]

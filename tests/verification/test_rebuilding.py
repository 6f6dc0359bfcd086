"""Later models are quick to make, and each is what building and loading with stock torch gives."""

import gc
from collections import Counter
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch import nn

from ckptcompat.verification.call import VerifyCall
from ckptcompat.verification.devices import DeviceSet
from ckptcompat.verification.model_under_test import ModelUnderTest
from ckptcompat.verification.replicas.checks import ReplicaChecks
from ckptcompat.verification.replicas.runs import ReplicaRuns
from ckptcompat.verification.report_builder import ModelTraits
from ckptcompat.verification.simulation.fake_gpus import paused, tag_of
from ckptcompat.verification.simulation.patches import simulated_gpus

from tests.support.faulty_models import changed
from tests.support.healthy_models import Net, net

X = torch.linspace(-1, 1, 20).view(5, 4)
ANCHORS = {}
pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated", "ignore:.*CUDA is not available")


def setting(forward, **makers):
    return changed(forward, lambda model: vars(model).update((k, make(model)) for k, make in makers.items()))


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    return model


def noisy_buffer(model):
    model.register_buffer("noise", torch.empty(4).normal_(), persistent=False)


def counting(self, x):
    self.calls.append(1)
    self.notes["steps"] += 1
    self.is_warm, was_warm = True, self.is_warm
    self.seen.add_(1)
    self.fc.weight.data.mul_(2)
    return self.fc(x) * len(self.calls) + self.notes["steps"] + was_warm + self.seen


def filling_a_cache(model):
    model.register_load_state_dict_post_hook(lambda m, _: setattr(m, "gain", m.fc.bias.sum().item()))
    model.gain = 1.0


def closing_over_a_copy(model):
    start = model.fc.bias.detach().clone()
    model.shift = lambda y: y + start


def anchored(model):
    ANCHORS["bias"] = model.fc.bias.detach().clone()


# By name: the factory, and whether later models do without initialising and loading.
MODELS = {
    "tied": (tied, True),
    "batch norm": (lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), True),
    "hooked": (changed(lambda s, x: s.fc(x), lambda m: m.register_forward_hook(lambda *a: a[2] * 2)), True),
    "rnn": (net(lambda s, x: s.rnn(x)[0], rnn=partial(nn.LSTM, 4, 3)), True),
    "unsaved buffer": (changed(lambda s, x: s.fc(x) + s.noise, noisy_buffer), True),
    "random attribute": (net(lambda s, x: s.fc(x) + s.noise, noise=lambda: torch.empty(4).normal_()), True),
    "unregistered layer": (net(lambda s, x: s.more[0](s.fc(x)), more=lambda: [nn.Linear(4, 4)]), True),
    "state": (
        net(counting, calls=list, notes=Counter, is_warm=False, buffers={"seen": lambda: torch.zeros(4)}),
        True,
    ),
    "view": (setting(lambda s, x: x @ s.turned, turned=lambda m: m.fc.weight.data.T), False),
    "NumPy view": (
        setting(lambda s, x: x * torch.tensor(s.array), array=lambda m: m.fc.bias.detach().numpy()),
        False,
    ),
    "number from a weight": (setting(lambda s, x: x * s.gain, gain=lambda m: m.fc.bias.sum().item()), False),
    "closure": (changed(lambda s, x: s.shift(s.fc(x)), closing_over_a_copy), False),
    "global": (changed(lambda s, x: s.fc(x) + ANCHORS["bias"], anchored), False),
    "load hook": (changed(lambda s, x: s.fc(x) * s.gain, filling_a_cache), False),
    "weight norm": (lambda: nn.utils.weight_norm(nn.Linear(4, 4)), False),
}


@contextmanager
def under_test(factory, state=None, devices=None, inputs=("5x4",), traits=None, **options):
    call = VerifyCall(factory, state, inputs=list(inputs), **options)
    tested = ModelUnderTest(call, traits or ModelTraits(trains=True), devices or DeviceSet([]))
    with tested.running():
        yield tested


def by_stock_torch(factory, state):
    torch.manual_seed(0)
    model = factory()
    if state:
        model.load_state_dict(state, strict=False)
    return model(X)


@pytest.mark.parametrize("lazily", [False, True])
@pytest.mark.parametrize("has_checkpoint", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_each_model_is_as_if_built_and_loaded(name, has_checkpoint, lazily, monkeypatch):
    factory, is_quick = MODELS[name]
    torch.manual_seed(5)
    state = factory().state_dict() if has_checkpoint else None
    expected, loads, load = by_stock_torch(factory, state), [], ModelUnderTest.load
    monkeypatch.setattr(ModelUnderTest, "load", lambda *args: loads.append(load(*args)))
    with under_test(factory, state) as tested:
        for _ in range(3):
            assert torch.equal(tested.fresh(training=True, lazily=lazily)(X), expected)
    assert len(loads) == (0 if state is None else 1 if is_quick else 3)


@pytest.mark.parametrize("is_complete", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_later_stage_initialises_only_if_it_has_to(name, is_complete, monkeypatch):
    factory, is_quick = MODELS[name]
    torch.manual_seed(5)
    state, options = factory().state_dict(), {}
    if not is_complete:
        del state[lacking := next(iter(dict(factory().named_parameters())))]
        options = {"allow_missing": [lacking]}
    expected, traits = by_stock_torch(factory, state), ModelTraits(trains=True)
    with under_test(factory, state, traits=traits, **options) as tested:
        tested.fresh(), tested.fresh()
    full, build = [], ModelUnderTest.build
    monkeypatch.setattr(ModelUnderTest, "build", lambda self: full.append(1) or build(self))
    with under_test(factory, state, traits=traits, **options) as tested:
        assert torch.equal(tested.fresh(training=True)(X), expected)
    assert (not full) == (is_quick and (is_complete or name == "tied"))


def test_a_key_that_the_file_lacks_keeps_its_initial_value():
    state = {"fc.weight": torch.eye(4)}
    factory = partial(Net, lambda s, x: s.fc(x))
    expected = by_stock_torch(factory, state)
    with under_test(factory, state, allow_missing=["fc.bias"]) as tested:
        assert all(torch.equal(tested.fresh()(X), expected) for _ in range(3))


def test_weights_are_drawn_once(monkeypatch):
    drawn, uniform = [], torch.Tensor.uniform_
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda t, *a, **k: drawn.append(1) or uniform(t, *a, **k))
    with under_test(tied) as tested:
        for _ in range(3):
            tested.fresh()
        assert len(tested.build_blank()[0].weight.unique()) == 1
    assert len(drawn) == 4


def test_a_kernel_that_cannot_copy_on_write_gets_weights_of_its_own():
    def refusing(self, x):
        if torch._C._is_cow_tensor(self.fc.weight):
            raise RuntimeError(
                "Materializing a storage in the loop function of at::parallel_for is forbidden"
            )
        return self.fc(x)

    with simulated_gpus(2) as gpus, under_test(net(refusing), devices=gpus) as tested:
        assert ReplicaChecks(ReplicaRuns(tested)).findings() == []


def most_copies_on_the_first_gpu(replicas, monkeypatch):
    """Counts the memory blocks of one weight's size, whenever gradients have been summed or stored."""
    counts = []

    def count(*_):
        gc.collect()
        with paused():
            tensors = [value for value in gc.get_objects() if type(value) in (torch.Tensor, nn.Parameter)]
            tensors += [t.grad for t in tensors if t.is_leaf and t.grad is not None]
            sized = [t for t in tensors if t.shape == (7, 11) and not t.is_meta and all(t.stride())]
            first = [t for t in sized if getattr(tag_of(t), "index", 0) == 0]
            counts.append(len({torch._C._data_address(t) for t in first}))

    def factory():
        model = nn.Linear(11, 7)
        model.weight.register_hook(count)
        return model

    def reducing(*args):
        summed = reduce(*args)
        count()
        return summed

    # The code for real GPUs, on simulated ones that it is not told of.
    devices = DeviceSet(list(range(replicas)))
    with simulated_gpus(replicas), monkeypatch.context() as patches:
        reduce = nn.parallel.comm.reduce_add_coalesced
        patches.setattr(nn.parallel.comm, "reduce_add_coalesced", reducing)
        with under_test(factory, devices=devices, inputs=["24x11"]) as tested:
            assert ReplicaChecks(ReplicaRuns(tested)).findings() == []
    return max(counts)


def test_copies_on_the_first_gpu_do_not_grow_with_the_replicas(monkeypatch):
    gc.collect()
    gc.freeze()  # So that each count looks only at new objects.
    try:
        assert [most_copies_on_the_first_gpu(replicas, monkeypatch) for replicas in (2, 8)] == [3, 3]
    finally:
        gc.unfreeze()

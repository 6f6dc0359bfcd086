"""Authors' own schedulers, optimizers and layers that save what torch's do, judged by stock torch."""

import bisect
import copy
import io
import math
from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.ao import quantization
from torch.ao.nn import quantized
from torch.nn.utils import parametrizations, parametrize, prune
from torch.optim import lr_scheduler

import ckptcompat
from ckptcompat import IncompatibleError, MigrationWarning

from fixtures import models
from fixtures.models import Named
from tests.support.helpers import (
    assert_resumes_as_recorded,
    assert_same,
    fixture,
    grades,
    migrated,
    quietly,
    saved,
    train_step,
)

X = torch.linspace(-2, 2, 12).view(4, 3).sin()
SGD = partial(optim.SGD, lr=0.1, momentum=0.9)


class Run:
    """A model in training."""

    def __init__(self, make_scheduler=None, make_optimizer=SGD):
        torch.manual_seed(0)
        self.model = nn.Linear(3, 2)
        self.optimizer = make_optimizer(self.model.parameters())
        self.scheduler = make_scheduler and make_scheduler(self.optimizer)

    def train(self, steps=4):
        """Return the rate after each step, and the weight after the last."""
        rates = []
        for _ in range(steps):
            train_step(self.model, self.optimizer, X)
            if self.scheduler:
                self.scheduler.step()
            rates.append(self.optimizer.param_groups[0]["lr"])
        return rates, self.model.weight.tolist()

    def parts(self):
        return {name: part for name, part in vars(self).items() if part is not None}

    def checkpoint(self):
        self.train(3)
        return copy.deepcopy({name: part.state_dict() for name, part in self.parts().items()})

    def load(self, checkpoint):
        for name, part in self.parts().items():
            part.load_state_dict(checkpoint[name])
        return self

    def resume(self, source, **options):
        source = io.BytesIO(source) if isinstance(source, bytes) else source
        live = {"optimizer": self.optimizer, "scheduler": self.scheduler}
        return ckptcompat.load_state_dict(self.model, source, **live, **options)


def rules_in(report):
    return {(rule, grade) for rule, grade in grades(report) if "/" not in rule}


class Bisecting(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.milestones, self.gamma = [5, 40], 0.5
        super().__init__(optimizer)

    def get_lr(self):
        return [
            lr * self.gamma ** bisect.bisect_right(self.milestones, self.last_epoch) for lr in self.base_lrs
        ]


class BisectingHeir(lr_scheduler.MultiStepLR):
    def __init__(self, optimizer):
        super().__init__(optimizer, [], 0.5)
        self.milestones = [5, 40]

    def get_lr(self):
        return Bisecting.get_lr(self) if self.milestones else self.base_lrs


class Standalone:
    """It lacks the fields of torch's base class, as a scheduler of 1.0 does."""

    def __init__(self, optimizer):
        self.optimizer, self.base_lrs, self.last_epoch = optimizer, [0.1], 0
        self.milestones, self.gamma = [5, 40], 0.5

    def step(self):
        self.last_epoch += 1
        (self.optimizer.param_groups[0]["lr"],) = Bisecting.get_lr(self)

    state_dict = lr_scheduler.LRScheduler.state_dict
    load_state_dict = lr_scheduler.LRScheduler.load_state_dict


class Triangle(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.total_steps, self.step_size_up, self.step_size_down = 12, 4, 8
        self.anneal_func, self.scale_mode, self.scale_fn = "linear", "cycle", 0.5
        super().__init__(optimizer)

    def get_lr(self):
        rise, fall = (
            self.last_epoch / self.step_size_up,
            (self.total_steps - self.last_epoch) / self.step_size_down,
        )
        return [lr * self.scale_fn * min(rise, fall) for lr in self.base_lrs]


def in_sequence(optimizer):
    members = [lr_scheduler.ConstantLR(optimizer, total_iters=1), Bisecting(optimizer)]
    return lr_scheduler.SequentialLR(optimizer, members, [1])


class Decaying(optim.Optimizer):
    """It has Adagrad's option, and a tensor `step` that is a step size."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1, "lr_decay": 0.5, "weight_decay": 0})

    def step(self, closure):
        closure()
        (group,) = self.param_groups
        for p in group["params"]:
            size = self.state[p].setdefault("step", torch.tensor(group["lr"])).mul_(group["lr_decay"])
            p.data -= size * p.grad / (p.grad.abs() + group.get("eps", 1.0))


class OldLBFGS(optim.Optimizer):
    """It keeps its state where LBFGS did before 0.4."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1, "history_size": 3})

    def step(self, closure):
        closure()
        state = self.state["global_state"]
        state["n_iter"] = state.get("n_iter", 0) + 1
        for p in self.param_groups[0]["params"]:
            p.data -= p.grad / state["n_iter"]


OWN_RUNS = {
    **{make.__name__: partial(Run, make) for make in (Bisecting, Standalone, Triangle, in_sequence)},
    **{make.__name__: partial(Run, None, make) for make in (Decaying, OldLBFGS)},
    "BisectingHeir": partial(Run, BisectingHeir),
}


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize("name", OWN_RUNS)
@pytest.mark.parametrize("to", [None, "1.0", "1.7", "1.11"])
def test_own_training_state_survives_a_migration_and_the_way_back(name, to):
    old = OWN_RUNS[name]()
    data = saved(checkpoint := old.checkpoint())
    ckptcompat.migrate(io.BytesIO(data), "once.pth", to=to or "2.x")
    expected = old.train()
    for result in (torch.load("once.pth", weights_only=False), migrated("once.pth")[0]):
        assert_same(result.get("scheduler"), checkpoint.get("scheduler"))
        assert OWN_RUNS[name]().load(result).train() == expected


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize("name", ["Bisecting", "Standalone", "Triangle", "in_sequence", "Decaying"])
def test_a_live_class_of_the_authors_own_resumes_without_a_word(name):
    old, new = OWN_RUNS[name](), OWN_RUNS[name]()
    assert rules_in(quietly(new.resume, saved(old.checkpoint()))) == set()
    assert new.train() == old.train()


def test_a_subclass_may_keep_its_list():
    old, new = Run(BisectingHeir), Run(BisectingHeir)
    assert rules_in(quietly(new.resume, saved(old.checkpoint()))) == {("multistep-milestones", "undecided")}
    assert new.train() == old.train()


def test_a_live_multistep_lr_gets_a_counter_whatever_the_files_age():
    old, new = Run(Bisecting), Run(partial(lr_scheduler.MultiStepLR, milestones=[]))
    assert rules_in(new.resume(saved(old.checkpoint()))) == {("multistep-milestones", "exact")}
    assert new.train() == old.train()


class Heir(lr_scheduler.MultiStepLR):
    pass


@pytest.mark.parametrize(
    ("make", "grade", "kind"),
    [
        (partial(lr_scheduler.MultiStepLR, milestones=[]), "exact", Counter),
        (partial(Heir, milestones=[]), "assumed", Counter),
        (Bisecting, "undecided", list),
    ],
)
def test_the_live_class_grades_an_old_list(make, grade, kind):
    name, model = "0.4.0/train_sgd", models.conv_net()
    scheduler = make(optimizer := optim.SGD(model.parameters(), lr=1))
    report = quietly(
        ckptcompat.load_state_dict, model, fixture(name), optimizer=optimizer, scheduler=scheduler
    )
    assert ("multistep-milestones", grade) in grades(report)
    assert type(scheduler.milestones) is kind
    assert_resumes_as_recorded(model, optimizer, scheduler, name)


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("0.4.0/train_sgd", "multistep-milestones"),
        ("0.3.1/train_adagrad", "adagrad-eps"),
        ("0.3.1/train_lbfgs", "lbfgs-state-key"),
        ("0.4.0/train_lbfgs", "lbfgs-history"),
        ("1.4.0/scheduler_one_cycle", "one-cycle-phases"),
        ("1.4.0/scheduler_cyclic", "scheduler-function"),
    ],
)
def test_old_training_state_stays_exact_when_today_saves_it_again(name, rule):
    again = quietly(
        ckptcompat.load, fixture(name), skip_rules=[x.id for x in ckptcompat.rules() if x.optional]
    )
    for source in (fixture(name), saved(again)):
        assert {grade for id, grade in grades(migrated(source)[1]) if id == rule} == {"exact"}


def test_a_one_cycle_lr_that_once_loaded_old_lengths_keeps_the_phases_that_it_used():
    state = Run(partial(lr_scheduler.OneCycleLR, max_lr=1, total_steps=9)).checkpoint()["scheduler"]
    state |= {"step_size_up": 1.0, "step_size_down": 7.0}
    assert migrated(state)[0]["_schedule_phases"] == state["_schedule_phases"]


def test_an_adam_with_more_state_gets_its_number_for_an_old_release():
    checkpoint = Run(None, optim.Adam).checkpoint()
    assert rules_in(migrated(checkpoint, to="1.11")[1]) == {("optimizer-step", "exact")}
    checkpoint["optimizer"]["state"][0]["master"] = torch.ones(2, 3)
    result, report = migrated(checkpoint, to="1.11")
    assert_same(result["optimizer"]["state"][0]["step"], 3)
    assert rules_in(report) == {("optimizer-step", "assumed")}


def test_sparse_adam_keeps_its_number_when_steps_are_asked_to_be_tensors():
    layer = nn.Embedding(3, 2, sparse=True)
    optimizer = optim.SparseAdam(layer.parameters())
    layer(torch.tensor([1])).sum().backward()
    optimizer.step()
    assert_same(migrated(optimizer.state_dict(), apply=["optimizer-step"])[0]["state"][0]["step"], 1)


class Halving:
    def __init__(self, base=0.5):
        self.base = base

    def __call__(self, cycle):
        return self.base**cycle


def halving(cycle):
    return 0.5**cycle


@pytest.mark.parametrize("function", [halving, math.sqrt, Halving().__call__, partial(pow, 0.5), Halving()])
@pytest.mark.parametrize("is_file", [True, False])
def test_the_function_that_cyclic_lr_saved_up_to_2_1(function, is_file):
    def cyclic(optimizer):
        return lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, 2, scale_fn=lambda cycle: function(cycle))

    old, new = Run(cyclic), Run(cyclic)
    checkpoint = old.checkpoint()
    checkpoint["scheduler"]["_scale_fn_custom"] = function
    quietly(new.resume, saved(checkpoint) if is_file else checkpoint)
    assert new.train() == old.train()


def test_a_function_of_the_authors_own_with_one_of_torchs_names_is_reported_as_lost():
    state = {"last_epoch": 1, "base_lrs": [1], "_step_count": 1, "scale_mode": "cycle", "mode": "triangular"}
    _, report = migrated(state | {"scale_fn": "mine._exp_range_scale_fn"})
    assert rules_in(report) == {("scheduler-function", "lossy")}


@pytest.mark.parametrize(
    ("make", "lacking", "first"),
    [
        (lr_scheduler.PolynomialLR, "1.12", "1.13"),
        (lr_scheduler.LinearLR, "1.9", "1.10"),
        (lr_scheduler.ConstantLR, "1.9", "1.10"),
        (partial(optim.swa_utils.SWALR, swa_lr=0.1), "1.5", "1.6"),
        (partial(lr_scheduler.OneCycleLR, max_lr=1, total_steps=9), "1.2", "1.3"),
        (partial(lr_scheduler.CyclicLR, base_lr=0.1, max_lr=1), "1.0", "1.1"),
        (partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=2), "1.0", "1.1"),
    ],
)
def test_a_downgrade_names_a_scheduler_that_the_release_lacks(make, lacking, first):
    state = Run(make).checkpoint()["scheduler"]
    for to in (lacking, first):
        report = ckptcompat.migrate(state, to=to, dry_run=True)
        assert (("training-class-unavailable", "undecided") in grades(report)) == (to == lacking)


@pytest.mark.parametrize(
    "layer",
    [
        quantized.LayerNorm([2], nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2)), 0.1, 0),
        quantized.GroupNorm(1, 2, nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2)), 0.1, 0),
        *(
            kind(2, nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2)), 0.1, 0)
            for kind in (quantized.InstanceNorm1d, quantized.InstanceNorm2d, quantized.InstanceNorm3d)
        ),
        quantized.BatchNorm2d(2),
        quantized.BatchNorm3d(2),
        quantized.Hardswish(0.1, 0),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_a_quantized_layer_whose_scale_was_never_saved_asks_for_calibration(layer):
    model = nn.Sequential(nn.Linear(2, 2), layer)
    state = {key: value for key, value in model.state_dict().items() if not key.endswith(("scale", "point"))}
    with pytest.raises(IncompatibleError, match="quantized-scale-unsaved"):
        ckptcompat.load_state_dict(model, state)


def holder(**tensors):
    layer = nn.Module()
    for name, value in tensors.items():
        layer.register_buffer(name, torch.rand(value) if isinstance(value, list) else value)
    return layer


class Gain(nn.Module):
    def forward(self, gain, weight):
        return gain * weight

    def right_inverse(self, weight):
        return torch.ones(len(weight), 1), weight


class Doubling(parametrizations._WeightNorm):
    def forward(self, g, v):
        return 2 * super().forward(g, v)


def parametrized(parametrization):
    return parametrize.register_parametrization(
        nn.Linear(3, 2, bias=False), "weight", parametrization, unsafe=True
    )


def plain():
    return nn.Linear(3, 2, bias=False)


def soft_spectral_norm():
    vectors = nn.utils.spectral_norm(plain())
    return holder(weight_orig=[2, 3], weight_u=vectors.weight_u, weight_v=vectors.weight_v)


@pytest.mark.parametrize(
    ("old", "new", "rule"),
    [
        (lambda: parametrized(Gain()), plain, "weight-norm-fold"),
        (lambda: parametrized(Gain()), lambda: nn.utils.weight_norm(plain()), "weight-norm-parametrization"),
        (lambda: holder(weight_g=[2, 1], weight_v=[2, 3]), plain, "weight-norm-fold"),
        (
            lambda: holder(weight_g=[1, 3], weight_v=[2, 3]),
            lambda: nn.utils.weight_norm(plain()),
            "weight-norm-dim",
        ),
        (
            lambda: nn.utils.weight_norm(plain()),
            lambda: parametrized(Doubling()),
            "weight-norm-parametrization",
        ),
        (lambda: holder(weight_orig=[2, 3], weight_mask=[2, 3]), plain, "pruning-fold"),
        (lambda: holder(weight_orig=[2, 3], weight_mask=torch.rand(2, 3) > 0.5), plain, "pruning-fold"),
        (soft_spectral_norm, plain, "spectral-norm-fold"),
        (
            soft_spectral_norm,
            lambda: parametrizations.spectral_norm(plain()),
            "spectral-norm-parametrization",
        ),
        (
            lambda: parametrizations.spectral_norm(plain()),
            soft_spectral_norm,
            "spectral-norm-parametrization",
        ),
        (
            lambda: holder(running_mean=[2], running_var=[2]),
            lambda: holder(running_mean=[2], running_var=[2], num_batches_tracked=torch.tensor(1)),
            "batch-norm-counter",
        ),
        (
            lambda: Named(("position_embeddings", plain())),
            lambda: holder(position_ids=torch.tensor([[1, 0]])),
            "position-ids",
        ),
    ],
)
def test_a_formula_that_nothing_proves_is_assumed_until_the_user_confirms_it(old, new, rule):
    state, model = old().state_dict(), new()
    if rule == "position-ids":
        model.position_embeddings = plain()
    with pytest.warns(MigrationWarning, match=rf"assumed\] {rule}.*apply=\[\"{rule}\"\] confirms"):
        ckptcompat.load_state_dict(model, state)
    assert rules_in(ckptcompat.load_state_dict(model, state, apply=[rule])) == {(rule, "exact")}


@pytest.mark.parametrize("keeps_metadata", [True, False])
@pytest.mark.parametrize(
    "form",
    [
        nn.utils.spectral_norm,
        parametrizations.spectral_norm,
        lambda x: prune.l1_unstructured(x, "weight", 0.5),
    ],
)
def test_torchs_own_spectral_norm_and_pruning_are_folded_without_a_word(form, keeps_metadata):
    old, new = form(plain()).eval(), plain()
    ckptcompat.load_state_dict(new, old.state_dict() if keeps_metadata else dict(old.state_dict()))
    torch.testing.assert_close(new(X), old(X))


def test_vectors_of_any_length_are_not_taken_for_a_spectral_norms_in_silence():
    state = {"weight_orig": torch.rand(2, 3), "weight_u": torch.ones(2), "weight_v": torch.ones(3)}
    assert rules_in(migrated(state, form="plain")[1]) == {("spectral-norm-fold", "assumed")}


def test_a_plain_weight_is_not_split_for_a_subclass_with_another_formula():
    with pytest.raises(IncompatibleError):
        ckptcompat.load_state_dict(parametrized(Doubling()), plain().state_dict())


class LowRank(nn.Module):
    def __init__(self, prefix=""):
        super().__init__()
        self.register_parameter(f"{prefix}u", nn.Parameter(torch.rand(2) + 1))
        self.register_parameter(f"{prefix}v", nn.Parameter(torch.rand(3)))

    def forward(self, weight):
        return weight + torch.outer(*self.parameters())


class Peak(quantization.ObserverBase):
    def __init__(self):
        super().__init__(torch.quint8)
        for name in ("min_val", "max_val", "decay"):
            self.register_buffer(name, torch.rand(()))

    forward = calculate_qparams = None


OWN_LAYERS = {
    "low rank": lambda: parametrized(LowRank()),
    "image and mask": lambda: holder(image=[2, 2], image_orig=[2, 2], image_mask=[2, 2]),
    "scaler": lambda: holder(eps=[1], min_vals=[3], max_vals=[3]),
    "range": lambda: holder(eps=[1], min_val=[3], max_val=[3]),
    "observer": lambda: Named(("activation_post_process", Peak())),
    "normaliser": lambda: holder(running_mean=[2], running_var=[2], num_batches_tracked=torch.tensor(5)),
}


@pytest.mark.parametrize("name", OWN_LAYERS)
@pytest.mark.parametrize("to", ["0.4.0", "1.9", "2.x"])
@pytest.mark.parametrize("has_model", [True, False])
def test_own_layers_come_through_as_they_are(name, to, has_model):
    layer = Named(("own", OWN_LAYERS[name]()))
    assert_same(loaded_for(to, layer, model=layer if has_model else None), layer.state_dict())


def loaded_for(to, layer, model):
    return quietly(ckptcompat.load, io.BytesIO(saved(layer.state_dict())), to=to, model=model)


@pytest.mark.parametrize("name", OWN_LAYERS)
def test_own_layers_load_without_a_word(name):
    old, new = OWN_LAYERS[name](), OWN_LAYERS[name]()
    assert rules_in(ckptcompat.load_state_dict(new, io.BytesIO(saved(old.state_dict())))) == set()
    assert_same(new.state_dict(), old.state_dict())


def test_an_own_parametrization_keeps_its_private_names_in_a_downgrade():
    layer = parametrized(LowRank("_"))
    assert_same(loaded_for("1.9", layer, model=layer), layer.state_dict())


def test_an_old_form_in_a_new_file_is_only_assumed():
    again = saved(torch.load(fixture("1.4.0/qat"), weights_only=False))
    (first, report), (second, doubtful) = migrated(fixture("1.4.0/qat")), migrated(again)
    assert_same(second, first)
    assert ("qat-conv-bn", "exact") in grades(report)
    assert ("qat-conv-bn", "assumed") in grades(doubtful)


def test_a_gain_of_one_element_is_reshaped_in_silence_only_in_an_old_file():
    state = {"gate_g": torch.ones(1), "gate_v": torch.ones(3)}
    assert rules_in(migrated(state)[1]) == {("weight-norm-g", "assumed")}


def test_a_subclass_keeps_the_version_that_it_counted_to():
    class Counted(nn.BatchNorm1d):
        _version = 3

    state = Counted(2).state_dict()
    del state["num_batches_tracked"]
    assert ckptcompat.migrate_state_dict(state, model=Counted(2))._metadata[""]["version"] == 3


@pytest.mark.parametrize(("layer", "grade"), [("activation_post_process", "exact"), ("scaler", "undecided")])
def test_without_metadata_only_torchs_name_marks_an_observer(layer, grade):
    state = {f"{layer}.{name}": torch.ones(2) for name in ("eps", "min_vals", "max_vals")}
    assert ("observer-per-channel", grade) in grades(migrated(state)[1])


def test_a_copy_of_the_old_lbfgs_keeps_its_scratch_list():
    state = Run(None, partial(optim.LBFGS, max_iter=2, history_size=9)).checkpoint()["optimizer"]
    state["state"][0]["ro"] = [None] * 9
    result, report = migrated(saved(state))
    assert result["state"][0]["ro"] == [None] * 9
    assert rules_in(report) == {("lbfgs-ro", "undecided")}

"""Optimizer and scheduler state, judged by training on beside the original."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn, optim

import ckptcompat
from ckptcompat import IncompatibleError, MigrationWarning, UsageError

import models
from helpers import assert_same, grades, migrated, quietly, snapshot, train_step
from models import Named

X = torch.linspace(-2, 2, 30).view(5, 6).sin()


def trained(model, optimizer):
    for _ in range(2):
        train_step(model, optimizer, X)
    return copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})


def as_before_scalars(checkpoint):
    for holder in (checkpoint["model"], *checkpoint["optimizer"]["state"].values()):
        for key, value in holder.items():
            if value.shape == () and key not in ("step", "mu_product") and value.is_floating_point():
                holder[key] = value.reshape(1)
    return checkpoint


def assert_train_alike(first, first_optimizer, second, second_optimizer):
    train_step(first, first_optimizer, X)
    train_step(second, second_optimizer, X)
    torch.testing.assert_close(second.eval()(X), first.eval()(X))


def everything(model):
    return model.parameters()


def by_decay(model):
    named = dict(model.named_parameters())
    biases = [named.pop(name) for name in list(named) if name.endswith("bias")]
    return [{"params": biases}, {"params": list(named.values())}]


def by_layer(model):
    return [{"params": layer.parameters()} for layer in (model.score, model.norm, model.embed)]


def head_only(model):
    return model.score.parameters()


@pytest.mark.parametrize("parameters", [everything, by_layer, head_only])
@pytest.mark.parametrize("optimizer_class", [optim.Adam, optim.NAdam, optim.RMSprop])
def test_moments_of_weight_g_are_told_from_those_of_a_bias_of_the_same_shape(parameters, optimizer_class):
    old, new = models.critic(), models.critic()
    old_optimizer, optimizer = optimizer_class(parameters(old)), optimizer_class(parameters(new))
    result, _ = migrated(as_before_scalars(trained(old, old_optimizer)))
    new.load_state_dict(result["model"])
    optimizer.load_state_dict(result["optimizer"])
    assert_train_alike(old, old_optimizer, new, optimizer)


def test_moments_that_cannot_be_told_apart_are_undecided_until_a_live_optimizer_decides():
    old, new = models.critic(), models.critic()
    old_optimizer, optimizer = optim.Adam(by_decay(old)), optim.Adam(by_decay(new))
    checkpoint = as_before_scalars(trained(old, old_optimizer))
    result, report = migrated(checkpoint)
    assert_same(result["optimizer"], checkpoint["optimizer"])
    assert ("weight-norm-g", "undecided") in grades(report)
    quietly(ckptcompat.load_state_dict, new, checkpoint, optimizer=optimizer)
    assert_train_alike(old, old_optimizer, new, optimizer)


def test_each_optimizer_follows_its_own_model():
    critic, plain = models.critic(), nn.Linear(6, 1)
    first = as_before_scalars(trained(critic, optim.Adam(critic.parameters())))
    second = trained(plain, optim.Adam(plain.parameters()))
    result, _ = migrated({"a": first, "b": second})
    assert [state["exp_avg"].shape for state in result["a"]["optimizer"]["state"].values()][-3:] == [
        (1,),
        (),
        (1, 5),
    ]
    assert_same(result["b"], second)


@pytest.mark.parametrize(
    "options", [{"model": models.mixer()}, {"to": "1.13"}], ids=["for a model", "for a release"]
)
def test_moments_follow_parameters_that_change_places(options):
    old, new = models.mixer_parametrized(), models.mixer()
    old_optimizer, optimizer = optim.Adam(old.parameters()), optim.Adam(new.parameters())
    result, _ = migrated(trained(old, old_optimizer), **options)
    new.load_state_dict(result["model"])
    optimizer.load_state_dict(result["optimizer"])
    assert_train_alike(old, old_optimizer, new, optimizer)


class Pair(nn.Module):
    def __init__(self, order):
        super().__init__()
        for name in order:
            self.add_module(name, nn.Linear(6, 6))

    def forward(self, x):
        return self.b(self.a(x).tanh())


def test_moments_follow_layers_that_the_model_now_defines_in_another_order():
    old, new = Pair("ba"), Pair("ab")
    old_optimizer, optimizer = optim.Adam(old.parameters()), optim.Adam(new.parameters())
    once, _ = migrated(trained(old, old_optimizer), model=new)
    twice, _ = migrated(once, model=new)
    new.load_state_dict(twice["model"])
    optimizer.load_state_dict(twice["optimizer"])
    assert_train_alike(old, old_optimizer, new, optimizer)


def test_keys_that_may_merely_be_shuffled_do_not_move_moments():
    model = Pair("ab")
    checkpoint = trained(model, optim.Adam(model.parameters()))
    for key in ("a.weight", "a.bias"):
        checkpoint["model"].move_to_end(key)
    result, report = migrated(checkpoint, model=model)
    assert_same(result["optimizer"], checkpoint["optimizer"])
    assert grades(report) == {("optimizer/order", "undecided")}
    with pytest.raises(IncompatibleError, match="order their parameters differently"):
        ckptcompat.load_state_dict(model, checkpoint, optimizer=optim.Adam(model.parameters()))


@pytest.mark.skipif(torch.__version__ < "2.6", reason="optimizers take names from torch 2.6")
def test_saved_names_decide_over_positions():
    old, new = nn.DataParallel(Pair("ab")), Pair("ab")
    old_optimizer = optim.Adam(old.named_parameters())
    optimizer = optim.Adam([*new.b.parameters(), *new.a.parameters()])
    ckptcompat.load_state_dict(new, trained(old, old_optimizer), optimizer=optimizer)
    assert_train_alike(old, old_optimizer, new, optimizer)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda model: optim.SGD(model.parameters(), lr=1), "which SGD needs"),
        (lambda model: optim.Adam(model.fc1.parameters()), "groups hold"),
        (lambda model: optim.Adam(list(model.parameters())[::-1]), "moments in its place"),
    ],
)
def test_a_wrong_optimizer_is_refused_before_the_model_is_touched(make, cause):
    old, new = models.mlp(), models.mlp()
    before, optimizer = snapshot(new), make(new)
    with pytest.raises(IncompatibleError, match=cause):
        ckptcompat.load_state_dict(new, trained(old, optim.Adam(old.parameters())), optimizer=optimizer)
    assert_same(snapshot(new), before)
    assert not optimizer.state


def test_adam_and_adamw_are_not_mixed_up_in_silence():
    model = models.mlp()
    checkpoint = trained(model, optim.AdamW(model.parameters()))
    checkpoint["optimizer"]["param_groups"][0]["decoupled_weight_decay"] = True
    with pytest.raises(IncompatibleError, match="decoupled"):
        ckptcompat.load_state_dict(model, checkpoint, optimizer=optim.Adam(model.parameters()))
    del checkpoint["optimizer"]["param_groups"][0]["decoupled_weight_decay"]
    with pytest.warns(MigrationWarning, match="state of Adam"):
        ckptcompat.load_state_dict(model, checkpoint, optimizer=optim.Adam(model.parameters()))


def test_two_states_that_fit_need_a_choice():
    model = Named(("fc", nn.Linear(6, 1)))
    checkpoint = trained(model, optim.Adam(model.parameters(), lr=0.5))
    checkpoint["other"] = optim.Adam(model.parameters(), lr=0.25).state_dict()
    optimizer = optim.Adam(model.parameters())
    with pytest.raises(UsageError, match="select_optimizer"):
        ckptcompat.load_state_dict(model, checkpoint, optimizer=optimizer)
    ckptcompat.load_state_dict(model, checkpoint, optimizer=optimizer, select_optimizer="other")
    assert optimizer.param_groups[0]["lr"] == 0.25


def schedule(milestones, **more):
    return {"milestones": milestones, "gamma": 0.1, "base_lrs": [1.0], "last_epoch": 0, **more}


@pytest.mark.parametrize("milestones", [[2, 4], (2, 4), range(2, 5, 2), np.array([2, 4])], ids=type)
def test_milestones_become_a_counter(milestones):
    assert_same(migrated(schedule(milestones))[0], schedule(Counter([2, 4])))


@pytest.mark.parametrize(("to", "kind"), [("1.0", list), ("1.1", Counter), ("1.3", list), ("1.4", Counter)])
def test_milestones_take_the_form_of_the_release(to, kind):
    assert type(ckptcompat.load(schedule(Counter([2])), to=to)["milestones"]) is kind


def test_other_milestones_stay_lists():
    checkpoint = {"warmup": schedule([2], warmup_iters=5), "args": {"milestones": [2], "gamma": 0.1}}
    result, report = migrated(checkpoint)
    assert_same(result, checkpoint)
    assert grades(report) == {("multistep-milestones", "undecided")}


def test_a_wrong_scheduler_is_refused():
    model = models.mlp()
    scheduler = optim.lr_scheduler.StepLR(optim.SGD(model.parameters(), lr=1), 3)
    with pytest.raises(IncompatibleError, match="StepLR"):
        ckptcompat.load_state_dict(model, {"w": model.state_dict(), "s": schedule([2])}, scheduler=scheduler)

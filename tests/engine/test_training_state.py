"""Optimizer and scheduler state, judged by training on beside the original."""

import copy
from collections import Counter
from itertools import permutations

import numpy as np
import pytest
import torch
from torch import nn, optim

import ckptcompat
from ckptcompat import IncompatibleError, MigrationWarning, UsageError

from fixtures import models
from fixtures.models import Named
from tests.support.helpers import (
    assert_resumes_as_recorded,
    assert_same,
    fixture,
    grades,
    migrated,
    quietly,
    reference,
    snapshot,
    train_step,
)

X = torch.linspace(-2, 2, 30).view(5, 6).sin()


def trained(model, optimizer):
    for _ in range(2):
        train_step(model, optimizer, X)
    return copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})


def as_before_scalars(checkpoint):
    for holder in (checkpoint["model"], *checkpoint["optimizer"]["state"].values()):
        for key, value in holder.items():
            if key not in ("step", "mu_product") and value.shape == () and value.is_floating_point():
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
    return {
        "milestones": milestones,
        "gamma": 0.1,
        "base_lrs": [1.0],
        "last_epoch": 0,
        "_step_count": 1,
        **more,
    }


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


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("0.3.1/train_adagrad", optim.Adagrad),
        ("0.3.1/train_lbfgs", optim.LBFGS),
        ("0.4.0/train_lbfgs", optim.LBFGS),
    ],
)
def test_old_optimizers_resume_from_a_file_migrated_without_a_model(name, make):
    model = models.mlp()
    (checkpoint, _), optimizer = migrated(fixture(name)), make(model.parameters())
    model.load_state_dict(checkpoint["state_dict"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    assert_resumes_as_recorded(model, optimizer, None, name)


@pytest.mark.parametrize("to", ["0.3", "0.4.0", "0.4.1", "1.1", "1.11"])
@pytest.mark.parametrize("make", [optim.LBFGS, optim.Adagrad, optim.ASGD, optim.NAdam, optim.RMSprop])
def test_training_goes_on_after_a_downgrade_and_an_upgrade(make, to):
    old, new = models.mlp(), models.mlp()
    options = {"lr": 0.05, "max_iter": 2} if make is optim.LBFGS else {}
    old_optimizer, optimizer = make(old.parameters(), **options), make(new.parameters())
    ckptcompat.migrate(trained(old, old_optimizer), "down.pth", to=to)
    quietly(ckptcompat.load_state_dict, new, "down.pth", optimizer=optimizer)
    assert_train_alike(old, old_optimizer, new, optimizer)


def test_a_downgrade_says_what_the_release_would_ignore():
    model = models.mlp()
    checkpoint = trained(model, optim.Adagrad(model.parameters(), eps=1e-3, maximize=True))
    report = ckptcompat.migrate(checkpoint, to="1.2", dry_run=True)
    assert grades(report) >= {("adagrad-eps", "lossy"), ("optimizer-option-unavailable", "undecided")}


def test_lbfgs_gives_up_a_history_that_is_in_another_order():
    old, new = Pair("ba"), Pair("ab")
    checkpoint, optimizer = (
        trained(old, optim.LBFGS(old.parameters(), max_iter=2)),
        optim.LBFGS(new.parameters()),
    )
    with pytest.warns(MigrationWarning, match="history of LBFGS"):
        ckptcompat.load_state_dict(new, checkpoint, optimizer=optimizer)
    assert not optimizer.state


@pytest.mark.parametrize(
    "name", ["1.4.0/cyclic", "1.4.0/one_cycle", "1.6.0/cyclic", "1.6.0/one_cycle", "1.6.0/swa"]
)
def test_schedulers_that_saved_a_function_go_on_as_they_would_have(name):
    name, optimizer = (
        name.replace("/", "/scheduler_"),
        optim.SGD(models.mlp().parameters(), lr=9, momentum=0.9),
    )
    scheduler = models.SCHEDULERS[name.partition("_")[2]](optimizer)
    if name.endswith("one_cycle") and torch.__version__ >= "2.4":  # The file alone must give the schedule.
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 5, total_steps=99)
    checkpoint, _ = migrated(fixture(name))
    optimizer.load_state_dict(checkpoint["optimizer"])
    scheduler.load_state_dict(checkpoint["scheduler"])
    for rate in np.load(reference(name))["lr_after_step"]:
        optimizer.step()
        scheduler.step()
        assert optimizer.param_groups[0]["lr"] == pytest.approx(rate)


def test_the_members_of_a_sequence_are_migrated_and_checked_but_never_loaded_alone():
    def sequence(optimizer, last):
        return optim.lr_scheduler.SequentialLR(
            optimizer, [optim.lr_scheduler.ConstantLR(optimizer), last], [2]
        )

    model = models.mlp()
    optimizer = optim.SGD(model.parameters(), lr=1)
    stepped, plain = optim.lr_scheduler.MultiStepLR(optimizer, [3]), optim.lr_scheduler.StepLR(optimizer, 3)
    state = sequence(optimizer, stepped).state_dict()
    state["_schedulers"][1]["milestones"] = [7]
    checkpoint = {"model": model.state_dict(), "scheduler": state}
    for wrong in (stepped, sequence(optimizer, plain)):
        with pytest.raises(IncompatibleError, match="no saved state fits the scheduler"):
            ckptcompat.load_state_dict(model, checkpoint, scheduler=wrong)
    ckptcompat.load_state_dict(model, checkpoint, scheduler=sequence(optimizer, stepped))
    assert stepped.milestones == Counter([7])


def test_a_scaler_resumes_and_a_disabled_ones_state_is_skipped():
    model, scaler = models.mlp(), torch.amp.GradScaler("cpu", init_scale=4.0)
    with pytest.warns(MigrationWarning, match="was disabled"):
        ckptcompat.load_state_dict(model, {"model": model.state_dict(), "scaler": {}}, scaler=scaler)
    state = torch.amp.GradScaler("cpu", init_scale=32.0).state_dict()
    ckptcompat.load_state_dict(model, {"model": model.state_dict(), "amp": state}, scaler=scaler)
    assert scaler.get_scale() == 32


@pytest.mark.parametrize(
    ("saved_by", "given"), [*permutations([optim.Adam, optim.Adamax, optim.NAdam, optim.RAdam], 2)]
)
def test_the_state_of_one_of_adams_kin_is_refused_by_the_others(saved_by, given):
    model = models.mlp()
    with pytest.raises(IncompatibleError, match=f"which {given.__name__}"):
        ckptcompat.load_state_dict(
            model, trained(model, saved_by(model.parameters())), optimizer=given(model.parameters())
        )


def test_resuming_does_not_write_to_the_callers_moments():
    model = models.mlp()
    checkpoint, optimizer = trained(model, optim.Adam(model.parameters())), optim.Adam(model.parameters())
    before = copy.deepcopy(checkpoint)
    ckptcompat.load_state_dict(model, checkpoint, optimizer=optimizer)
    train_step(model, optimizer, X)
    assert_same(checkpoint["optimizer"], before["optimizer"])


@pytest.mark.parametrize("frozen", [None, "c"])
def test_another_order_is_doubted_without_metadata(frozen):
    def build(order):
        return Named(*((name, nn.Linear(6, 6, bias=False)) for name in order))

    def parameters(model):
        return [layer.weight for name, layer in model.named_children() if name != frozen]

    old, new = build("bac"), build("abc")
    checkpoint = trained(old, optim.Adam(parameters(old)))
    checkpoint["model"] = dict(checkpoint["model"])
    with pytest.raises(IncompatibleError, match="moments"):
        ckptcompat.load_state_dict(new, checkpoint, optimizer=optim.Adam(parameters(new)))


def test_names_that_belong_to_another_group_are_refused():
    def groups(*layers):
        return [{"params": layer.parameters()} for layer in layers]

    model = Pair("ab")
    checkpoint = trained(model, optim.Adam(groups(model.a, model.b)))
    for group, name in zip(checkpoint["optimizer"]["param_groups"], "ab", strict=True):
        group["param_names"] = [f"_orig_mod.{name}.weight", f"_orig_mod.{name}.bias"]
    ckptcompat.load_state_dict(model, checkpoint, optimizer=optim.Adam(groups(model.a, model.b)))
    with pytest.raises(IncompatibleError, match="same group of the optimizer lacks"):
        ckptcompat.load_state_dict(model, checkpoint, optimizer=optim.Adam(groups(model.b, model.a)))


def test_state_that_is_keyed_by_name_is_renamed_with_its_parameters():
    model = models.mlp()
    checkpoint = trained(model, optim.Adam(model.parameters()))
    names, optimizer = list(checkpoint["model"]), checkpoint["optimizer"]
    optimizer["state"] = {names[index]: state for index, state in optimizer["state"].items()}
    optimizer["param_groups"][0]["params"] = names
    result = ckptcompat.load(checkpoint, rename="fc2=head")["optimizer"]
    assert (
        result["param_groups"][0]["params"]
        == list(result["state"])
        == [n.replace("fc2", "head") for n in names]
    )


def test_averages_that_are_listed_by_position_follow_their_parameters():
    old, new = models.mixer_parametrized(), models.mixer()
    shadows = [parameter.detach().clone() for parameter in old.parameters()]
    result, _ = migrated(
        {"model": old.state_dict(), "ema": {"decay": 0.9, "shadow_params": shadows}}, model=new
    )
    new.load_state_dict(result["model"])
    assert all(map(torch.equal, result["ema"]["shadow_params"], new.parameters()))
    _, report = migrated({"m": old.state_dict(), "ema": {"shadow_params": shadows}}, model=models.Mixer(6))
    assert ("optimizer/reset", "undecided") in grades(report)


def test_the_state_of_another_models_optimizer_is_refused_by_its_names():
    generator, critic = Named(("g", nn.Linear(6, 6))), Named(("d", nn.Linear(6, 6)))
    checkpoint = trained(generator, optim.Adam(generator.parameters())) | {"critic": critic.state_dict()}
    checkpoint["optimizer"]["param_groups"][0]["param_names"] = ["g.weight", "g.bias"]
    with pytest.raises(IncompatibleError, match="those of 'model'"):
        ckptcompat.load_state_dict(critic, checkpoint, optimizer=optim.Adam(critic.parameters()))


def test_a_scheduler_that_is_resumed_alone_is_flagged():
    model = models.mlp()
    old, new = (optim.lr_scheduler.StepLR(optim.SGD(model.parameters(), lr=0.1), 1) for _ in range(2))
    old.optimizer.step()
    old.step()
    with pytest.warns(MigrationWarning, match="optimizer/rate"):
        ckptcompat.load_state_dict(model, {"model": model.state_dict(), "s": old.state_dict()}, scheduler=new)

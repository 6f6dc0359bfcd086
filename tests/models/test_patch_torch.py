"""`patch_torch`, judged by stock torch and by what old releases computed."""

import argparse
import copy
import gc
import inspect
import itertools
import pickle
import threading
import warnings
import weakref
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler

import ckptcompat
from ckptcompat import IncompatibleError, MigrationWarning, patch_torch

from fixtures import models
from tests.engine.test_old_releases import TRAINING, WEIGHTS, training_for
from tests.support.helpers import (
    assert_computes_as_recorded,
    assert_resumes_as_recorded,
    assert_same,
    fixture,
)

quiet = pytest.mark.filterwarnings("ignore::ckptcompat.MigrationWarning")
REBUILDS = {
    "as saved": lambda state: state,
    "cut": lambda state: {key.removeprefix("module."): value for key, value in state.items()},
    "copied": lambda state: {key: value.clone() for key, value in state.items()},
    "sorted": lambda state: dict(sorted(state.items())),
}


def net():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def layers(*names):
    """Layers whose shapes show it if their moments are mixed up."""
    return nn.ModuleDict(OrderedDict((name, nn.Linear(2, 3 if name in "by" else 2)) for name in names))


def twins(*names):
    return nn.ModuleDict(OrderedDict((name, nn.Linear(2, 2)) for name in names))


def trained(model):
    optimizer = Adam(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    return optimizer


def moments(model, optimizer):
    return {key: optimizer.state[p]["exp_avg"] for key, p in sorted(model.named_parameters())}


def reloaded(value, name="a.pth"):
    torch.save(value, name)
    return torch.load(name)


@quiet
@pytest.mark.parametrize(("name", "factory"), WEIGHTS)
def test_old_weights_compute_what_they_did(name, factory):
    model = factory()
    with patch_torch():
        model.load_state_dict(torch.load(fixture(name)))
    assert_computes_as_recorded(model, name)


@quiet
@pytest.mark.parametrize("rebuild", REBUILDS)
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("name", "factory", "optimizer_class"), TRAINING)
def test_old_training_resumes_in_any_order(name, factory, optimizer_class, order, rebuild):
    model = factory()
    optimizer, scheduler = training_for(model, optimizer_class)
    with patch_torch():
        saved = torch.load(fixture(name), map_location="cpu")
        saved["state_dict"] = REBUILDS[rebuild](saved["state_dict"])
        for holder, key in [(model, "state_dict"), (optimizer, "optimizer"), (scheduler, "scheduler")][
            ::order
        ]:
            if holder is not None:
                holder.load_state_dict(saved[key])
        optimizer.load_state_dict(optimizer.state_dict())  # As accelerate does. It must not move again.
    assert_resumes_as_recorded(model, optimizer, scheduler, name)


@quiet
@pytest.mark.parametrize("is_one_file", [True, False])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("rename", [{}, {"a": "x", "b": "y"}])
@pytest.mark.parametrize("cast", [torch.Tensor.cpu, torch.Tensor.half])
def test_moments_follow_the_programs_renames_and_the_models_order(cast, rename, order, is_one_file):
    old, new = layers("a", "b"), layers(rename.get("b", "b"), rename.get("a", "a"))
    old_optimizer, optimizer = trained(old), Adam(new.parameters())
    with patch_torch():
        weights, state = old.state_dict(), old_optimizer.state_dict()
        weights, state = reloaded([weights, state]) if is_one_file else (reloaded(weights), reloaded(state))
        weights = {rename.get(key[0], key[0]) + key[1:]: cast(value) for key, value in weights.items()}
        for holder, saved in [(new, weights), (optimizer, copy.deepcopy(state))][::order]:
            holder.load_state_dict(saved)
        optimizer.load_state_dict(optimizer.state_dict())
    assert_same([*moments(new, optimizer).values()], [*moments(old, old_optimizer).values()])


@pytest.mark.parametrize("order", [1, -1])
def test_moments_that_torch_may_place_rightly_stay_with_a_warning(order):
    def listed_by_hand(model):
        return nn.ModuleList([model["b"], model["a"]])

    old, model = twins("a", "b"), twins("b", "a")
    old_optimizer, optimizer = trained(listed_by_hand(old)), Adam(listed_by_hand(model).parameters())
    saved = reloaded([old.state_dict(), old_optimizer.state_dict()])
    with patch_torch(), pytest.warns(MigrationWarning, match="stay in their places"):  # noqa: PT031
        for holder, state in [*zip((model, optimizer), torch.load("a.pth"), strict=True)][::order]:
            holder.load_state_dict(state)
    assert_same(model.state_dict()["a.bias"], saved[0]["a.bias"])
    assert_same(moments(model, optimizer), moments(old, old_optimizer))


def test_factored_moments_that_torch_may_place_rightly_stay_too():
    from transformers.optimization import Adafactor

    def listed_by_hand(model):
        return Adafactor([*model["b"].parameters(), *model["a"].parameters()])

    old, model = twins("a", "b"), twins("b", "a")
    old_optimizer, optimizer = listed_by_hand(old), listed_by_hand(model)
    for parameter in old.parameters():
        parameter.grad = torch.randn_like(parameter)
    old_optimizer.step()
    torch.save([old.state_dict(), old_optimizer.state_dict()], "a.pth")
    with patch_torch(), pytest.warns(MigrationWarning, match="stay in their places"):  # noqa: PT031
        for holder, state in zip((model, optimizer), torch.load("a.pth"), strict=True):
            holder.load_state_dict(state)
    assert_same(optimizer.state_dict()["state"], old_optimizer.state_dict()["state"])


@quiet
@pytest.mark.parametrize("is_named", [True, False])
def test_moments_of_one_shape_follow_if_names_prove_it_or_torch_would_refuse_the_weights(is_named):
    old, model = twins("a", "b"), twins("b", "a")
    old_optimizer, optimizer = (
        trained(old),
        Adam(model.named_parameters() if is_named else model.parameters()),
    )
    if is_named:
        old_optimizer.param_groups[0]["param_names"] = [*old.state_dict()]
    with patch_torch():
        weights = (old if is_named else nn.DataParallel(old)).state_dict()
        weights, state = reloaded([weights, old_optimizer.state_dict()])
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    assert_same(moments(model, optimizer), moments(old, old_optimizer))


@quiet
@pytest.mark.parametrize("order", [*itertools.permutations(range(3))])
def test_one_optimizer_over_two_models(order):
    old, new = (nn.ModuleList([layers(*names), layers("c", "d")]) for names in ("ab", "ba"))
    old_optimizer, optimizer = trained(old), Adam(new.parameters())
    expected, keys = moments(old, old_optimizer), dict(new.named_parameters())
    holders = *new, optimizer
    del new
    with patch_torch():
        saved = reloaded([holder.state_dict() for holder in (*old, old_optimizer)])
        for index in order:
            holders[index].load_state_dict(saved[index])
    assert_same({key: optimizer.state[keys[key]]["exp_avg"] for key in expected}, expected)


@quiet
@pytest.mark.parametrize("order", [1, -1])
def test_earlier_pretrained_weights_do_not_move_a_runs_own_moments(order):
    run, model = layers("b", "a"), layers("b", "a")
    old_optimizer, optimizer = trained(run), Adam(model.parameters())
    with patch_torch():
        model.load_state_dict(reloaded(layers("a", "b").state_dict()))
        saved = reloaded([run.state_dict(), old_optimizer.state_dict()])
        for holder, state in [*zip((model, optimizer), saved, strict=True)][::order]:
            holder.load_state_dict(state)
    assert_same(moments(model, optimizer), moments(run, old_optimizer))


def test_a_layer_that_the_program_leaves_out_keeps_its_moments_as_in_torch():
    old, model = layers("a", "b"), layers("a", "b")
    old_optimizer, optimizer = trained(old), Adam(model.parameters())
    with patch_torch():
        weights, state = reloaded([nn.DataParallel(old).state_dict(), old_optimizer.state_dict()])
        model.load_state_dict(model.state_dict() | {k[7:]: v for k, v in weights.items() if ".a." in k})
        optimizer.load_state_dict(state)
    assert_same(moments(model, optimizer), moments(old, old_optimizer))


@quiet
@pytest.mark.parametrize("today", ["ab", "ba"])
def test_a_model_that_is_loaded_in_pieces(today):
    old, model = (nn.ModuleList([layers(*names), layers("c")]) for names in ("ab", today))
    old_optimizer, optimizer = trained(old), Adam(model.parameters())
    with patch_torch():
        weights, state = reloaded([old.state_dict(), old_optimizer.state_dict()])
        for index, part in enumerate(model):
            part.load_state_dict({k[2:]: v for k, v in weights.items() if k[0] == str(index)})
        optimizer.load_state_dict(state)
    assert_same(moments(model, optimizer), moments(old, old_optimizer))


@quiet
def test_an_optimizers_override_gets_the_migrated_state_once():
    old, model = layers("a", "b"), layers("b", "a")
    old_optimizer = trained(old)
    with patch_torch():

        class Late(Adam):
            def load_state_dict(self, state_dict):
                self.first = state_dict["state"][state_dict["param_groups"][0]["params"][0]]["exp_avg"]
                super().load_state_dict(copy.deepcopy(state_dict))

        optimizer = Late(model.parameters())
        weights, state = reloaded([old.state_dict(), old_optimizer.state_dict()])
        model.load_state_dict(weights)
        optimizer.load_state_dict(state_dict=state)
    assert_same(moments(model, optimizer), moments(old, old_optimizer))
    assert torch.equal(optimizer.first, moments(old, old_optimizer)["b.weight"])
    assert not hasattr(Late.load_state_dict, "__wrapped__")


def test_an_optimizer_of_another_size_raises_torchs_error():
    old = layers("a", "b")
    with patch_torch():
        weights, state = reloaded([old.state_dict(), trained(old).state_dict()])
        old.load_state_dict(weights)
        with pytest.raises(ValueError, match="doesn't match the size"):
            Adam(old["a"].parameters()).load_state_dict(state)


def test_the_state_of_another_optimizer_loads_as_in_torch_with_a_warning():
    model = layers("a")
    optimizer = SGD(model.parameters(), lr=1.0)
    with patch_torch(), pytest.warns(MigrationWarning, match="may not be the state of this SGD") as caught:
        optimizer.load_state_dict(reloaded(trained(model).state_dict()))
    assert optimizer.param_groups[0]["lr"] == 0.001
    assert caught[0].filename == __file__


SCHEDULERS = {
    "multistep": lambda x: lr_scheduler.MultiStepLR(x, [2, 5]),
    "cyclic": lambda x: lr_scheduler.CyclicLR(x, 0.1, 1.0, step_size_up=3),
    "one cycle": lambda x: lr_scheduler.OneCycleLR(x, 1.0, total_steps=20),
    "lambda": lambda x: lr_scheduler.LambdaLR(x, lambda epoch: 0.5**epoch),
    "chain": lambda x: lr_scheduler.SequentialLR(
        x, [lr_scheduler.LinearLR(x), lr_scheduler.MultiStepLR(x, [2])], [4]
    ),
}


def rates(optimizer, scheduler, steps):
    return [(optimizer.step(), scheduler.step(), optimizer.param_groups[0]["lr"])[2] for _ in range(steps)]


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_todays_schedulers_resume_without_a_word(kind):
    old, new = (SGD(net().parameters(), lr=1.0, momentum=0.9) for _ in range(2))
    old_scheduler, scheduler = SCHEDULERS[kind](old), SCHEDULERS[kind](new)
    rates(old, old_scheduler, 3)
    with patch_torch():
        saved = reloaded([old.state_dict(), old_scheduler.state_dict()])
        new.load_state_dict(saved[0])
        scheduler.load_state_dict(saved[1])
    assert rates(new, scheduler, 6) == rates(old, old_scheduler, 6)


def test_a_saved_method_becomes_todays_word():
    old, new = (SGD(net().parameters(), lr=1.0, momentum=0.9) for _ in range(2))
    scheduler = lr_scheduler.CyclicLR(old, 0.1, 1.0, step_size_up=1, mode="triangular2")
    state = scheduler.state_dict() | {"scale_fn": lr_scheduler.CyclicLR._triangular2_scale_fn}
    del state["_scale_fn_custom"]
    live = lr_scheduler.CyclicLR(new, 0.1, 1.0)
    with patch_torch():
        live.load_state_dict(reloaded(state))
    assert rates(new, live, 6) == rates(old, scheduler, 6)


def without(state, *keys):
    for key in keys:
        del state[key]
    return state


CALLS = {
    "whole": lambda state: (state, {}),
    "assigned": lambda state: (state, {"assign": True}),
    "part": lambda state: (without(state, "2.bias", "1.num_batches_tracked"), {"strict": False}),
    "extra": lambda state: (state | {"head.weight": torch.ones(1), "epoch": 3}, {"strict": False}),
    "no counter": lambda state: (dict(without(state, "1.num_batches_tracked")), {}),
    "missing": lambda state: (without(state, "2.bias"), {}),
    "wrong shape": lambda state: (state | {"2.bias": torch.ones(7)}, {"strict": False}),
    "no tensor": lambda state: (state | {"2.bias": None}, {}),
    "no mapping": lambda state: ([*state.items()], {}),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_call_with_nothing_to_migrate_is_torchs_own(call):
    torch.save(net().state_dict(), "a.pth")

    def outcome():
        torch.manual_seed(1)
        model, seen = net(), []
        model(torch.randn(5, 3))
        model._register_load_state_dict_pre_hook(lambda state, *_: seen.append([*state]))
        state, options = CALLS[call](torch.load("a.pth", weights_only=True))
        try:
            result = model.load_state_dict(state, **options)
        except Exception as error:
            result = type(error), str(error)
        is_adopted = model[0].weight.data_ptr() == dict(state)["0.weight"].data_ptr()
        return (result, seen, is_adopted, [*dict(state)]), model.state_dict()

    expected = outcome()
    with patch_torch():
        actual = outcome()
    assert actual[0] == expected[0]
    assert_same(actual[1], expected[1])


def test_a_migration_leaves_the_callers_dict_and_honours_assign():
    state = nn.DataParallel(net()).state_dict()
    before, metadata = dict(state), copy.deepcopy(state._metadata)
    with torch.device("meta"):
        model = net()
    with patch_torch():
        assert model.load_state_dict(state, True, True) == ([], [])
    assert [*state] == [*before]
    assert state._metadata == metadata
    assert model[0].weight.data_ptr() == before["module.0.weight"].data_ptr()


def test_a_load_in_a_loop_is_not_planned(monkeypatch):
    model, target, asked = net(), net(), []
    target.register_state_dict_pre_hook(lambda *_: asked.append(1))
    with patch_torch():
        start = reloaded(model.state_dict())
        target.load_state_dict(start)
        asked.clear()
        for _ in range(3):
            target.load_state_dict(start)
            target.load_state_dict(model.state_dict())
    assert not asked


@pytest.mark.parametrize("state", [{}, {"other.weight": torch.ones(5, 5)}, {"model": net().state_dict()}])
def test_a_load_of_nothing_is_an_error_unless_allowed(state):
    model = net()
    expected = model.load_state_dict(state, strict=False)
    with patch_torch():
        with pytest.raises(IncompatibleError, match=r"(?s)loaded nothing.*allow_empty_load=True"):
            model.load_state_dict(state, False)
        nn.ReLU().load_state_dict(state, strict=False)
        with patch_torch(allow_empty_load=True):
            assert model.load_state_dict(state, strict=False) == expected


def test_a_refusal_is_torchs_with_a_diagnosis():
    state = without(nn.DataParallel(net()).state_dict(), "module.2.bias")
    with patch_torch(), pytest.raises(RuntimeError, match="Missing key") as caught:
        net().load_state_dict(state)
    assert "the file lacks 1 key: 2.bias" in caught.value.__notes__[0]


@quiet
def test_a_rebuilt_dict_keeps_the_age_of_its_file():
    """Only a file from before 0.4.1 may have axes of length 1 to spare."""
    model = models.conv_net()
    with patch_torch():
        state = {key[7:]: value for key, value in torch.load(fixture("0.3.1/dp_root")).items()}
        key = next(key for key in state if key.endswith("bias"))
        model.load_state_dict(state | {key: state[key][None]})
        with pytest.raises(RuntimeError, match="size mismatch"):
            model.load_state_dict(reloaded(state | {key: state[key][None]}))
    assert_computes_as_recorded(model, "0.3.1/dp_root")


def test_a_rebuilt_dict_does_not_pass_for_an_old_one():
    old, model = nn.InstanceNorm1d(2, True, True, True, True), nn.InstanceNorm1d(2, affine=True)
    with patch_torch(), pytest.raises(RuntimeError):
        model.load_state_dict(without(dict(reloaded(old.state_dict())), "num_batches_tracked"))


def test_values_that_torch_ruins_are_loaded_with_a_warning():
    model = nn.Linear(1, 1, bias=False).half()
    with patch_torch(), pytest.warns(MigrationWarning, match="do not fit the model's dtype"):
        model.load_state_dict(reloaded({"weight": torch.full((1, 1), 1e9)}))
    assert model.weight.isinf()


class Copying(nn.Linear):
    cut = 0

    def load_state_dict(self, state, strict=True):
        own = self.state_dict()
        for key, value in state.items():
            if strict or key[self.cut :] in own:
                own[key[self.cut :]].copy_(value)


@pytest.mark.parametrize("cut", [0, 7])
@pytest.mark.parametrize("strict", [True, False])
def test_a_model_that_copies_the_values_itself(strict, cut):
    old, model = nn.Linear(2, 2), Copying(2, 2)
    model.cut = cut
    with patch_torch():
        for _ in range(2):
            model.load_state_dict(nn.DataParallel(old).state_dict(), strict=strict)
    assert_same(model.state_dict(), old.state_dict())


def test_a_models_own_hook_goes_before_the_rules():
    def doubled(state, *_):
        state.update({key[7:]: 2 * state.pop(key) for key in [*state]})

    old, model = nn.Linear(2, 2), nn.Linear(2, 2)
    model._register_load_state_dict_pre_hook(doubled)
    with patch_torch():
        model.load_state_dict(nn.DataParallel(old).state_dict())
    assert torch.equal(model.weight, 2 * old.weight)


def replaced():
    owners = torch, torch.serialization, nn.Module, torch.optim.Optimizer, lr_scheduler.CyclicLR, Copying
    names = "load", "load_state_dict", "__init_subclass__"
    return [vars(owner).get(name) for owner in owners for name in names]


def test_it_nests_and_undoes_itself():
    before, signature = replaced(), inspect.signature(torch.load)
    torch.save([Copying(1, 1), argparse.Namespace(a=1)], "a.pth")
    with patch_torch():
        with pytest.raises(KeyError), patch_torch(classes=[Copying]):  # noqa: PT012
            assert type(torch.serialization.load("a.pth")[0]) is Copying
            raise KeyError
        from torch import load

        with warnings.catch_warnings(action="ignore"):
            assert type(load("a.pth")[0]) is not Copying
        assert inspect.signature(load) == signature
        assert pickle.loads(pickle.dumps(load)) is load
    assert replaced() == before
    with pytest.raises(pickle.UnpicklingError, match="Weights only"):
        load("a.pth", weights_only=True)


def test_it_holds_in_other_threads_and_for_the_hub(tmp_path):
    torch.save({"args": argparse.Namespace(a=1)}, "a.pth")
    found = []

    def fetch():
        found.append(
            torch.hub.load_state_dict_from_url((tmp_path / "a.pth").as_uri(), "hub", weights_only=True)
        )

    with patch_torch():
        (thread := threading.Thread(target=fetch)).start()
        thread.join()
    assert found[0]["args"].a == 1


@quiet
def test_it_keeps_nothing_alive():
    old, model = layers("a", "b"), layers("b", "a")
    optimizer = Adam(model.parameters())
    with patch_torch():
        weights, state = reloaded([nn.DataParallel(old).state_dict(), trained(old).state_dict()])
        optimizer.load_state_dict(state)
        model.load_state_dict(weights)
        held = *weights.values(), state["state"][0]["exp_avg"], model, optimizer, *model.parameters()
        references = [*map(weakref.ref, held)]
        del weights, state, model, optimizer, held
        gc.collect()
        assert [reference() for reference in references] == [None] * len(references)


@quiet
def test_our_own_calls_and_torchs_go_past_it():
    name, factory, optimizer_class = TRAINING[3]
    model = factory()
    optimizer, _ = training_for(model, optimizer_class)
    with patch_torch():
        torch.load(fixture(name))
        ckptcompat.load_state_dict(model, fixture(name), optimizer=optimizer)
        assert_same(pickle.loads(pickle.dumps(model.state_dict())), model.state_dict())
    assert_resumes_as_recorded(model, optimizer, None, name)


def test_rounding_to_the_models_dtype_needs_no_word():
    old, model = nn.Linear(3, 3), nn.Linear(3, 3).half()
    with patch_torch():
        model.load_state_dict(reloaded(old.state_dict()))
    assert torch.equal(model.weight, old.weight.half())


@quiet
def test_the_statistics_of_an_old_instance_norm_go_without_strict_too():
    model = models.style_net()
    with patch_torch():
        model.load_state_dict(torch.load(fixture("0.3.1/instance_norm_affine")), strict=False)
    assert_computes_as_recorded(model, "0.3.1/instance_norm_affine")


def test_the_state_of_another_scheduler_loads_with_a_warning():
    optimizer = SGD(net().parameters(), lr=1.0)
    saved, live = lr_scheduler.StepLR(optimizer, 3), lr_scheduler.CosineAnnealingLR(optimizer, 5)
    with patch_torch(), pytest.warns(MigrationWarning, match="state of this CosineAnnealingLR"):
        live.load_state_dict(reloaded(saved.state_dict()))
    assert live.step_size == 3


@quiet
def test_an_optimizer_that_was_loaded_first_for_other_names_is_refused():
    old, model = twins("a", "b"), twins("b", "a")
    with patch_torch():
        weights, state = reloaded([nn.DataParallel(old).state_dict(), trained(old).state_dict()])
        (optimizer := Adam(model.parameters())).load_state_dict(state)
        with pytest.raises(ValueError, match="Load the optimizer last"):
            model.load_state_dict({{"a": "b", "b": "a"}[k[7]] + k[8:]: v for k, v in weights.items()})
    assert optimizer.state


def test_later_weights_leave_an_optimizer_that_has_trained():
    model = layers("a", "b")
    optimizer = trained(model)
    with patch_torch():
        optimizer.load_state_dict(reloaded(optimizer.state_dict()))
        optimizer.step()
        before = copy.deepcopy(moments(model, optimizer))
        model.load_state_dict(reloaded(layers("b", "a").state_dict()))
    assert_same(moments(model, optimizer), before)


@quiet
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda model: model])
def test_moments_follow_in_dicts_that_were_read_before_the_patch(wrap, order):
    old, model = layers("a", "b"), layers("b", "a")
    old_optimizer, optimizer = trained(old), Adam(model.parameters())
    saved = reloaded([wrap(old).state_dict(), old_optimizer.state_dict()])
    with patch_torch():
        for holder, state in [*zip((model, optimizer), saved, strict=True)][::order]:
            holder.load_state_dict(state)
        (second := Adam(model.parameters())).load_state_dict(optimizer.state_dict())
    assert_same([moments(model, optimizer), moments(model, second)], [moments(old, old_optimizer)] * 2)


def test_a_state_that_the_program_has_trained_does_not_move():
    model = layers("b", "a")
    with patch_torch():
        model.load_state_dict(reloaded(layers("a", "b").state_dict()))
        first, second = trained(model), Adam(model.parameters())
        second.load_state_dict(first.state_dict())
    assert_same(moments(model, second), moments(model, first))


def test_an_optimizer_file_that_the_program_has_just_written_does_not_move():
    model = layers("b", "a")
    with patch_torch():
        model.load_state_dict(reloaded(layers("a", "b").state_dict()))
        first, second = trained(model), Adam(model.parameters())
        second.load_state_dict(reloaded(first.state_dict()))
    assert_same(moments(model, second), moments(model, first))


def test_float8_weights_that_torch_loads_without_their_scales_are_flagged():
    state = {"weight": torch.ones(2, 2).to(torch.float8_e4m3fn), "weight_scale": torch.tensor(0.5)}
    with ckptcompat.patch_torch(), pytest.warns(ckptcompat.MigrationWarning, match="without their scales"):
        nn.Linear(2, 2, bias=False).load_state_dict(state, strict=False)

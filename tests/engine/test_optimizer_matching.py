"""Whose state is whose. The judge is the optimizer that saved it, which knows its parameters."""

import copy
from collections import OrderedDict

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import prune

import ckptcompat
from ckptcompat import IncompatibleError, MigrationWarning

from fixtures.models import Named
from tests.support import own_training as own
from tests.support.helpers import assert_same, grades, migrated, quietly, snapshot, train_step

X = torch.linspace(-2, 2, 20).view(5, 4).sin()
needs_names = pytest.mark.skipif(torch.__version__ < "2.6", reason="optimizers take names from torch 2.6")
pytestmark = pytest.mark.filterwarnings("error::ckptcompat.MigrationWarning")


def layers(names, **options):
    return Named(*((name, nn.Linear(4, 4, **options)) for name in names))


def trained(model, optimizer):
    train_step(model, optimizer, X)
    return copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})


def states(model, optimizer):
    return {name: dict(optimizer.state.get(p, {})) for name, p in sorted(model.named_parameters())}


def resume(call, model, optimizer, checkpoint, **options):
    if call == "load_state_dict":
        return ckptcompat.load_state_dict(model, checkpoint, optimizer=optimizer, **options).migration
    if call == "migrate":
        result, report = migrated(checkpoint, model=model, **options)
    else:
        reports = []
        result = ckptcompat.load(checkpoint, model=model, on_report=reports.append, **options)
        (report,) = reports
    optimizer.load_state_dict(result["optimizer"])
    return report


every_call = pytest.mark.parametrize("call", ["load", "migrate", "load_state_dict"])


@needs_names
@every_call
def test_names_lead_moments_to_a_reordered_model_without_metadata(call):
    old, new = layers("cab"), layers("abc")
    saved, live = optim.Adam(old.named_parameters()), optim.Adam(new.named_parameters())
    checkpoint = trained(old, saved)
    quietly(resume, call, new, live, checkpoint | {"model": dict(checkpoint["model"])})
    assert_same(states(new, live), states(old, saved))
    assert live.param_groups[0]["param_names"] == [name for name, _ in new.named_parameters()]


@every_call
@pytest.mark.parametrize("build", [lambda: layers("cab"), lambda: layers(map(str, range(12)), bias=False)])
def test_sorted_keys_move_nothing(call, build):
    old, new = build(), build()
    saved, live = optim.Adam(old.parameters()), optim.Adam(new.parameters())
    checkpoint = trained(old, saved)
    report = resume(call, new, live, checkpoint | {"model": OrderedDict(sorted(checkpoint["model"].items()))})
    assert_same(states(new, live), states(old, saved))
    assert not report.changes


@every_call
def test_keys_that_may_be_sorted_by_chance_move_nothing_and_are_flagged(call):
    old, new = layers("ba", bias=False), layers("ba", bias=False)
    saved, live = optim.Adam(old.parameters()), optim.Adam(new.parameters())
    checkpoint = trained(old, saved)
    report = quietly(
        resume, call, new, live, checkpoint | {"model": dict(sorted(checkpoint["model"].items()))}
    )
    assert_same(states(new, live), states(old, saved))
    assert grades(report) == {("optimizer/order", "assumed")}


@every_call
@pytest.mark.parametrize(
    ("pruned", "is_built_first", "is_flagged"), [("n", True, True), ("nf", True, False), ("nf", False, True)]
)
def test_a_weight_that_pruning_put_behind_its_bias_keeps_its_moments(
    call, pruned, is_built_first, is_flagged
):
    old, new = (Named(("n", nn.LayerNorm(4)), ("f", nn.Linear(4, 4))) for _ in range(2))
    saved, live = optim.Adam(old.parameters()), optim.Adam(new.parameters())
    for name in pruned:
        prune.remove(prune.l1_unstructured(old.get_submodule(name), "weight", 0.25), "weight")
    saved = saved if is_built_first else optim.Adam(old.parameters())
    report = quietly(resume, call, new, live, trained(old, saved))
    assert_same(states(new, live), states(old, saved))
    assert (("optimizer/order", "assumed") in grades(report)) is is_flagged


def rates_by_layer(model):
    return [{"params": layer.parameters(), "lr": ord(name) / 1000} for name, layer in model.named_children()]


def test_rates_of_layers_that_changed_places_are_never_swapped_in_silence():
    old, new = layers("ab"), layers("ba")
    checkpoint = trained(old, optim.SGD(rates_by_layer(old)))
    assert ("optimizer/order", "undecided") in grades(migrated(checkpoint, model=new)[1])
    with pytest.raises(IncompatibleError, match="rates"):
        ckptcompat.load_state_dict(new, checkpoint, optimizer=optim.SGD(rates_by_layer(new)))


def test_groups_of_weights_and_of_biases_follow_a_reordered_model():
    def groups(model):
        return [{"params": [p for p in model.parameters() if p.dim() == rank]} for rank in (2, 1)]

    old, new = layers("abc"), layers("cab")
    saved, live = optim.Adam(groups(old)), optim.Adam(groups(new))
    quietly(resume, "load_state_dict", new, live, trained(old, saved))
    assert_same(states(new, live), states(old, saved))


@every_call
@pytest.mark.parametrize("has_base", [False, True], ids=["trainable parameters", "all parameters"])
def test_adapters_resume_without_their_frozen_base(call, has_base):
    old, new = layers(["base", "down", "up"]), layers(["base", "down", "up"])
    saved, live = (
        optim.Adam(
            p for p in model.base.requires_grad_(False) and model.parameters() if has_base or p.requires_grad
        )
        for model in (old, new)
    )
    checkpoint = trained(old, saved)
    del checkpoint["model"]["base.weight"], checkpoint["model"]["base.bias"]
    report = resume(call, new, live, checkpoint, allow_missing="base")
    assert_same(states(new, live), states(old, saved))
    assert not report.changes


def test_a_new_parameter_joins_the_live_group_that_has_it():
    def groups(model):
        return [{"params": [p for p in model.parameters() if p.dim() == rank]} for rank in (2, 1)]

    old, new = layers("ac"), layers("abc")
    saved, live = optim.Adam(groups(old)), optim.Adam(groups(new))
    report = quietly(resume, "load_state_dict", new, live, trained(old, saved), allow_missing="b")
    assert_same(
        states(new, live), dict(sorted((states(old, saved) | {"b.bias": {}, "b.weight": {}}).items()))
    )
    assert grades(report) == {("optimizer/reset", "lossy")}


@needs_names
@every_call
def test_names_that_a_child_gave_stay_its_own(call):
    old, new = (Named((name, layers(["fc"])), ("fc", nn.Linear(4, 4))) for name in ("encoder", "body"))
    saved, live = optim.Adam(old.encoder.named_parameters()), optim.Adam(new.body.named_parameters())
    resume(call, new, live, trained(old, saved), rename="encoder=body")
    assert_same(states(new.body, live), states(old.encoder, saved))
    assert live.param_groups[0]["param_names"] == ["fc.weight", "fc.bias"]


@needs_names
def test_the_names_of_a_layer_are_not_taken_for_those_of_its_namesake_in_a_child():
    model = Named(("encoder", layers(["fc"])), ("fc", nn.Linear(4, 4)))
    checkpoint = trained(model, optim.Adam(model.fc.named_parameters("fc")))
    with pytest.raises(IncompatibleError, match="fc"):
        resume("load_state_dict", model, optim.Adam(model.encoder.named_parameters("encoder")), checkpoint)


def test_of_two_optimizers_the_one_saved_beside_the_model_is_taken():
    g, d = layers("gh"), layers("de")
    saved, live = optim.Adam(g.parameters()), optim.Adam(g.parameters())
    checkpoint = {"D": trained(d, optim.Adam(d.parameters())), "G": trained(g, saved)}
    resume("load_state_dict", g, live, checkpoint)
    assert_same(states(g, live), states(g, saved))
    checkpoint["G"] = trained(g, optim.RMSprop(g.parameters()))
    with pytest.raises(IncompatibleError, match=r"beside 'D\.model'"):
        resume("load_state_dict", g, live, checkpoint)
    resume("load_state_dict", g, live, checkpoint, select_optimizer="D.optimizer")


def test_an_optimizer_that_fits_two_models_is_flagged_unless_one_is_a_copy():
    g, d = layers("gh"), layers("de")
    checkpoint, live = trained(g, optim.Adam(g.parameters())), optim.Adam(g.parameters())
    resume("load_state_dict", g, live, checkpoint | {"average": snapshot(g)}, select="model")
    with pytest.warns(MigrationWarning, match="optimizer/owner"):
        resume("load_state_dict", g, live, checkpoint | {"critic": d.state_dict()})


def test_a_scheduler_goes_with_the_optimizer_whose_rates_it_has():
    model = layers("a")
    first, second, live = (optim.lr_scheduler.StepLR(optim.SGD(model.parameters(), n), n) for n in (1, 2, 3))
    checkpoint = {
        "model": model.state_dict(),
        "optimizers": [first.optimizer.state_dict(), second.optimizer.state_dict()],
        "schedulers": [first.state_dict(), second.state_dict()],
    }
    resume(
        "load_state_dict", model, live.optimizer, checkpoint, scheduler=live, select_optimizer="optimizers.1"
    )
    assert live.step_size == 2


@pytest.mark.parametrize(
    "make", [own.Signum, own.OneNorm, own.Factored, getattr(optim, "Adafactor", optim.Adam)]
)
def test_state_in_any_shape_resumes_and_follows_a_reordered_model(make):
    old, same, other = layers("abc"), layers("abc"), layers("cab")
    checkpoint = trained(old, saved := make(old.parameters()))
    resume("load_state_dict", same, live := make(same.parameters()), checkpoint)
    assert_same(states(same, live), states(old, saved))
    quietly(resume, "load_state_dict", other, live := make(other.parameters()), checkpoint)
    assert_same(states(other, live), states(old, saved))


@pytest.mark.parametrize(
    "make", [optim.LBFGS, getattr(optim, "Adafactor", optim.Adam), own.Signum, own.Factored]
)
def test_state_for_parameters_of_another_size_is_refused(make):
    model, other = nn.Linear(4, 4, bias=False), nn.Linear(5, 7, bias=False)
    train_step(other, saved := make(other.parameters()), torch.ones(2, 5))
    with pytest.raises(IncompatibleError, match="no saved state fits"):
        resume(
            "load_state_dict",
            model,
            make(model.parameters()),
            {"w": model.state_dict(), "o": saved.state_dict()},
        )


def test_an_option_that_a_library_added_later_keeps_its_live_value():
    model = layers("a")
    checkpoint, live = trained(model, own.Signum(model.parameters())), own.Signum(model.parameters())
    live.defaults["caution"] = live.param_groups[0]["caution"] = True
    with pytest.warns(MigrationWarning, match="optimizer/class.*caution"):
        resume("load_state_dict", model, live, checkpoint)
    assert live.param_groups[0]["caution"]


class Wrapped(optim.Adam):
    def state_dict(self):
        return {
            "inner": super().state_dict(),
            "slow": [p.detach().clone() for p in self.param_groups[0]["params"]],
        }

    def load_state_dict(self, state):
        super().load_state_dict(state["inner"])
        self.slow = state["slow"]


def test_a_state_in_a_layout_of_its_own_resumes_while_the_parameters_stay():
    old, same, other = layers("ab"), layers("ab"), layers("ba")
    checkpoint = trained(old, Wrapped(old.parameters()))
    resume("load_state_dict", same, live := Wrapped(same.parameters()), checkpoint)
    assert_same(live.slow, checkpoint["optimizer"]["slow"])
    with pytest.raises(IncompatibleError, match="cannot follow"):
        resume("load_state_dict", other, Wrapped(other.parameters()), checkpoint)


def test_a_lazy_layer_resumes_and_is_held_to_the_files_shapes():
    old, new = layers("a"), Named(("a", nn.LazyLinear(4)))
    saved, live = optim.Adam(old.parameters()), optim.Adam(new.parameters())
    checkpoint = trained(old, saved)
    narrow = {"a.weight": torch.ones(4, 3), "a.bias": torch.ones(4)}
    with pytest.raises(IncompatibleError, match=r"\[4, 3\]"):
        resume("load_state_dict", new, live, checkpoint | {"model": narrow})
    resume("load_state_dict", new, live, checkpoint)
    assert_same(states(new, live), states(old, saved))


@pytest.mark.parametrize(
    ("saved", "given"),
    [({"capturable": True}, {}), ({"foreach": True}, {"foreach": False}), ({}, {"foreach": True})],
)
def test_the_live_optimizer_keeps_its_kernel(saved, given):
    model = layers("a")
    checkpoint, live = trained(model, optim.Adam(model.parameters())), optim.Adam(model.parameters(), **given)
    checkpoint["optimizer"]["param_groups"][0] |= saved
    with pytest.warns(MigrationWarning, match="optimizer/kernel"):
        resume("load_state_dict", model, live, checkpoint)
    assert all(
        live.param_groups[0][name] == live.defaults[name] for name in ("capturable", "foreach", "fused")
    )
    train_step(model, live, X)


@pytest.mark.skipif(torch.__version__ < "2.4", reason="fused Adam runs on the CPU from torch 2.4")
def test_a_fused_optimizer_steps_under_a_scaler_from_a_state_older_than_fusion():
    model = layers("a")
    checkpoint, live = (
        trained(model, optim.Adam(model.parameters())),
        optim.Adam(model.parameters(), fused=True),
    )
    for name in ("capturable", "foreach", "fused"):
        del checkpoint["optimizer"]["param_groups"][0][name]
    resume("load_state_dict", model, live, checkpoint)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(X).sum()).backward()
    scaler.step(live)
    assert live.state[model.a.bias]["step"] == 2


def test_a_new_scheduler_keeps_its_initial_rate_if_the_file_has_none():
    model = layers("a")
    checkpoint, live = trained(model, optim.SGD(model.parameters(), 0.1)), optim.SGD(model.parameters(), 0.5)
    optim.lr_scheduler.CosineAnnealingLR(live, 10)
    resume("load_state_dict", model, live, checkpoint)
    assert (live.param_groups[0]["lr"], live.param_groups[0]["initial_lr"]) == (0.1, 0.5)


def test_moments_that_the_models_dtype_cannot_hold_are_refused_and_rounded_ones_named():
    old, new = layers("a"), layers("a").half()
    checkpoint, live = trained(old, optim.Adam(old.parameters())), optim.Adam(new.parameters())
    checkpoint["model"] = snapshot(new)
    with pytest.warns(MigrationWarning, match="cast the moments"):
        resume("load_state_dict", new, optim.Adam(new.parameters()), checkpoint)
    checkpoint["optimizer"]["state"][1]["exp_avg_sq"][0] = 7e4
    with pytest.raises(IncompatibleError) as refusal:
        resume("load_state_dict", new, live, checkpoint)
    assert [(f.kind, f.names) for f in refusal.value.findings] == [("dtype-overflow", ("a.bias",))]
    assert not live.state


@pytest.mark.parametrize("select", [None, "progress"])
def test_a_scheduler_without_torchs_fields_is_found_by_its_own(select):
    model = layers("a")
    live = own.Noam(optim.SGD(model.parameters()))
    checkpoint = trained(model, live.optimizer) | {"progress": {"updates": 7}, "log": {"loss": 1}}
    resume("load_state_dict", model, live.optimizer, checkpoint, scheduler=live, select_scheduler=select)
    assert live.updates == 7
    with pytest.raises(IncompatibleError, match="differs from Noam"):
        resume("load_state_dict", model, live.optimizer, checkpoint, scheduler=live, select_scheduler="log")


def test_an_authors_scheduler_may_have_gained_a_field_as_it_stepped():
    model = layers("a")
    saved, live = (own.Steps(optim.SGD(model.parameters())) for _ in range(2))
    saved.is_warm = True
    checkpoint = trained(model, saved.optimizer) | {"scheduler": saved.state_dict()}
    with pytest.warns(MigrationWarning, match="optimizer/class.*is_warm"):
        resume("load_state_dict", model, live.optimizer, checkpoint, scheduler=live)
    assert live.is_warm


def body_and_head(model):
    *body, head = model.children()
    return [{"params": nn.Sequential(*body).parameters()}, {"params": head.parameters()}]


def by_rank(model):
    return [{"params": [p for p in model.parameters() if p.dim() == rank]} for rank in (2, 1)]


def by_sorted_names(model):
    return [
        {"params": [p for _, p in sorted(model.named_parameters()) if p.dim() == rank]} for rank in (2, 1)
    ]


@pytest.mark.parametrize("groups", [body_and_head, by_rank, by_sorted_names])
@pytest.mark.parametrize("has_moments", [True, False], ids=["trained", "never trained"])
def test_a_layer_is_dropped_and_another_added_under_several_groups(groups, has_moments):
    old, new = layers("cxba"), layers("cbya")
    old.x.requires_grad_(has_moments)
    saved, live = optim.Adam(groups(old)), optim.Adam(groups(new))
    report = quietly(resume, "load_state_dict", new, live, trained(old, saved), drop="x", allow_missing="y")
    kept = {name: state for name, state in states(old, saved).items() if name[0] != "x"}
    assert_same(states(new, live), kept | {"y.bias": {}, "y.weight": {}})
    assert ("optimizer/reset", "lossy") in grades(report)


@pytest.mark.parametrize(("names", "rename"), [("zbc", {"a": "z"}), ("bca", {})])
def test_groups_of_sorted_names_follow_a_rename_and_ignore_the_models_order(names, rename):
    old, new = layers("abc"), layers(names)
    saved, live = optim.Adam(by_sorted_names(old)), optim.Adam(by_sorted_names(new))
    quietly(resume, "load_state_dict", new, live, trained(old, saved), rename=rename)
    for name, layer in old.named_children():
        assert_same(live.state[new.get_submodule(rename.get(name, name)).bias], saved.state[layer.bias])


@needs_names
@pytest.mark.parametrize("part", [slice(1, None), slice(None, None, -1)], ids=["tail", "reversed"])
def test_names_that_a_slice_renumbered_are_not_taken_for_keys(part):
    old, new = layers("012"), layers("012")
    saved, live = (optim.Adam(nn.ModuleList([*m.children()][part]).named_parameters()) for m in (old, new))
    resume("load_state_dict", new, live, trained(old, saved))
    assert_same(states(new, live), states(old, saved))


def test_an_optimizer_named_after_a_twin_is_flagged_and_a_copys_own_is_no_rival():
    actor, critic = layers("a"), layers("a")
    saved, live = trained(critic, optim.Adam(critic.parameters())), optim.Adam(actor.parameters())
    twins = {"actor": actor.state_dict(), "critic": saved["model"], "critic_optimizer": saved["optimizer"]}
    with pytest.warns(MigrationWarning, match="optimizer/owner"):
        resume("load_state_dict", actor, live, twins, select="actor")
    resume("load_state_dict", actor, live, saved | {"best": copy.deepcopy(saved)}, select="model")


def test_equal_schedulers_need_no_choice():
    model = layers("a")
    saved, live = (optim.lr_scheduler.StepLR(optim.SGD(model.parameters()), size) for size in (2, 3))
    checkpoint = trained(model, saved.optimizer) | {"one": saved.state_dict(), "other": saved.state_dict()}
    resume("load_state_dict", model, live.optimizer, checkpoint, scheduler=live)
    assert live.step_size == 2


def test_another_librarys_state_with_adams_options_is_refused_or_flagged():
    model = layers("a")
    checkpoint = trained(model, optim.Adam(model.parameters()))
    for state in checkpoint["optimizer"]["state"].values():
        state["last_grad"] = state["exp_avg"]
    with pytest.warns(MigrationWarning, match="optimizer/class.*last_grad"):
        resume("load_state_dict", model, optim.Adam(model.parameters()), checkpoint)
    for state in checkpoint["optimizer"]["state"].values():
        state["exp_avg_var"] = state.pop("exp_avg_sq")
    with pytest.raises(IncompatibleError, match="lacks exp_avg_sq"):
        resume("load_state_dict", model, optim.Adam(model.parameters()), checkpoint)

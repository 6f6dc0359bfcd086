"""Fitting a model: prefixes, ties, waivers, its own hooks, the meta device, and what a refusal says."""

import io
import re
from pathlib import Path

import pytest
import torch
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim.swa_utils import AveragedModel

import ckptcompat
from ckptcompat import IncompatibleError, MigrationWarning, UsageError

from fixtures import models
from fixtures.models import Named
from tests.support.helpers import (
    assert_same,
    cli,
    grades,
    migrated,
    quietly,
    saved,
    snapshot,
    spec,
    train_step,
)


def assert_same_weights(model, other):
    assert_same(list(model.state_dict().values()), list(other.state_dict().values()))


def classifier(classes, backbone=models.mlp):
    return Named(("backbone", backbone()), ("head", nn.Linear(2, classes)))


@pytest.mark.parametrize("wrap_file", [lambda x: x, nn.DataParallel], ids=["bare", "parallel"])
@pytest.mark.parametrize("wrap_model", [lambda x: x, nn.DataParallel], ids=["bare", "parallel"])
@pytest.mark.parametrize("is_in_file", [True, False])
def test_lightnings_prefix_comes_and_goes(wrap_file, wrap_model, is_in_file):
    old, new = models.conv_net(), models.conv_net()
    outer = Named(("model", wrap_file(old) if is_in_file else wrap_model(new)))
    model, source = (wrap_model(new), outer) if is_in_file else (outer, wrap_file(old))
    with pytest.warns(MigrationWarning, match="the prefix 'model.'"):
        ckptcompat.load_state_dict(model, {"epoch": 1, "state_dict": source.state_dict()})
    assert_same_weights(new, old)


def test_a_backbone_is_taken_out_only_once_the_head_is_waived():
    old, new = classifier(3), models.mlp()
    with pytest.raises(IncompatibleError, match=r'drop=\["head"\] loads the rest'):
        ckptcompat.load_state_dict(new, old.state_dict())
    quietly(ckptcompat.load_state_dict, new, old.state_dict(), drop="head")
    assert_same_weights(new, old.backbone)


def test_a_backbone_is_put_in_only_once_the_head_is_waived():
    old, new = models.mlp(), classifier(3)
    with pytest.raises(IncompatibleError, match=r'allow_missing=\["head"\] loads the rest'):
        ckptcompat.load_state_dict(new, old.state_dict())
    report = quietly(ckptcompat.load_state_dict, new, old.state_dict(), allow_missing=["head.*"])
    assert report.missing_keys == ["head.weight", "head.bias"]
    assert_same_weights(new.backbone, old)


@pytest.mark.parametrize("strict", [True, False])
def test_two_places_that_fit_are_never_chosen_between(strict):
    pair, model = Named(("student", models.mlp()), ("teacher", models.mlp())), models.mlp()
    with pytest.raises(IncompatibleError, match=r'rename=\["student="\] or rename=\["teacher="\]'):
        ckptcompat.load_state_dict(model, pair.state_dict(), strict=strict)
    quietly(ckptcompat.load_state_dict, model, pair.state_dict(), rename={"teacher": ""}, drop="student")
    assert_same_weights(model, pair.teacher)


def test_a_lone_layer_is_not_picked_out_of_a_network():
    with pytest.raises(IncompatibleError, match="none of its tensors"):
        ckptcompat.load_state_dict(nn.Linear(5, 2), models.mlp().state_dict(), strict=False)


@pytest.mark.parametrize("in_file", [True, False])
def test_an_averaged_model_on_either_side(in_file):
    averaged, bare = AveragedModel(models.mlp()), models.mlp()
    model, source = (bare, averaged) if in_file else (averaged, bare)
    quietly(ckptcompat.load_state_dict, model, source.state_dict())
    assert_same_weights(averaged.module, bare)


def test_without_a_model_an_averaged_model_stays_one_until_asked():
    state = AveragedModel(models.mlp()).state_dict()
    result, report = migrated(state)
    assert (list(result), grades(report)) == (list(state), {("averaged-model", "undecided")})
    assert list(migrated(state, apply="averaged-model")[0]) == list(models.mlp().state_dict())


def test_copies_of_the_weights_take_the_models_form_and_keep_their_own_kind():
    old, new = models.vocoder_parametrized(), models.vocoder()
    checkpoint = {"model": nn.DataParallel(old).state_dict(), "ema": old.state_dict()}
    checkpoint["swa"] = AveragedModel(old).state_dict()
    result, _ = migrated(checkpoint, model=new, select="model")
    assert list(result["ema"]) == list(result["model"]) == list(new.state_dict())
    assert list(result["swa"]) == ["n_averaged", *(f"module.{key}" for key in new.state_dict())]


@pytest.mark.parametrize("in_file", [True, False])
def test_versions_are_found_through_activation_checkpointing(in_file):
    class Versioned(nn.Linear):
        _version = 7

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            self.seen = metadata.get("version")
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    layer = Versioned(2, 2)
    bare, wrapped = Named(("block", layer)), Named(("block", checkpoint_wrapper(layer)))
    model, source = (bare, wrapped) if in_file else (wrapped, bare)
    model.load_state_dict(migrated(source.state_dict(), model=model)[0])
    assert layer.seen == 7
    assert not ckptcompat.migrate("new.pth", model=model, dry_run=True).needs_migration


def test_a_tie_that_the_file_stores_once_is_restored():
    old, new = models.word_model(), models.word_model()
    state = {key: value for key, value in old.state_dict().items() if key != "decoder.weight"}
    result, report = migrated(state, model=new)
    new.load_state_dict(result)
    assert result["decoder.weight"].data_ptr() == result["encoder.weight"].data_ptr()
    assert grades(report) == {("fit/tie", "exact")}


def test_a_transposed_tie_must_agree_too():
    def autoencoder():
        model = Named(("encode", nn.Linear(3, 3)), ("decode", nn.Linear(3, 3)))
        model.decode.weight = nn.Parameter(model.encode.weight.t())
        return model

    state = autoencoder().state_dict()
    ckptcompat.load_state_dict(autoencoder(), state)
    with pytest.raises(IncompatibleError, match="ties these"):
        ckptcompat.load_state_dict(autoencoder(), state | {"decode.weight": torch.ones(3, 3)})


@pytest.mark.parametrize("option", ["drop", "allow_missing", "rename"])
def test_a_waiver_that_matches_nothing_is_flagged(option):
    with pytest.warns(MigrationWarning, match="fc9.* matched nothing"):
        ckptcompat.load_state_dict(
            models.mlp(), models.mlp().state_dict(), **{option: "fc9=x" if option == "rename" else "fc9"}
        )


def test_waivers_cannot_excuse_loading_nothing():
    with pytest.raises(IncompatibleError, match="none of its tensors would be loaded"):
        ckptcompat.load_state_dict(
            models.conv_net(), models.mlp().state_dict(), drop="**", allow_missing="**"
        )


def test_allow_missing_needs_a_model():
    with pytest.raises(UsageError, match="model="):
        ckptcompat.load(models.mlp().state_dict(), allow_missing="fc1")


def stack(depth):
    return Named(("blocks", nn.Sequential(*(nn.Linear(2, 2) for _ in range(depth)))))


@pytest.mark.parametrize(
    ("old", "new", "diagnosis"),
    [
        (classifier(1000), classifier(10), "only the classifier differs: 1000 against 10 classes"),
        (stack(4), stack(6), r"only the depth differs: 4 against 6 of blocks.\*"),
    ],
    ids=["classes", "depth"],
)
def test_a_mismatch_gets_a_short_diagnosis_and_options_that_work(old, new, diagnosis):
    with pytest.raises(IncompatibleError, match=diagnosis) as refusal:
        ckptcompat.load_state_dict(new, nn.DataParallel(old).state_dict())
    advice = re.search(r"is meant, (.*) loads the rest", refusal.value.next_step)[1]
    options = eval(f"dict({advice})")  # As a caller would paste it.
    assert quietly(ckptcompat.load_state_dict, new, nn.DataParallel(old).state_dict(), **options).missing_keys


def test_an_optimizer_resumes_with_a_new_head():
    old, new = classifier(7), classifier(3)
    old_optimizer, optimizer = optim.Adam(old.parameters()), optim.Adam(new.parameters())
    train_step(old, old_optimizer, torch.randn(2, 6))
    checkpoint = {"model": old.state_dict(), "optimizer": old_optimizer.state_dict()}
    quietly(
        ckptcompat.load_state_dict, new, checkpoint, optimizer=optimizer, drop="head", allow_missing="head"
    )
    assert_same(optimizer.state[new.backbone.fc2.bias], old_optimizer.state[old.backbone.fc2.bias])
    assert new.head.bias not in optimizer.state


def test_left_over_keys_get_a_proposal_that_is_applied_only_when_accepted():
    old = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 2))
    torch.save(nn.DataParallel(old).state_dict(), "old.pth")
    refused = cli("migrate", "old.pth", "--model", spec("mlp"), "--propose", "guess.toml")
    assert refused.exit_code == 1
    assert "0 to fc1, 2 to fc2" in refused.stderr
    assert not Path("old.migrated.pth").exists()

    assert cli("migrate", "old.pth", "--model", spec("mlp"), "--rules", "guess.toml").exit_code == 0
    (new := models.mlp()).load_state_dict(torch.load("old.migrated.pth"))
    assert_same_weights(new, old)
    Path("guess.toml").write_text("edited")
    cli("migrate", "old.pth", "--model", spec("mlp"), "--propose", "guess.toml", "--dry-run")
    assert Path("guess.toml").read_text() == "edited"


def test_a_proposal_says_where_only_the_order_paired_layers():
    with pytest.raises(IncompatibleError) as refusal:
        ckptcompat.load_state_dict(
            stack(2), Named(("a", nn.Linear(2, 2)), ("b", nn.Linear(2, 2))).state_dict()
        )
    assert refusal.value.proposal.count("by their order only") == 2


class Renovated(nn.Linear):
    """Once called its weight `kernel`, and kept it transposed."""

    def _load_from_state_dict(self, state, prefix, *rest):
        if f"{prefix}kernel" in state:
            state[f"{prefix}weight"] = state.pop(f"{prefix}kernel").mul_(2).t()
        super()._load_from_state_dict(state, prefix, *rest)


@pytest.mark.parametrize("width", [3, 3000], ids=["small", "large"])
@pytest.mark.parametrize("strict", [True, False])
def test_the_models_own_hook_takes_the_keys_that_it_knows(width, strict):
    model = nn.DataParallel(Named(("fc", Renovated(width, 2))))
    state = {"fc.kernel": torch.randn(width, 2), "fc.bias": torch.ones(2)}
    report = ckptcompat.load_state_dict(model, io.BytesIO(saved(state)), strict=strict)
    assert tuple(report) == ([], [])
    assert model.module.fc.weight.equal(2 * state["fc.kernel"].t())


def test_a_refusal_leaves_a_model_with_hooks_untouched():
    model = Named(("fc", Renovated(3, 2)), ("out", nn.Linear(2, 2)))
    before, state = snapshot(model), {"fc.kernel": torch.ones(3, 2), "fc.bias": torch.ones(2)}
    with pytest.raises(IncompatibleError) as refusal:
        ckptcompat.load_state_dict(model, state)
    assert [finding.names for finding in refusal.value.findings] == [("out.weight", "out.bias")]
    assert_same(snapshot(model), before)
    assert state["fc.kernel"].equal(torch.ones(3, 2))


def test_a_hook_may_excuse_a_key_but_not_a_load_of_nothing():
    def forgive(_, keys):
        keys.missing_keys.clear()
        keys.unexpected_keys.clear()

    (model := models.mlp()).register_load_state_dict_post_hook(forgive)
    state = {key: value for key, value in models.mlp().state_dict().items() if key != "fc2.bias"}
    assert ckptcompat.load_state_dict(model, state).missing_keys == ["fc2.bias"]
    with pytest.raises(IncompatibleError):
        ckptcompat.load_state_dict(model, {"other.weight": torch.ones(1)})


@pytest.mark.parametrize("factory", [models.word_model, models.conv_net, models.vocoder_parametrized])
def test_a_model_on_the_meta_device_gets_memory_and_keeps_its_ties(factory):
    with torch.device("meta"):
        model = factory()
    old, optimizer = factory(), optim.SGD(model.parameters(), lr=1)
    checkpoint = {"model": old.state_dict(), "optimizer": optim.SGD(old.parameters(), lr=0.5).state_dict()}
    ckptcompat.load_state_dict(model, checkpoint, optimizer=optimizer)
    assert_same_weights(model, old)
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
    assert len(list(model.parameters())) == len(list(old.parameters()))
    if factory is models.word_model:
        words = torch.randint(11, (3, 2))
        assert model(words).equal(old(words))


def test_what_stays_on_the_meta_device_is_named():
    model = nn.Linear(2, 2, device="meta")
    model.register_buffer("table", torch.ones(2, device="meta"), persistent=False)
    with pytest.warns(MigrationWarning, match="stay on the meta device: table"):
        ckptcompat.load_state_dict(model, nn.Linear(2, 2).state_dict())


def test_a_hook_that_closes_over_the_model_cannot_reach_it_before_the_load():
    model = models.mlp()
    model.fc1._register_load_state_dict_pre_hook(lambda *_: model.fc2.bias.data.add_(1))
    before = snapshot(model)
    with pytest.raises(IncompatibleError):
        ckptcompat.load_state_dict(model, before | {"fc1.extra": torch.ones(1)})
    assert_same(snapshot(model), before)


def test_a_librarys_own_hook_comes_before_a_rule_for_its_drift():
    def convert(state, prefix, *_):
        if f"{prefix}gamma" in state:
            state[f"{prefix}weight"] = state.pop(f"{prefix}gamma") + 1
            state[f"{prefix}bias"] = state.pop(f"{prefix}beta")

    model = Named(("LayerNorm", nn.LayerNorm(2)))
    model.LayerNorm._register_load_state_dict_pre_hook(convert)
    ckptcompat.load_state_dict(model, {"LayerNorm.gamma": torch.ones(2), "LayerNorm.beta": torch.ones(2)})
    assert model.LayerNorm.weight.tolist() == [2, 2]


def stepped(model, parameters):
    optimizer = optim.Adam(parameters)
    train_step(model, optimizer, torch.randn(2, 6))
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, optimizer


def test_moments_find_their_parameter_among_keys_that_strict_false_lets_pass():
    old, new = (Named(*((name, nn.Linear(6, 6)) for name in names)) for names in (["old", "z"], ["z", "new"]))
    (checkpoint, old_optimizer), optimizer = stepped(old, old.parameters()), optim.Adam(new.parameters())
    quietly(ckptcompat.load_state_dict, new, checkpoint, optimizer=optimizer, strict=False)
    assert_same(optimizer.state[new.z.weight], old_optimizer.state[old.z.weight])
    assert new.new.weight not in optimizer.state


def test_moments_of_keys_that_a_hook_renames_are_only_assumed_to_fit():
    old, new = Named(("fc", nn.Linear(6, 6))), Named(("fc", Renovated(6, 6)))
    checkpoint, _ = stepped(old, old.parameters())
    checkpoint["model"] = {
        key.replace("weight", "kernel"): value for key, value in checkpoint["model"].items()
    }
    with pytest.warns(MigrationWarning, match="only go by position"):
        ckptcompat.load_state_dict(new, checkpoint, optimizer=optim.Adam(new.parameters()))


def test_a_new_head_takes_the_place_of_the_old_in_its_own_group():
    def groups(model):
        return [{"params": layer.parameters()} for layer in model]

    old, new = classifier(7), classifier(3)
    (checkpoint, old_optimizer), optimizer = stepped(old, groups(old)), optim.Adam(groups(new))
    result, _ = migrated(checkpoint, model=new, drop="head", allow_missing="head")
    optimizer.load_state_dict(result["optimizer"])
    body = [name for name, _ in new.named_parameters() if not name.startswith("head.")]
    assert body
    for name in body:
        assert_same(optimizer.state[new.get_parameter(name)], old_optimizer.state[old.get_parameter(name)])
    assert not any(parameter in optimizer.state for parameter in new.head.parameters())
    train_step(new, optimizer, torch.randn(2, 6))
    assert optimizer.state[new.head.weight]["step"] == 1


def test_a_student_resumes_without_its_teacher():
    pair, new = Named(("model", models.mlp()), ("teacher", models.mlp())), models.mlp()
    checkpoint, old_optimizer = stepped(pair.model, pair.model.parameters())
    checkpoint["model"], optimizer = pair.state_dict(), optim.Adam(new.parameters())
    quietly(ckptcompat.load_state_dict, new, checkpoint, optimizer=optimizer, drop="teacher")
    assert_same(optimizer.state[new.fc2.bias], old_optimizer.state[pair.model.fc2.bias])

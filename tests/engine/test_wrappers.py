from collections import OrderedDict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ckptcompat
from ckptcompat import IncompatibleError

from fixtures import models
from fixtures.models import Named
from tests.support.helpers import assert_same, grades, migrated, quietly


def compiled(layer):
    return Named(("_orig_mod", layer))


def network(wrappers):
    """One network with two real children called `module`, wrapped at each of five places."""

    def wrap(place, layer):
        for wrapper in wrappers[place]:
            layer = wrapper(layer)
        return layer

    block = Named(("module", wrap(0, nn.Linear(2, 2))), ("norm", wrap(1, nn.BatchNorm1d(2))))
    block.register_parameter("weight", nn.Parameter(torch.randn(2, 2)))
    return wrap(4, Named(("module", wrap(2, block)), ("head", wrap(3, nn.Linear(2, 2)))))


wrappings = st.lists(
    st.lists(st.sampled_from([nn.DataParallel, compiled]), max_size=2), min_size=5, max_size=5
)


@given(in_file=wrappings, in_model=wrappings)
def test_any_wrapping_loads_into_any_other(in_file, in_model):
    old, new = network(in_file), network(in_model)
    state = quietly(ckptcompat.migrate_state_dict, old.state_dict(), model=new)
    new.load_state_dict(state)
    assert_same(list(new.state_dict().values()), list(old.state_dict().values()))
    (norm,) = (name for name, layer in new.named_modules() if isinstance(layer, nn.BatchNorm1d))
    assert state._metadata[norm] == {"version": 2}


def test_a_really_compiled_model_takes_bare_keys_and_gives_them():
    bare, wrapped = models.mlp(), torch.compile(nn.DataParallel(models.mlp()), backend="eager")
    report = ckptcompat.load_state_dict(wrapped, bare.state_dict())
    assert grades(report) == {("compile-prefix", "exact"), ("module-prefix", "exact")}
    assert_same(migrated(wrapped.state_dict())[0], bare.state_dict())


def test_without_a_model_the_root_is_stripped_and_metadata_follows():
    model = models.conv_net()
    state, report = migrated(nn.DataParallel(nn.DataParallel(model)).state_dict())
    assert_same(state, model.state_dict())
    assert grades(report) == {("module-prefix", "assumed")}


@pytest.mark.parametrize("keys", [["modules.0.w"], ["module_a.w"], ["_module.w"], ["module"], ["a.module"]])
def test_names_that_only_resemble_a_wrapper_are_left_alone(keys):
    state, report = migrated({key: torch.ones(1) for key in keys})
    assert (list(state), report.changes) == (keys, ())


@pytest.mark.parametrize("keys", [["a.module.w", "b.w"], ["module.w", "head.w"]])
def test_without_a_model_an_inner_segment_is_undecided(keys):
    state, report = migrated({key: torch.ones(1) for key in keys})
    assert (list(state), grades(report)) == (keys, {("module-prefix", "undecided")})


def test_apply_decides_layer_by_layer():
    state, _ = migrated({"a.module.w": torch.ones(1), "b.module.w": torch.ones(1)}, apply=["module-prefix:b"])
    assert list(state) == ["a.module.w", "b.w"]


def test_apply_that_matches_nothing_is_flagged():
    _, report = migrated({"a.module.w": torch.ones(1)}, apply=["module-prefix:typo"])
    assert any('apply=["module-prefix:typo"] matched nothing' in change.message for change in report.changes)


def test_the_rule_can_be_turned_off():
    assert list(migrated({"module.w": torch.ones(1)}, skip_rules=["module-prefix"])[0]) == ["module.w"]


def test_a_real_child_called_module_is_left_alone():
    assert ckptcompat.load_state_dict(models.skip(), models.skip().state_dict()).changes == ()


def test_inserting_above_a_real_child_is_only_assumed():
    with pytest.warns(ckptcompat.MigrationWarning, match="assumed.*inserted"):
        ckptcompat.load_state_dict(models.skip(), nn.Linear(6, 6).state_dict())


def test_a_partial_file_keeps_its_real_child():
    model = Named(("module", nn.Linear(2, 2)), ("head", nn.Linear(2, 2)))
    part = {key: value for key, value in model.state_dict().items() if key.startswith("module.")}
    assert ckptcompat.load_state_dict(model, part, strict=False).missing_keys == ["head.weight", "head.bias"]


@pytest.mark.parametrize("options", [{"model": nn.Linear(1, 1, bias=False)}, {"apply": ["module-prefix"]}])
def test_a_collision_is_an_error_and_never_an_overwrite(options):
    state = OrderedDict({"weight": torch.zeros(1, 1), "module.weight": torch.ones(1, 1)})
    with pytest.raises(IncompatibleError, match=r"weight and module\.weight would both become weight"):
        ckptcompat.migrate_state_dict(state, **options)

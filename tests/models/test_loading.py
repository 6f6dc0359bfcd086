"""The library calls that work in memory."""

import argparse
import copy
import io
import pickle
import types
import warnings

import pytest
import torch
from torch import nn

import ckptcompat
from ckptcompat import IncompatibleError, MigrationWarning, PartialLoadError, UsageError

from fixtures import models
from tests.support.helpers import (
    MAIN,
    assert_computes_as_recorded,
    assert_same,
    fixture,
    quietly,
    saved,
    snapshot,
)


def changed(model, **entries):
    state = model.state_dict() | {key.replace("__", "."): value for key, value in entries.items()}
    return {key: value for key, value in state.items() if value is not None}


@pytest.mark.parametrize(
    ("factory", "entries", "kind"),
    [
        (models.mlp, {"fc2__bias": None}, "missing-keys"),
        (models.mlp, {"extra": torch.ones(1)}, "unexpected-keys"),
        (models.mlp, {"fc2__bias": torch.ones(3)}, "shape-mismatch"),
        (models.mlp, {"fc2__bias": "text"}, "shape-mismatch"),
        (models.mlp, {"fc2__bias": torch.ones(2, dtype=torch.int8)}, "dtype-mismatch"),
        (models.mlp, {"fc2__bias": torch.full((2,), 1e300, dtype=torch.float64)}, "dtype-overflow"),
        (models.mlp, {"fc2__bias": torch.ones(2, device="meta")}, "layout-mismatch"),
        (models.mlp, {"fc2__bias": torch.ones(2).to_sparse()}, "layout-mismatch"),
        (models.word_model, {"decoder__weight": torch.ones(11, 4)}, "tie-conflict"),
    ],
)
def test_a_refusal_leaves_the_model_and_the_mapping_untouched(factory, entries, kind):
    model = factory()
    state = {f"module.{key}": value for key, value in changed(factory(), **entries).items()}
    before, given = snapshot(model), dict(state)
    with pytest.raises(IncompatibleError) as refusal:
        ckptcompat.load_state_dict(model, state)
    assert [finding.kind for finding in refusal.value.findings] == [kind]
    assert_same(snapshot(model), before)
    assert [(key, id(value)) for key, value in state.items()] == [
        (key, id(value)) for key, value in given.items()
    ]


def test_the_result_reads_like_torchs():
    state = changed(models.mlp(), fc2__bias=None, extra=torch.ones(1))
    model, judge = models.mlp(), models.mlp()
    report = ckptcompat.load_state_dict(model, state, strict=False)
    expected = judge.load_state_dict(state, strict=False)
    assert tuple(report) == (report.missing_keys, report.unexpected_keys) == tuple(expected)
    assert torch.equal(model.fc2.weight, judge.fc2.weight)


@pytest.mark.parametrize(
    "state", [{"other.weight": torch.ones(1)}, {}, changed(models.mlp(), fc2__bias=torch.ones(3))]
)
def test_even_strict_false_refuses_wrong_shapes_and_loading_nothing(state):
    with pytest.raises(IncompatibleError):
        ckptcompat.load_state_dict(models.mlp(), state, strict=False)


def test_success_changes_nothing_of_the_callers_and_copies_no_tensor():
    args = argparse.Namespace(a=1)
    checkpoint = {"weights": nn.DataParallel(models.conv_net()).state_dict(), "args": args}
    before = copy.deepcopy(checkpoint)
    result = quietly(ckptcompat.load, types.MappingProxyType(checkpoint))
    assert_same(checkpoint, before)
    assert result["args"] is args
    assert result["weights"]["classifier.bias"] is checkpoint["weights"]["module.classifier.bias"]


def test_what_is_not_exact_warns_at_the_callers_line():
    reports = []
    with pytest.warns(MigrationWarning, match="assumed.*module-prefix") as caught:
        ckptcompat.load(fixture(MAIN), on_report=reports.append)
    assert [warning.filename for warning in caught] == [__file__]
    assert reports[0].origin.latest == "0.3.1"


def test_a_warning_turned_error_comes_before_the_load():
    model = models.style_net()
    before = snapshot(model)
    with pytest.raises(MigrationWarning):
        ckptcompat.load_state_dict(model, fixture("0.3.1/instance_norm_affine"))
    assert_same(snapshot(model), before)


def test_a_cast_that_loses_precision_is_reported():
    with pytest.warns(MigrationWarning, match="cast float32 to the model's float16"):
        ckptcompat.load_state_dict(models.mlp().half(), models.mlp().state_dict())
    report = ckptcompat.load_state_dict(models.mlp(), models.mlp().half().state_dict())
    assert [change.grade for change in report.changes] == ["exact"]


def test_equal_copies_of_a_tied_weight_load_and_stay_tied():
    model, state = models.word_model(), models.word_model().state_dict()
    models.word_model().load_state_dict(state, assign=True)  # Leaves a flag in `_metadata`.
    state["decoder.weight"] = state["decoder.weight"].clone()
    ckptcompat.load_state_dict(model, state)
    assert model.decoder.weight is model.encoder.weight


def test_several_state_dicts_that_fit_need_a_choice():
    first, second, model = models.mlp(), models.mlp(), models.mlp()
    checkpoint = {
        "nets": [first.state_dict(), {"ema.0": second.state_dict()}],
        "d": nn.Linear(1, 1).state_dict(),
    }
    with pytest.raises(UsageError, match=r"`select=`: 'nets.0', 'nets.1.ema.0'"):
        ckptcompat.load_state_dict(model, checkpoint)
    for select in ("nets.1.ema.0", ("nets", 1, "ema.0")):
        ckptcompat.load_state_dict(model := models.mlp(), checkpoint, select=select)
        assert_same(snapshot(model), snapshot(second))
    assert ckptcompat.load_state_dict(nn.Linear(1, 1), checkpoint).migration.selected == "d"


def test_a_copy_of_the_selected_weights_is_fitted_alike():
    checkpoint = {"model": models.skip().state_dict(), "ema": models.skip().state_dict()}
    assert_same(ckptcompat.load(checkpoint, model=models.skip(), select="model"), checkpoint)


def test_a_loss_tensor_does_not_make_the_root_a_state_dict():
    data = saved({"loss": torch.tensor(0.5), "net": models.mlp().state_dict()})
    assert (
        ckptcompat.load_state_dict(models.mlp(), io.BytesIO(data), strict=False).migration.selected == "net"
    )


def unmigrated():
    rules = ["module-prefix", "weight-norm-g"]
    return quietly(ckptcompat.load, fixture(MAIN), skip_rules=rules)["state_dict"]


def test_a_hook_that_migrates_works_inside_a_parent_and_does_not_recurse(tmp_path):
    def hook(module, state_dict, prefix, *_):
        with (tmp_path / "calls").open("a") as calls:  # A copy of the hook has copies of its variables.
            calls.write(".")
        own = {
            key.removeprefix(prefix): state_dict.pop(key) for key in [*state_dict] if key.startswith(prefix)
        }
        migrated = ckptcompat.migrate_state_dict(own, model=module, strict=False)
        state_dict.update({prefix + key: value for key, value in migrated.items()})

    parent = nn.ModuleDict({"child": models.vocoder_parametrized()})
    parent.child._register_load_state_dict_pre_hook(hook, with_module=True)
    state = {f"child.{key}": value for key, value in unmigrated().items()} | {"child.stray": torch.ones(1)}
    assert quietly(parent.load_state_dict, state, strict=False).unexpected_keys == ["child.stray"]
    assert_computes_as_recorded(parent.child, MAIN)
    assert (tmp_path / "calls").read_text() == "..."  # The load, and the two ways of a dry one.


@pytest.mark.parametrize(
    "override",
    [
        lambda self, state: nn.Module.load_state_dict(self, ckptcompat.migrate_state_dict(state, model=self)),
        ckptcompat.load_state_dict,
    ],
)
def test_a_load_state_dict_wrapper(override):
    model = models.vocoder_parametrized()
    model.load_state_dict = types.MethodType(override, model)
    model.load_state_dict(unmigrated())
    assert_computes_as_recorded(model, MAIN)


def test_a_hook_that_raises_makes_the_error_say_partial():
    model = models.mlp()
    model.fc2.register_load_state_dict_post_hook(lambda *_: 1 / 0)
    with pytest.raises(PartialLoadError, match=r"partial.*ZeroDivisionError"):
        ckptcompat.load_state_dict(model, models.mlp().state_dict())


@pytest.mark.parametrize(
    "arguments", [{"select": 0}, {"optimizer": [1]}, {"optimizer": torch.optim.SGD}, {"drop": 3}]
)
def test_an_argument_of_the_wrong_type_is_a_usage_error(arguments):
    with pytest.raises(UsageError, match=next(iter(arguments))):
        ckptcompat.load_state_dict(models.mlp(), models.mlp().state_dict(), **arguments)


def test_strict_false_does_not_settle_for_a_state_dict_that_shares_a_key_by_chance():
    wrong_head = changed(models.mlp(), fc2__weight=torch.ones(9, 5), fc2__bias=torch.ones(9))
    with pytest.raises(IncompatibleError, match="closest is 'net'"):
        ckptcompat.load_state_dict(
            models.mlp(), {"net": wrong_head, "probe": {"fc1.bias": torch.ones(5)}}, strict=False
        )


def test_a_lazy_layer_takes_its_shape_from_the_file():
    model, original = nn.LazyLinear(3), nn.Linear(5, 3)
    ckptcompat.load_state_dict(model, original.state_dict())
    assert torch.equal(model.weight, original.weight)


class WithExtra(nn.Linear):
    def get_extra_state(self):
        return {"module.x": torch.ones(1)}

    def set_extra_state(self, state):
        self.received = state


@pytest.mark.parametrize("as_file", [False, True])
def test_extra_state_is_handed_over_as_it_is(as_file):
    model, state = WithExtra(1, 1), WithExtra(1, 1).state_dict()
    ckptcompat.load_state_dict(model, io.BytesIO(saved(state)) if as_file else state)
    assert list(model.received) == ["module.x"]


@pytest.mark.parametrize("source", [None, 3, b"bytes", io.StringIO("text"), nn.Linear(1, 1)], ids=type)
def test_what_is_no_source_is_a_usage_error(source):
    with pytest.raises(UsageError, match="Pass a path"):
        ckptcompat.load(source)


def test_errors_survive_the_trip_between_processes():
    with pytest.raises(IncompatibleError) as refusal:
        ckptcompat.load_state_dict(models.mlp(), fixture(MAIN))
    again = pickle.loads(pickle.dumps(refusal.value))
    assert (str(again), again.findings) == (str(refusal.value), refusal.value.findings)


@pytest.mark.parametrize("legacy", [False, True])
def test_a_file_is_streamed_into_tensors_of_any_layout_and_dtype(legacy):
    old, new = models.conv_net(), models.conv_net().double().to(memory_format=torch.channels_last)
    old.classifier.weight.data = torch.randn(16, 3).t()
    old.register_buffer("large", torch.randn(3, 200_000))
    new.register_buffer("large", torch.zeros(3, 200_000))
    addresses = [tensor.data_ptr() for tensor in new.state_dict().values()]
    ckptcompat.load_state_dict(new, io.BytesIO(saved(old.state_dict(), legacy=legacy)))
    torch.testing.assert_close(new.state_dict(), old.state_dict(), rtol=0, atol=0, check_dtype=False)
    assert addresses == [tensor.data_ptr() for tensor in new.state_dict().values()]


def test_an_override_of_load_state_dict_sees_the_files_values():
    class Doubling(nn.Linear):
        def load_state_dict(self, state, **options):
            self.before = self.bias.clone()
            return super().load_state_dict({key: 2 * value for key, value in state.items()}, **options)

    model, state = Doubling(2, 2), nn.Linear(2, 2).state_dict()
    bias = model.bias.clone()
    ckptcompat.load_state_dict(model, io.BytesIO(saved(state)))
    assert model.before.equal(bias)
    assert model.bias.equal(2 * state["bias"])


def test_a_file_that_shrinks_after_it_was_checked_is_called_a_partial_load():
    stream = io.BytesIO(saved(nn.Linear(100, 100).state_dict()))
    with warnings.catch_warnings(), pytest.raises(PartialLoadError, match="second time"):  # noqa: PT012
        warnings.simplefilter("always")
        warnings.showwarning = lambda *_, **__: stream.truncate(10)  # It is shown between the two passes.
        ckptcompat.load_state_dict(nn.Linear(100, 100).half(), stream)


def test_a_layer_that_migrates_its_own_keys_gets_the_rules_for_libraries():
    class Nestable(nn.ModuleDict):
        def _load_from_state_dict(self, state_dict, prefix, *rest):
            own = {key.removeprefix(prefix): state_dict.pop(key) for key in [*state_dict]}
            migrated = ckptcompat.migrate_state_dict(own, model=self, strict=False)
            state_dict.update({prefix + key: value for key, value in migrated.items()})
            super()._load_from_state_dict(state_dict, prefix, *rest)

    old = {"child.LayerNorm.gamma": torch.full([2], 3.0), "child.LayerNorm.beta": torch.ones(2)}
    for load in (nn.Module.load_state_dict, ckptcompat.load_state_dict):
        quietly(load, parent := nn.ModuleDict({"child": Nestable({"LayerNorm": nn.LayerNorm(2)})}), old)
        assert parent.child.LayerNorm.weight.tolist() == [3, 3]

"""Tensors that share memory: with the model that they are loaded into, or with each other."""

import io
from pathlib import Path

import pytest
import torch
from torch import nn

import ckptcompat
from ckptcompat import Grade, IncompatibleError

from tests.support.helpers import assert_same, grades, migrated, quietly, saved, snapshot

SWAP = {"a": "b", "b": "a"}


def pair():
    return nn.ModuleDict({"a": nn.Linear(3, 3), "b": nn.Linear(3, 3)})


def in_two_steps(model, source, **options):
    model.load_state_dict(ckptcompat.migrate_state_dict(source, model=model, **options))


def through_load(model, source, **options):
    model.load_state_dict(ckptcompat.load({"net": source}, model=model, **options)["net"])


LOADS = pytest.mark.parametrize("load", [ckptcompat.load_state_dict, in_two_steps, through_load])
FORMS = {
    "detached": torch.Tensor.detach,
    "parameter": lambda x: x,
    "transposed": lambda x: x.detach().t(),
    "numpy": lambda x: x.detach().numpy(),
    "another storage": lambda x: torch.from_numpy(x.detach().numpy().T),
}


@LOADS
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("rename", [SWAP, {}], ids=["swapped", "in place"])
def test_the_models_own_tensors_load_as_copies_of_them_would(load, form, rename):
    model = pair()
    source = {key: form(value) for key, value in model.named_parameters()}
    expected = {
        rename.get(k[0], k[0]) + k[1:]: torch.as_tensor(v).detach().clone() for k, v in source.items()
    }
    quietly(load, model, source, rename=rename)
    assert all(value.equal(expected[key]) for key, value in model.state_dict().items())


@LOADS
def test_overlapping_slices_of_the_models_memory(load):
    memory = torch.arange(7.0)
    model = nn.ParameterDict({"a": memory[1:4], "b": memory[4:]})
    load(model, {"a": memory[:3], "b": memory[3:6]})
    assert memory.tolist() == [0, 0, 1, 2, 3, 4, 5]


@LOADS
def test_sparse_buffers_change_places(load):
    model = nn.Module()
    for name, factor in (("a", 1), ("b", 2)):
        model.register_buffer(name, (torch.eye(2) * factor).to_sparse())
    load(model, model.state_dict(), rename=SWAP)
    assert (model.a.sum(), model.b.sum()) == (4, 2)


@LOADS
def test_a_rule_computes_from_the_values_before_the_load(load):
    Path("rule.toml").write_text(
        'format = 1\n[[cases]]\ntransforms = [{ verb = "transpose", key = "*.weight" }]'
    )
    model = pair()
    before = snapshot(model)
    source = {SWAP[key[0]] + key[1:]: value for key, value in model.state_dict().items()}
    quietly(load, model, source, rules=["rule.toml"])
    assert model.a.weight.equal(before["b.weight"].t())
    assert model.b.weight.equal(before["a.weight"].t())


@LOADS
def test_a_fold_computes_from_the_values_before_the_load(load):
    model = nn.ModuleDict({name: nn.Linear(3, 3, bias=False) for name in "ab"})
    scale, source = torch.full((3, 1), 2.0), {}
    for name, other in SWAP.items():
        source |= {f"{name}.weight_g": scale, f"{name}.weight_v": model[other].weight.detach()}
    expected = {name: torch._weight_norm(source[f"{name}.weight_v"], scale) for name in SWAP}
    quietly(load, model, source)
    torch.testing.assert_close({name: layer.weight for name, layer in model.items()}, expected)


VIEWS = {
    "transposed": lambda x: x.t(),
    "rows": lambda x: x[1:3],
    "column": lambda x: x[:, 1],
    "same": lambda x: x,
}
EACH_VIEW = pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)


def tied(view, device="cpu"):
    weight = torch.arange(48.0, device=device).view(4, 12) / 7
    return nn.ParameterDict({"a": nn.Parameter(weight), "b": nn.Parameter(view(weight))})


def assert_tied(tensors, view, dtype=torch.float32):
    assert tensors["a"].equal(tied(view).a.to(dtype))
    tensors["a"].detach().neg_()
    assert tensors["b"].equal(view(tensors["a"]))


@EACH_VIEW
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_model_keeps_its_tie_and_refuses_values_that_break_it(view, device):
    model, state = tied(view, device), snapshot(tied(view))
    with pytest.raises(IncompatibleError, match="ties"):
        ckptcompat.load_state_dict(model, state | {"b": state["b"] + 1})
    assert model.a.device.type == device
    ckptcompat.load_state_dict(model, io.BytesIO(saved(state)))
    assert_tied(model, view)


def test_an_unsaved_view_on_the_meta_device_comes_along():
    model = nn.Linear(2, 3, bias=False, device="meta")
    model.register_buffer("flipped", model.weight.detach().t(), persistent=False)
    ckptcompat.load_state_dict(model, {"weight": torch.randn(3, 2)})
    assert model.flipped.data_ptr() == model.weight.data_ptr()
    assert model.flipped.equal(model.weight.t())


@pytest.mark.parametrize("is_registered", [True, False])
def test_a_tie_that_memory_alone_cannot_keep_is_named(is_registered):
    model, state = nn.Linear(2, 2, bias=False, device="meta"), {"weight": torch.ones(2, 2)}
    (model.register_buffer if is_registered else model.__setattr__)("flipped", model.weight.t())
    state |= {"flipped": torch.ones(2, 2)} if is_registered else {}
    report = quietly(ckptcompat.load_state_dict, model, state)
    assert [(c.grade, c.keys) for c in report.changes if c.rule == "load/meta"] == [
        (Grade.UNDECIDED, ("flipped",))
    ]


@EACH_VIEW
def test_load_and_a_cast_keep_a_tie(view):
    data = saved(tied(view).state_dict())
    assert_tied(ckptcompat.load(io.BytesIO(data), model=tied(view, "meta")), view)
    assert_tied(migrated(data, dtype="float16")[0], view, torch.float16)


@EACH_VIEW
def test_cast_views_reach_safetensors(view):
    from safetensors.torch import load_file

    ckptcompat.migrate(tied(view).state_dict(), "new.safetensors", dtype="bfloat16")
    assert all(value.equal(tied(view)[key].bfloat16()) for key, value in load_file("new.safetensors").items())


def test_only_what_the_views_hold_has_to_fit():
    matrix = torch.tensor([[1, 2, 1e9], [3, 4, 1e9]])
    state = {"a": matrix[:, 0], "b": matrix[:, 1]}
    assert_same(migrated(state, dtype="float16")[0], {key: value.half() for key, value in state.items()})
    with pytest.raises(IncompatibleError) as caught:
        migrated(state | {"c": matrix[:, 2]}, dtype="float16")
    assert caught.value.findings[0].names == ("c",)


def test_a_cast_of_one_side_of_a_tie_is_reported():
    weight = torch.ones(2, 3)
    result, report = migrated({"one": {"w": weight}, "two": {"w": weight.t()}}, select="one", dtype="float64")
    assert (result["one"]["w"].dtype, result["two"]["w"].dtype) == (torch.float64, torch.float32)
    assert ("write/dtype", Grade.LOSSY) in grades(report)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_a_nested_tensor_in_a_mapping_is_handed_back(layout):
    batch = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=layout)
    old, new = pair(), pair()
    source = {"net": old.state_dict(), "batch": batch, "more": [{"batch": batch}]}
    assert ckptcompat.load(source)["batch"] is batch
    assert ckptcompat.load(source, model=new)["more"][0]["batch"] is batch
    assert ckptcompat.migrate_state_dict({**old.state_dict(), "batch": batch})["batch"] is batch
    ckptcompat.load_state_dict(new, source)
    assert_same(new.state_dict(), old.state_dict())
    with pytest.raises(IncompatibleError, match="nested"):
        ckptcompat.load_state_dict(new, old.state_dict() | {"a.bias": batch})


@EACH_VIEW
def test_extracting_keeps_a_tie_inside_a_larger_buffer(view):
    both = torch.stack([torch.ones(4, 12), tied(view).a.detach(), torch.ones(4, 12)])
    result, _ = migrated({"net": {"a": both[1], "b": view(both[1])}, "rest": [both]}, extract=True)
    assert result["a"].untyped_storage().nbytes() == both[1].nbytes
    assert_tied(result, view)

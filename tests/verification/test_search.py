"""`migrate(search=True)`. The judge is the state dict that the reference was computed with."""

import json
import random
import re
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import parametrizations

import ckptcompat
from ckptcompat import IncompatibleError, UsageError
from ckptcompat.verification.portable.tracing import Trace


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def trained(model):
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                tensor.add_(torch.rand_like(tensor) if "var" in name else 0.1 * torch.randn_like(tensor))
    return model.eval()


def write_reference(model, x, *, layers, layout=3):
    """With `layers`, as `record` writes it, but in this process."""
    trace = Trace(model, layout=layout) if layers else None
    arrays = {"input": x.numpy(), "output": model(x).detach().numpy()}
    if trace:
        about = {"events": trace.events, "args": {"tuple": [{"array": "input"}]}, "kwargs": {"dict": []}}
        arrays |= trace.arrays | {"format_version": layout, "about": json.dumps(about)}
    np.savez("r.npz", **arrays)


def nameless(state, *, by_layer=True, turn=lambda key: False):
    """With names that say nothing, sorted."""
    generator, names, saved = random.Random(0), {}, {}
    for key, value in state.items():
        layer, _, leaf = key.rpartition(".") if by_layer else (key, "", "")
        name = names.setdefault(layer, "".join(generator.choices("bcdfghjlmnp", k=8)))
        saved[f"{name}.{leaf}".rstrip(".")] = (value.T if value.dim() == 2 and turn(key) else value).clone()
    return {key: saved[key].contiguous() for key in sorted(saved)}


def searched(state, model, **options):
    save_file({key: value.contiguous() for key, value in state.items()}, "a.safetensors")
    return ckptcompat.migrate(
        "a.safetensors", "b.pth", model=model, reference="r.npz", search=True, **options
    )


def assert_finds(expected, state, model, **options):
    report = searched(state, model, **options)
    torch.testing.assert_close(dict(torch.load("b.pth")), dict(expected), rtol=0, atol=0)
    return report


def refusal(kind, state, model, **options):
    with pytest.raises(IncompatibleError) as caught:
        searched(state, model, **options)
    assert [finding.kind for finding in caught.value.findings] == [kind]
    assert not Path("b.pth").exists()
    return caught.value


def grades(report):
    return {change.grade for change in report.changes if change.rule == "fit/search"}


def chain(depth=3, bias=False):
    return nn.Sequential(*(x for _ in range(depth) for x in (nn.Linear(6, 6, bias=bias), nn.Tanh())))


class Block(nn.Module):
    def __init__(self, order):
        super().__init__()
        self.order, self.before, self.after = order, nn.LayerNorm(8), nn.LayerNorm(8)
        for name in order.split():
            self.add_module(name, nn.Linear(8, 8 * len(name)))
        self.out, self.mlp = nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))

    def forward(self, x):
        normed = self.before(x)
        pieces = torch.cat([getattr(self, name)(normed) for name in self.order.split()], -1).chunk(3, -1)
        named = dict(zip(self.order.replace(" ", ""), pieces, strict=True))
        x = x + self.out(nn.functional.scaled_dot_product_attention(*(named[name] for name in "qkv")))
        return x + self.mlp(self.after(x))


def transformer(depth=3, order="q k v"):
    return nn.Sequential(*(Block(order) for _ in range(depth)))


def prepared(build, shape=(5, 6), *, layers):
    write_reference(model := trained(build()), torch.randn(shape), layers=layers)
    return model.state_dict()


@pytest.mark.parametrize("layout", [2, 3])
def test_sampled_layers_of_either_format_settle_more_than_outputs_could(layout):
    write_reference(model := trained(chain(12)), torch.randn(900, 6), layers=True, layout=layout)
    assert_finds(model.state_dict(), nameless(model.state_dict()), chain(12))


@pytest.mark.parametrize("layers", [False, True])
def test_nameless_and_transposed_matrices_are_found_and_exact(layers):
    expected = prepared(chain, layers=layers)
    state = nameless(expected, turn="2.weight".__eq__)
    report = assert_finds(expected, state, chain)
    assert grades(report) == {"exact"}
    Path("found.toml").write_text(report.proposal)
    ckptcompat.load_state_dict(model := chain(), state, rules="found.toml")
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("layers", [False, True])
def test_one_transposed_matrix_among_names_that_fit(layers):
    expected = prepared(lambda: transformer(4), (2, 5, 8), layers=layers)
    assert_finds(expected, expected | {"2.k.weight": expected["2.k.weight"].T}, transformer(4))


def test_a_file_that_matches_is_left_alone():
    expected = prepared(chain, layers=False)
    assert assert_finds(expected, expected, chain).proposal is None


@pytest.mark.parametrize("by_layer", [True, False])
def test_layers_settle_a_nameless_transformer(by_layer):
    expected = prepared(transformer, (2, 5, 8), layers=True)
    state = nameless(expected, by_layer=by_layer, turn=lambda key: "1." in key)
    assert grades(assert_finds(expected, state, transformer(order="v q k"))) == {"exact"}


def test_outputs_alone_settle_what_is_alike_in_every_block():
    expected = prepared(lambda: transformer(6), (2, 5, 8), layers=False)
    names = {"q": "m", "k": "z", "v": "a", "out": "b"}
    state = {re.sub(r"\b([qkv]|out)\b", lambda m: names[m[1]], key): x for key, x in expected.items()}
    report = assert_finds(expected, state, transformer(6))
    assumed = {key for change in report.changes if change.grade == "assumed" for key in change.keys}
    assert assumed == {f"{i}.z.bias" for i in range(6)}  # Softmax cancels it.


@pytest.mark.parametrize("layers", [False, True])
@pytest.mark.parametrize(("old", "new"), [("kvq", "q k v"), ("q k v", "vqk"), ("kvq", "qkv")])
@pytest.mark.parametrize("name", ["qkv", "mixed"])
def test_the_order_of_fused_parts(old, new, name, layers):
    def laid_out(order):
        state = {key: value for key, value in apart.items() if key.split(".")[1] not in "qkv"}
        for i, part, leaf in ((i, x, y) for i in "01" for x in order.split() for y in ("weight", "bias")):
            state[f"{i}.{part}.{leaf}"] = torch.cat([apart[f"{i}.{x}.{leaf}"] for x in part])
        return state

    apart, original = trained(transformer(2)).state_dict(), transformer(2, old)
    original.load_state_dict(laid_out(old))
    write_reference(original, torch.randn(2, 5, 8), layers=layers)
    state = {key.replace("kvq", name): value for key, value in laid_out(old).items()}
    assert_finds(laid_out(new), state, transformer(2, new))


def test_torchs_own_attention_and_batch_norm():
    def build():
        layers = (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True) for _ in range(3))
        return nn.Sequential(nn.Conv1d(5, 5, 1), nn.BatchNorm1d(5), *layers, nn.BatchNorm1d(5))

    expected = prepared(build, (2, 5, 8), layers=True)
    assert_finds(expected, nameless(expected), build)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weight_norm_is_brought_to_the_models_form():
    def build(norm):
        return nn.Sequential(*(norm(nn.Conv1d(4, 4, 3)) for _ in range(3)))

    old = prepared(lambda: build(nn.utils.weight_norm), (2, 4, 9), layers=False)
    (model := build(parametrizations.weight_norm)).load_state_dict(old)
    assert_finds(model.state_dict(), nameless(old), build(parametrizations.weight_norm))


@pytest.mark.parametrize("layers", [False, True])
def test_equal_and_tied_tensors_are_no_ambiguity(layers):
    def build():
        model = nn.Sequential(nn.Embedding(9, 6), nn.LayerNorm(6), chain(2), nn.LayerNorm(6), nn.Linear(6, 9))
        model[4].weight = model[0].weight
        return model

    write_reference(model := build(), torch.arange(9), layers=layers)
    assert_finds(model.state_dict(), nameless(model.state_dict()), build)


class Branches(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor, self.first = factor, nn.Linear(6, 4)
        self.left, self.right = nn.Linear(4, 3), nn.Linear(4, 3)

    def forward(self, x):
        x = self.first(x).tanh()
        return self.left(x) + (self.factor * self.right(x) if self.factor else 0)


@pytest.mark.parametrize("layers", [False, True])
@pytest.mark.parametrize(("factor", "reason"), [(1, "cannot tell"), (0, "do not depend on right")])
def test_several_matches_are_refused(factor, reason, layers):
    expected = prepared(lambda: Branches(factor), layers=layers)
    state = nameless(expected)
    error = refusal("search-ambiguous", state, Branches(factor))
    assert reason in error.cause
    assert "first" in error.proposal
    assert "right" not in error.proposal
    assert "exact" not in error.proposal
    old = next(key for key, value in state.items() if torch.equal(value, expected["right.weight"]))
    assert_finds(expected, state, Branches(factor), rename=[f"{old.partition('.')[0]}=right"])


@pytest.mark.parametrize("layers", [False, True])
def test_no_match_is_refused(layers):
    expected = prepared(chain, layers=layers)
    error = refusal("search-no-match", nameless(expected | {"2.weight": torch.randn(6, 6)}), chain)
    assert ("tried for 2.weight" in error.cause) == layers


def test_the_budget_is_stated():
    state = nameless(prepared(lambda: chain(12), layers=False))
    assert "50,000 passes" in refusal("search-budget", state, chain(12)).cause
    assert "seconds" in refusal("search-budget", state, chain(12), timeout=1e-9).cause


def test_a_built_model_is_left_as_it_was():
    expected, model = prepared(chain, layers=True), chain()
    before = {key: (value.data_ptr(), value.clone()) for key, value in model.state_dict().items()}
    assert_finds(expected, nameless(expected), model)
    assert model.training
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.modules())
    for key, value in model.state_dict().items():
        assert value.data_ptr() == before[key][0]
        assert torch.equal(value, before[key][1])


def test_moments_follow_what_was_found():
    old = trained(nn.ModuleDict({name: nn.Linear(6, 6, bias=False) for name in "ba"}))
    optimizer = torch.optim.Adam(old.parameters())
    old.b(old.a(torch.randn(5, 6))).square().sum().backward()
    optimizer.step()
    torch.save({"model": old.state_dict(), "optimizer": optimizer.state_dict()}, "a.pth")
    (model := chain(2)).load_state_dict({"0.weight": old.a.weight.T, "2.weight": old.b.weight})
    write_reference(model, torch.randn(5, 6), layers=False)
    ckptcompat.migrate("a.pth", "b.pth", model=chain(2), reference="r.npz", search=True)
    resumed = torch.optim.Adam(model.parameters())
    resumed.load_state_dict(torch.load("b.pth")["optimizer"])
    assert torch.equal(resumed.state[model[0].weight]["exp_avg"], optimizer.state[old.a.weight]["exp_avg"].T)


@pytest.mark.parametrize(
    ("model", "shape", "cause"),
    [(lambda: chain().to("meta"), (5, 6), "without data"), (chain, (5, 7), "on the reference's input")],
)
def test_a_model_that_cannot_run_is_named(model, shape, cause):
    np.savez("r.npz", input=np.zeros(shape), output=np.zeros(shape))
    with pytest.raises(UsageError, match=cause):
        searched(nameless(chain().state_dict()), model)


class Heads(nn.Module):
    """So many layers take the same input that not every assignment is carried along."""

    def __init__(self):
        super().__init__()
        self.heads, self.out = nn.ModuleList(nn.Linear(6, 2) for _ in range(6)), nn.Linear(12, 3)

    def forward(self, x):
        return self.out(torch.cat([head(x) for head in self.heads], -1))


def test_what_rests_on_the_order_of_calls_is_assumed():
    expected = prepared(Heads, layers=True)
    assert "assumed" in grades(assert_finds(expected, nameless(expected), Heads))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.rnn = nn.Linear(6, 6), nn.LSTM(6, 6, 2)
        self.offset, self.factor = nn.Parameter(torch.zeros(6)), nn.Parameter(torch.ones(6))

    def forward(self, x):
        return self.shared(self.rnn(self.shared(x).relu_())[0] * self.factor + self.offset)


@pytest.mark.parametrize("layers", [False, True])
def test_shared_layers_bare_parameters_and_an_rnn(layers):
    expected = prepared(Recurrent, layers=layers)
    assert_finds(expected, nameless(expected), Recurrent)


def test_an_unused_layer_whose_name_fits_stays_unless_its_like_are_transposed():
    def build():
        model = chain(2)
        model[0].unused = nn.Linear(6, 6, bias=False)
        return model

    expected = prepared(build, layers=False)
    error = refusal("search-ambiguous", expected | {"2.weight": expected["2.weight"].T}, build)
    assert "0.unused.weight" in error.cause
    assert_finds(expected, {key.replace("2.", "last."): value for key, value in expected.items()}, build)


def test_keys_that_only_one_side_has_are_refused():
    state = nameless(expected := prepared(chain, layers=False))
    with pytest.raises(IncompatibleError, match="no search"):
        searched(dict(list(state.items())[1:]), chain)
    with pytest.raises(IncompatibleError, match="model lacks 1 key: extra"):
        searched(state | {"extra": torch.randn(6, 6)}, chain)
    assert_finds(expected, state | {"extra": torch.randn(6, 6)}, chain, drop="extra")


def test_one_of_several_state_dicts_has_to_be_named():
    state = nameless(expected := prepared(chain, layers=False))
    wrapped = {f"module.{key}": value for key, value in state.items()}
    torch.save({"net": wrapped, "ema": {key: 2 * value for key, value in wrapped.items()}}, "a.pth")
    options = {"model": chain, "reference": "r.npz", "search": True}
    with pytest.raises(UsageError, match="several state dicts"):
        ckptcompat.migrate("a.pth", "b.pth", **options)
    ckptcompat.migrate("a.pth", "b.pth", select="net", **options)
    written = torch.load("b.pth")
    torch.testing.assert_close(dict(written["net"]), dict(expected))
    torch.testing.assert_close(dict(written["ema"]), {key: 2 * value for key, value in expected.items()})


@pytest.mark.parametrize("layers", [False, True])
def test_a_kernel_whose_name_fits_is_not_in_doubt_because_the_input_is_small(layers):
    def build():
        return nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.Flatten(), nn.Linear(3, 2))

    expected = prepared(build, (2, 2, 1, 1), layers=layers)
    assert_finds(expected, {key.replace("2.", "fc."): value for key, value in expected.items()}, build)


class Gated(nn.Module):
    """`names` are those of the gate, of the layer that it gates and of the last. The first two may be one."""

    def __init__(self, names, bias):
        super().__init__()
        *self.first, self.last = names.split()
        for name in self.first:
            self.add_module(name, nn.Linear(6, 20 // len(self.first), bias))
        self.add_module(self.last, nn.Linear(10, 6, bias))

    def forward(self, x):
        gate, value = torch.cat([getattr(self, name)(x) for name in self.first], -1).chunk(2, -1)
        return x + getattr(self, self.last)(gate.sigmoid() * value)


@pytest.mark.parametrize("layers", [False, True])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("w1 w2 w3", "w1 w3 w2"),
        ("w1 w2 w3", "w1 value w2"),
        ("gate_up_proj down", "gate_proj up_proj down"),
        ("gate_proj up_proj down", "gate_up_proj down"),
        ("w12 w3", "w1 w2 w3"),
    ],
)
def test_gated_layers_that_exchanged_names_or_were_fused(old, new, bias, layers):
    def build(names):
        return nn.Sequential(*(Gated(names, bias) for _ in range(3)))

    state = prepared(lambda: build(old), layers=layers)
    model = build(new)
    assert grades(searched(state, model)) == {"exact"}
    model.load_state_dict(torch.load("b.pth"))
    reference = np.load("r.npz")
    torch.testing.assert_close(model(torch.tensor(reference["input"])), torch.tensor(reference["output"]))


def shrinking():
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Conv2d(4, 5, 3, padding=1))


@pytest.mark.parametrize("layers", [False, True])
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (2, 3, 1, 0)])
def test_a_kernel_on_one_pixel_lies_as_the_others_do(axes, layers):
    expected = prepared(shrinking, (4, 2, 3, 3), layers=layers)
    state = nameless({key: x.permute(axes) if x.dim() == 4 else x for key, x in expected.items()})
    assert grades(assert_finds(expected, state, shrinking)) == {"exact", "assumed"}


@pytest.mark.parametrize("layers", [False, True])
def test_a_kernel_on_one_pixel_is_not_left_as_it_is_if_the_others_are_turned(layers):
    expected = prepared(shrinking, (4, 2, 3, 3), layers=layers)
    state = nameless({key: x.mT if x.dim() == 4 else x for key, x in expected.items()})
    assert "orientations of 2.weight apart" in refusal("search-ambiguous", state, shrinking).cause


@pytest.mark.parametrize("layers", [False, True])
def test_kernels_that_all_see_one_pixel_need_a_larger_input(layers):
    state = nameless(expected := prepared(lambda: shrinking()[2:], (4, 4, 1, 1), layers=layers))
    assert "Record a larger input" in refusal("search-ambiguous", state, shrinking()[2:]).next_step
    (model := shrinking()[2:]).load_state_dict(expected)
    write_reference(model, torch.randn(4, 4, 2, 2), layers=layers)
    assert grades(assert_finds(expected, state, shrinking()[2:])) == {"exact"}


class Stepped(nn.Module):
    def __init__(self, depth, has_cells):
        super().__init__()
        self.cells = nn.ModuleList(nn.LSTMCell(6, 6) for _ in range(depth * has_cells))
        self.rnn = None if has_cells else nn.LSTM(6, 6, depth)

    def forward(self, x):
        for cell in self.cells:
            state = None
            x = torch.stack([(state := cell(step, state))[0] for step in x])
        return x if self.rnn is None else self.rnn(x)[0]


@pytest.mark.parametrize("layers", [False, True])
@pytest.mark.parametrize("depth", [1, 2])
def test_names_settle_biases_that_are_only_ever_added(depth, layers):
    state = prepared(lambda: Stepped(depth, False), (4, 3, 6), layers=layers)
    expected = {re.sub(r"rnn\.(.+)_l(\d)", r"cells.\2.\1", key): value for key, value in state.items()}
    assert_finds(expected, state, Stepped(depth, True))


@pytest.mark.parametrize("layers", [False, True])
def test_a_refusal_names_the_rotary_permutation(layers):
    def build():
        return nn.Sequential(OrderedDict(q_proj=nn.Linear(6, 8, bias=False)))

    weight = prepared(build, layers=layers)["q_proj.weight"]
    state = {"wq.weight": weight.view(2, 2, 2, 6).transpose(1, 2).reshape(8, 6)}
    assert "rotary" in refusal("search-no-match", state, build).next_step

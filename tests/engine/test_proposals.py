"""What a refusal proposes. Each proposal is applied, and judged by the values that the model then holds."""

import re
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import ckptcompat
from ckptcompat import IncompatibleError


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def net(layers):
    """A model from dotted paths. A pair of sizes is a Linear without a bias."""
    root = nn.Module()
    for path, layer in layers.items():
        *parents, name = path.split(".")
        holder = root
        for parent in parents:
            if parent not in holder._modules:
                holder.add_module(parent, nn.Module())
            holder = holder._modules[parent]
        holder.add_module(name, nn.Linear(*layer, bias=False) if isinstance(layer, tuple) else layer)
    return root


def trained(model):
    return {k: torch.randn_like(v) if v.is_floating_point() else v + 7 for k, v in model.state_dict().items()}


def saved(state, *renames):
    """With other names, and sorted as safetensors sorts."""
    for old, new in renames:
        state = {re.sub(old, new, key): value for key, value in state.items()}
    return dict(sorted(state.items()))


def refusal(model, state):
    with pytest.raises(IncompatibleError) as caught:
        ckptcompat.load_state_dict(model, state)
    return caught.value


def follow(model, state, expected, **options):
    error = refusal(model, state)
    Path("guess.toml").write_text(error.proposal)
    with warnings.catch_warnings(action="ignore"):
        report = ckptcompat.load_state_dict(model, state, rules="guess.toml", **options)
    assert {change.grade for change in report.changes if change.rule == "guess"} == {"assumed"}
    torch.testing.assert_close({key: model.state_dict()[key] for key in expected}, expected, rtol=0, atol=0)
    return error


def blocks(depth, **layers):
    return net({f"blocks.{i}.{name}": size for i in range(depth) for name, size in layers.items()})


def test_words_pair_a_sorted_file_with_one_pattern_for_each_kind_of_layer():
    model = blocks(12, q_proj=(4, 4), k_proj=(4, 4), v_proj=(4, 4), o_proj=(4, 4))
    expected = trained(model)
    names = ("q_proj", "self.query"), ("k_proj", "self.key"), ("v_proj", "self.value"), ("o_proj", "dense")
    assert follow(model, saved(expected, *names), expected).proposal.count("[[cases]]") == 4


def test_the_norm_after_attention_is_not_the_attentions_norm():
    names = "input_layernorm", "post_attention_layernorm"
    expected = trained(model := net({name: nn.LayerNorm(4) for name in names}))
    follow(model, saved(expected, (names[0], "attention_norm"), (names[1], "ffn_norm")), expected)


@pytest.mark.parametrize("number", [lambda i: i + 1, lambda i: 2 * i, lambda i: f"{i // 4}.unit{i % 4}"])
@pytest.mark.parametrize("stack", ["blocks", "stages"])
def test_layers_that_are_numbered_anew_keep_their_order(number, stack):
    expected = trained(model := blocks(12, fc=(4, 4)))
    follow(model, saved(expected, (r"blocks\.(\d+)", lambda m: f"{stack}.{number(int(m[1]))}")), expected)


def test_a_stack_that_is_counted_backwards_is_not_paired_by_its_numbers():
    model = net({f"up.{i}": (n, n) for i, n in enumerate((8, 8, 4, 2))})
    expected = trained(model)
    state = saved(expected, (r"up\.(\d)", lambda m: f"rise.{3 - int(m[1])}"))
    error = follow(model, state, {key: expected[key] for key in ("up.2.weight", "up.3.weight")}, strict=False)
    assert "up.0" not in error.proposal.partition("format")[2]


def test_equally_good_pairings_are_named_and_not_proposed():
    model = blocks(3, gate=(4, 6), up=(4, 6), down=(6, 4))
    state = saved(expected := trained(model), ("gate", "w1"), ("up", "w3"), ("down", "w2"))
    error = follow(model, state, {k: v for k, v in expected.items() if "down" in k}, strict=False)
    assert "equally good" in error.next_step
    assert error.proposal.count("[[cases]]") == 1


@pytest.mark.parametrize(("order", "is_evidence"), [("mza", True), ("amz", False)])
def test_order_is_evidence_only_if_it_is_not_sorted(order, is_evidence):
    def build(names):
        return net({name: nn.Linear(4, 4) for name in names})

    state = trained(build(order))
    error = refusal(build(["one", "two", "three"]), state if is_evidence else saved(state))
    assert bool(error.proposal) == is_evidence


def test_a_pattern_spares_the_keys_that_fit():
    model = net({"a.0.fc": (2, 3), "a.1.fc": (3, 4), "a.2.dense": (4, 5), "a.0.dense.inner": (5, 6)})
    expected = trained(model)
    follow(model, saved(expected, ("fc", "dense")), expected)


@pytest.mark.parametrize("names", [("inner", "outer"), ("c_fc", "c_proj")])
def test_square_matrices_are_transposed_as_their_siblings_are(names):
    sizes = {"mix": (4, 4), "inner": (4, 8), "outer": (8, 4)}
    model = net({f"{i}.{name}": nn.Linear(*size) for i in range(2) for name, size in sizes.items()})
    expected = trained(model)
    state = saved(
        {key: value.t() for key, value in expected.items()}, *zip(("inner", "outer"), names, strict=True)
    )
    follow(model, state, expected)


def test_a_square_matrix_between_siblings_that_disagree_is_left_out():
    expected = trained(model := net({"a.fc": (2, 3), "b.fc": (3, 3), "c.fc": (3, 5)}))
    error = refusal(model, saved(expected | {"a.fc.weight": expected["a.fc.weight"].T}, (r"\.fc", "")))
    assert "orientation of b.weight is in doubt" in error.next_step
    assert "b.fc" not in error.proposal


def test_kernels_are_permuted_as_their_siblings_are():
    model = net({"first": nn.Conv2d(2, 5, 3), "second": nn.Conv2d(5, 5, 3), "third": nn.Conv2d(3, 3, 3)})
    expected = trained(model)
    state = {key: value.permute(2, 3, 1, 0) if value.dim() == 4 else value for key, value in expected.items()}
    follow(model, saved(state, ("weight", "kernel")), expected)


def test_axes_of_length_one_do_not_hide_a_partner():
    expected = trained(model := net({"fc": (3, 5)}))
    follow(model, {"conv.weight": expected["fc.weight"][:, :, None, None]}, expected)


@pytest.mark.parametrize("name", ["qkv.{}", "in_proj_{}", "c_attn.{}"])
def test_fused_projections_are_split_and_joined(name):
    def build(**sizes):
        return net({f"{i}.{k}": nn.Linear(4, n) for i in range(3) for k, n in sizes.items()})

    apart, whole = trained(build(query=4, key=2, value=2, out=4)), {}
    for i, leaf in ((i, leaf) for i in range(3) for leaf in ("weight", "bias")):
        whole[f"{i}.qkv.{leaf}"] = torch.cat([apart[f"{i}.{k}.{leaf}"] for k in ("query", "key", "value")])
        whole[f"{i}.out.{leaf}"] = apart[f"{i}.out.{leaf}"]
    state = saved(whole, (r"qkv\.(\w+)", lambda m: name.format(m[1])))
    if name.startswith("c_attn"):
        state = {key: value.t() for key, value in state.items()}
    assert "contiguous" in follow(build(query=4, key=2, value=2, out=4), state, apart).next_step
    follow(build(qkv=8, out=4), saved(apart), whole)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("prefix", ["", "module."])
def test_keys_that_built_in_rules_rewrite_are_carried_along(prefix):
    old = net({"up": nn.utils.weight_norm(nn.Conv1d(2, 3, 3)), "bn": nn.BatchNorm1d(3), "fc": (3, 2)})
    head = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 3))
    state = trained(old)
    moved = ("up", "head"), ("bn", "norm"), ("weight_g", "parametrizations.weight.original0")
    expected = saved(state, *moved, ("weight_v", "parametrizations.weight.original1"))
    follow(
        net({"head": head, "norm": nn.BatchNorm1d(3), "fc": (3, 2)}), saved(state, ("^", prefix)), expected
    )


def test_a_tied_weight_that_is_stored_once_is_paired():
    model = net({"embed": nn.Embedding(5, 3), "head": (3, 5)})
    model.head.weight = model.embed.weight
    weight = torch.randn(5, 3)
    follow(model, {"table.weight": weight}, {"embed.weight": weight, "head.weight": weight})


def test_a_layer_of_other_sizes_is_not_taken_for_a_transposed_one():
    assert refusal(nn.Linear(2, 3), nn.Linear(3, 2).state_dict()).proposal is None


def test_names_that_say_different_things_are_not_paired():
    assert (
        refusal(net({"fc": (2, 2), "q": (3, 3)}), trained(net({"fc": (2, 2), "k": (3, 3)}))).proposal is None
    )


@pytest.mark.parametrize("prefix", ["", "module."])
def test_blocks_are_numbered_anew_first_so_that_patterns_serve_them_all(prefix):
    expected = trained(model := blocks(8, a=(2, 3), b=(3, 4), c=(4, 5)))
    state = saved(expected, (r"\d", lambda m: str(int(m[0]) + 1)), (r"\.([abc])\.", r".x\1."), ("^", prefix))
    assert follow(model, state, expected).proposal.count("[[cases]]") == 8 + 3


@pytest.mark.parametrize("name", ["a*", "**", "{i}", "{", "x}{*}"])
def test_wildcards_in_a_key_are_escaped(name):
    expected = trained(model := net({f"new{name}": (2, 3), "ab": (3, 4), "c": (4, 5)}))
    state = {key.replace("new", "").replace("c.", "{d}."): value for key, value in expected.items()}
    follow(model, state, expected)


def test_a_fused_layer_elsewhere_does_not_join_parts_that_stay_apart():
    expected = trained(model := net({"a.qkv": (4, 12), "b.q": (4, 4), "b.k": (4, 4), "b.v": (4, 4)}))
    follow(model, saved(expected, (r"b\.v", "b.z"), ("^", "x")), expected)


def test_a_piece_of_an_authors_weight_norm_is_not_taken_for_the_weight():
    model = net({"fc": nn.utils.parametrizations.weight_norm(nn.Linear(2, 3, bias=False))})
    assert refusal(model, {"fc.length": torch.ones(3, 1), "fc.direction": torch.ones(3, 2)}).proposal is None


def test_a_word_that_may_be_short_for_another_pairs_nothing():
    model = net({"encoder.own": (4, 4), "decoder.EncDec": (4, 4)})
    state = saved(trained(model), ("encoder.own", "enc.x"), ("decoder.EncDec", "y.z"))
    assert refusal(model, state).proposal is None


def test_digits_divide_words_in_either_case():
    expected = trained(model := net({"branch1x1": (4, 4), "branch_pool": (4, 4)}))
    follow(model, saved(expected, ("branch1x1", "Branch1X1"), ("branch_pool", "other")), expected)


def test_no_key_is_sent_through_a_place_of_another_shape():
    sizes = {f"{i}.{j}": (2 + i, 6 + j) for i in range(4) for j in range(4)} | {"4.0": (9, 9)}
    sizes["3.3"] = sizes["2.2"]
    expected = trained(model := net(sizes))
    follow(model, saved(expected, (r"\d", lambda m: str(int(m[0]) + 1))), expected)


def moves(error):
    """The proposal without its comments."""
    return (error.proposal or "").partition("format = 1")[2]


@pytest.mark.parametrize("name", ["{0}_{1}", "{1}_{0}"])
def test_bare_matrices_go_where_their_biases_go(name):
    expected = trained(model := net({"widen": nn.Linear(3, 7), "narrow": nn.Linear(7, 3)}))
    state = {}
    for layer, word in (("widen", "first"), ("narrow", "last")):
        state[name.format("W", word)] = expected[f"{layer}.weight"].T
        state[name.format("b", word)] = expected[f"{layer}.bias"]
    follow(model, saved(state), expected)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("names", [("W_enc", "W_dec"), ("enc.kernel", "dec.kernel")])
def test_matrices_that_may_lie_either_way_go_by_their_names(names, is_transposed):
    expected = trained(model := net({"encoder": (3, 7), "decoder": (7, 3)}))
    values = (value.T if is_transposed else value for value in expected.values())
    follow(model, saved(dict(zip(names, values, strict=True))), expected)


@pytest.mark.parametrize(
    "names", [("a.kernel", "b.kernel"), ("there", "back"), ("lin1.weight", "lin2.weight")]
)
def test_shapes_alone_do_not_pair_matrices_that_may_be_transposed(names):
    model = net({"fc1": (3, 7), "fc2": (7, 3)})
    error = refusal(model, saved({name: x.T for name, x in zip(names, trained(model).values(), strict=True)}))
    assert error.proposal is None
    assert all(text in error.next_step for text in (*names, "search"))


@pytest.mark.parametrize("name", ["projection", "dense.kernel"])
def test_a_lone_square_matrix_that_may_be_transposed_is_left_out(name):
    error = refusal(net({"head": (4, 4)}), {name: torch.randn(4, 4)})
    assert error.proposal is None
    assert f"orientation of {name} is in doubt" in error.next_step


@pytest.mark.parametrize(
    ("word", "is_backwards", "is_sorted"),
    [("rise", False, False), ("rise", True, False), ("rise", True, True), ("dec", False, True)],
)
def test_numbers_do_not_pair_a_stack_against_its_order(word, is_backwards, is_sorted):
    sides = ["enc1", "enc2", f"{word}3", f"{word}2", f"{word}1"], ["enc.0", "enc.1", "x.0", "x.1", "x.2"]
    old, new = (
        net({name: nn.Linear(4, 4) for name in names}) for names in sides[:: -1 if is_backwards else 1]
    )
    state = saved(trained(old)) if is_sorted else trained(old)
    error = refusal(new, state)
    assert "enc" in moves(error)
    assert word not in moves(error)
    assert f"{word}3" in error.next_step.partition("nothing is proposed")[2]


def test_a_decoder_that_only_numbers_pair_is_marked():
    expected = trained(
        model := net({f"{name}_blocks.{i}": (4, 4) for name in ("down", "up") for i in range(3)})
    )
    error = follow(model, saved(expected, ("_blocks", "")), expected)
    assert re.search(r"Only their numbers pair up\.[^,]*, and .* the other way", error.next_step)
    assert moves(error).count("the other way") == 1


@pytest.mark.parametrize("bias", [False, True])
def test_layers_that_exchanged_names_are_not_taken_for_transposed_ones(bias):
    def build(*names):
        return net(
            {name: nn.Linear(*x, bias) for name, x in zip(names, [(3, 7), (3, 7), (7, 3)], strict=True)}
        )

    error = refusal(build("w1", "w3", "w2"), trained(build("w1", "w2", "w3")))
    assert error.proposal is None
    assert "exchanged names" in error.next_step
    assert "transpose" not in error.next_step


def test_a_file_whose_matrices_are_all_transposed_has_exchanged_no_names():
    expected = trained(model := net({"a.mix": (3, 9), "b.widen": (3, 7), "b.narrow": (7, 3)}))
    follow(model, {key: value.T for key, value in expected.items()}, expected)


@pytest.mark.parametrize(
    ("whole", "parts"),
    [
        ("gate_up_proj", "gate_proj up_proj"),
        ("q_k_v", "q k v"),
        ("kqv", "k q v"),
        ("to_vk", "to_v to_k"),
        ("w12", "w1 w2"),
        ("w13", "w1 w3"),
    ],
)
def test_parts_lie_in_the_order_of_the_fused_name(whole, parts):
    apart = net({f"{i}.{part}": nn.Linear(3, 4) for i in range(2) for part in sorted(parts.split())})
    fused = net({f"{i}.{whole}": nn.Linear(3, 4 * len(parts.split())) for i in range(2)})
    pieces = trained(apart)
    joined = {x: torch.cat([pieces[x.replace(whole, y)] for y in parts.split()]) for x in fused.state_dict()}
    follow(apart, joined, pieces)
    follow(fused, pieces, joined)


def test_order_does_not_pair_projections_that_are_listed_out_of_turn():
    state = trained(net({name: nn.Linear(4, 4) for name in "mza"}))
    assert refusal(net({f"{x}_proj": nn.Linear(4, 4) for x in "kvq"}), state).proposal is None


@pytest.mark.parametrize("step", [1, -1])
def test_the_rotary_permutation_is_named(step):
    old, new = (net(dict.fromkeys(x.split(), (4, 4))) for x in ("wq wk wv", "q_proj k_proj v_proj")[::step])
    error = refusal(new, trained(old))
    assert "rotary" in error.next_step
    assert moves(error).count("rotary") == 2


def test_the_guides_rule_gives_the_rotary_permutation():
    guide = (Path(__file__).parents[2] / "docs/guides/pair-keys.md").read_text()
    Path("rotary.toml").write_text(re.search(r"```toml\n(.*?)```", guide, re.DOTALL)[1])
    model, weight = net({"layers.0.q_proj": (64, 64)}), torch.randn(64, 64)
    ckptcompat.load_state_dict(model, {"layers.0.wq.weight": weight}, rules="rotary.toml")
    halves = [half for head in weight.chunk(4) for half in (head[0::2], head[1::2])]
    assert torch.equal(model.state_dict()["layers.0.q_proj.weight"], torch.cat(halves))

"""A refusal names its cause, and each step that it gives is pasted and judged by the values that result."""

import copy
import itertools
import json
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

import ckptcompat
from ckptcompat import IncompatibleError, UnreadableError
from ckptcompat.engine.fitting.advice.hints import covering
from ckptcompat.transforms.patterns import Pattern

from fixtures.models import Named
from tests.support.helpers import ROOT, cli, cli_json, grades, migrated, quietly, snapshot, train_step

FLOAT8 = torch.float8_e4m3fn
_names = (f"model_{number}" for number in itertools.count())


class Python:
    """Takes a file to a model as a caller of the library does."""

    def __init__(self, state, model):
        self.model = model
        torch.save(state, "old.pth")

    def refusal(self, **options):
        with pytest.raises(IncompatibleError) as caught:
            quietly(ckptcompat.load_state_dict, self.model, "old.pth", **options)
        if caught.value.proposal:
            Path("proposal.toml").write_text(caught.value.proposal)
        return caught.value.next_step

    def paste(self, advice):
        options = ", ".join(re.findall(r"\w+=\[.*?\]", advice))
        return self._load(**eval(f"dict({options})"))

    def accept(self):
        return self._load(rules="proposal.toml")

    def _load(self, **options):
        report = quietly(ckptcompat.load_state_dict, self.model, "old.pth", **options)
        assert all(change.applied for change in report.changes)
        return self.model.state_dict()


class CommandLine(Python):
    def __init__(self, state, model):
        super().__init__(state, model)
        torch.save(model, "model.pt")
        Path(f"{(name := next(_names))}.py").write_text(
            "import torch\ndef build(): return torch.load('model.pt', weights_only=False)\n"
        )
        self.command = "migrate", "old.pth", "--model", f"{name}.py:build", "-o", "new.pth"

    def refusal(self):
        return cli_json(*self.command, "--propose", "proposal.toml")["error"]["next_step"]

    def paste(self, advice):
        options = re.findall(r"--(?:drop|allow-missing|rename) (?:(?:'[^']*'|\x22'\x22)+|\S*[^\s.])", advice)
        return self._migrate(*shlex.split(" ".join(options)))

    def accept(self):
        return self._migrate("--rules", "proposal.toml")

    def _migrate(self, *options):
        result = cli(*self.command, "--force", *options)
        assert result.exit_code == 0, result.stderr
        assert "matched nothing" not in result.stdout
        assert not self.model.load_state_dict(torch.load("new.pth"), strict=False).unexpected_keys
        return self.model.state_dict()


@pytest.fixture(params=[Python, CommandLine], ids=["python", "command-line"])
def user(request):
    torch.manual_seed(0)
    return request.param


def assert_holds(state, expected):
    assert [key for key, value in expected.items() if not state[key].equal(value)] == []


def deep(depth=32, width=2):
    def block():
        return Named(("attn", nn.Linear(width, width)), ("layer_norm", nn.LayerNorm(width)))

    return Named(("layers", nn.Sequential(*(block() for _ in range(depth)))))


def wrapped(state):
    return {f"module.{key}": value for key, value in state.items()}


# Patterns


@pytest.mark.parametrize("leaf", ["inv_freq", "mask"])
def test_one_pattern_drops_a_buffer_of_every_layer(user, leaf):
    state = deep().state_dict()
    user = user(wrapped(state | {f"layers.{i}.attn.rope.{leaf}": torch.ones(3) for i in range(32)}), deep())
    advice = user.refusal()
    assert f"**.{leaf}" in advice
    assert_holds(user.paste(advice), state)


def test_a_pattern_spares_the_namesakes_that_fit(user):
    old = deep()
    state = {key: value for key, value in old.state_dict().items() if not key.endswith("attn.bias")}
    user = user(state, model := deep())
    own = {key: value for key, value in snapshot(model).items() if key not in state}
    advice = user.refusal()
    assert "**.attn.bias" in advice
    assert_holds(user.paste(advice), state | own)


@pytest.mark.parametrize("key", ["{a}", "a{", "a*x", "a..b", " a", "it's"])
def test_a_hint_for_an_odd_key_leaves_the_others(key):
    state = (Named(("b", nn.Linear(2, 2)))).state_dict()
    user = Python(state | {key: torch.ones(5)}, Named(("b", nn.Linear(2, 2))))
    if "drop=" in (advice := user.refusal()):
        assert_holds(user.paste(advice), state)
    else:
        assert key == "{a}"  # Whatever matches it matches `b` too.


@pytest.mark.parametrize("key", ["a b", "$HOME", "it's", "a*x", "x{1,2}", "a;b", "-x", 'a"\\b', "é?"])
def test_a_hint_for_an_odd_key_is_quoted(user, key):
    state = Named(("b", nn.Linear(2, 2))).state_dict()
    user = user(state | {key: torch.ones(5)}, Named(("b", nn.Linear(2, 2))))
    assert_holds(user.paste(user.refusal()), state)


@given(st.dictionaries(st.text("ab1_.*{} ", min_size=1, max_size=6), st.booleans(), max_size=8))
def test_patterns_cover_exactly_the_keys_meant(keys):
    meant = [key for key, is_meant in keys.items() if is_meant]
    if (texts := covering(meant, keys)) is not None:
        patterns = [Pattern(text.strip().removesuffix(".")) for text in texts]
        assert [key for key in keys if any(pattern.covers(key) for pattern in patterns)] == meant


def test_a_hint_is_tried_on_the_files_own_spelling_too():
    """The file's `b` is the model's `a`, so dropping the left-over `b` by that name would take it."""
    state = {"b.weight": torch.ones(1, 1), "c.weight": torch.ones(3)}
    model, rename = Named(("a", nn.Linear(1, 1, bias=False))), {"b": "a", "c": "b"}
    assert 'drop=["c"]' in Python(state, model).refusal(rename=rename)


# Weights with a likely home


def test_the_tutorials_head_is_never_given_up():
    source = ROOT / "fixtures/0.3.1/train_adam_weight_norm_dim_none.pth"
    command = "migrate", source, "--model", f"{ROOT / 'examples/tutorial/models.py'}:vocoder", "-o", "new.pth"
    assert cli(*command[:-1], "right.pth", "--rename", "up=head").exit_code == 0
    options = []
    for attempt in range(3):
        result = cli_json(*command, *options, "--propose", f"{attempt}.toml")
        if not result["exit_code"]:
            break
        advice = result["error"]["next_step"]
        assert not re.search("--drop|--allow-missing", advice)
        options += [
            word for found in re.findall(r"(--rename|--rules) (\S+)\.(?:\s|$)", advice) for word in found
        ]
    assert_holds(*(torch.load(name)["state_dict"] for name in ("new.pth", "right.pth")))


def test_a_counterpart_of_equal_size_is_not_waived():
    model = Named(("body", nn.Linear(2, 2)), ("new", nn.Linear(6, 4, bias=False)))
    state = {key: value for key, value in model.state_dict().items() if "body" in key}
    assert not re.search("drop=|allow_missing=", Python(state | {"old": torch.ones(2, 12)}, model).refusal())


@pytest.mark.parametrize(
    ("saved", "word"), [((4, 3, 2), "permuted"), ((6, 4), "reshape")], ids=["permuted", "reshaped"]
)
def test_other_axes_are_named_and_not_waived(saved, word):
    model = nn.ParameterDict({"weight": torch.zeros(2, 4, 3), "bias": torch.zeros(7)})
    advice = Python({"weight": torch.ones(saved), "bias": torch.ones(7)}, model).refusal()
    assert word in advice
    assert "drop=" not in advice


@pytest.mark.parametrize("in_file", [True, False])
def test_fused_projections_are_named_and_not_waived(in_file):
    fused = Named(("qkv", nn.Linear(4, 8)), ("out", nn.Linear(4, 3)))
    parts = Named(*((f"{x}_proj", nn.Linear(4, n)) for x, n in zip("qkv", (4, 2, 2), strict=True)))
    parts.out = nn.Linear(4, 3)
    old, new = (fused, parts) if in_file else (parts, fused)
    advice = Python(old.state_dict(), new).refusal()
    assert f"The {'file' if in_file else 'model'} has fused projections" in advice
    assert not re.search("drop=|allow_missing=", advice)


# Resizing


def speller(words, tied=True):
    model = Named(("words", nn.Embedding(words, 3)), ("mix", nn.Linear(3, 3)), ("out", nn.Linear(3, words)))
    if tied:
        model.out.weight = model.words.weight
    return model


@pytest.mark.parametrize("words", [5, 9])
@pytest.mark.parametrize("stored", ["untied", "twice", "once"])
def test_a_resized_embedding_keeps_the_rows_in_common(user, words, stored):
    full, model = speller(7, stored != "untied").state_dict(), speller(words, stored != "untied")
    expected = snapshot(model)
    for key, value in full.items():
        expected[key][: min(7, words)] = value[:words]
    user = user(wrapped({k: v for k, v in full.items() if (k, stored) != ("out.weight", "once")}), model)
    advice = user.refusal()
    assert "resized from 7" in advice
    assert "drop" not in advice
    assert_holds(user.accept(), expected)


def test_resizing_is_lossy_keeps_a_tie_and_rounds_neither_side():
    old, model = speller(7).half(), speller(9)
    Python(old.state_dict(), model).refusal()
    result, report = migrated("old.pth", model=model, rules="proposal.toml")
    assert grades(report) == {("proposal", "lossy")}
    assert result["out.weight"].data_ptr() == result["words.weight"].data_ptr()
    assert result["words.weight"].equal(torch.cat([old.words.weight, model.words.weight[7:]]))


@pytest.mark.parametrize("classes", [2, 4])
def test_moments_follow_a_head_that_shrinks(classes):
    old, new = (Named(("body", nn.Linear(5, 5)), ("head", nn.Linear(5, n))) for n in (3, classes))
    before, after = (torch.optim.Adam(model.parameters()) for model in (old, new))
    train_step(old, before, torch.randn(2, 5))
    Python({"model": old.state_dict(), "optimizer": before.state_dict()}, new).refusal()
    quietly(ckptcompat.load_state_dict, new, "old.pth", optimizer=after, rules="proposal.toml")
    if classes < 3:
        assert after.state[new.head.weight]["exp_avg"].equal(before.state[old.head.weight]["exp_avg"][:2])
    assert after.state[new.body.bias]["exp_avg"].equal(before.state[old.body.bias]["exp_avg"])
    train_step(new, after, torch.randn(2, 5))


def test_a_resized_head_may_also_start_anew(user):
    old, new = (Named(("body", nn.Linear(5, 5)), ("head", nn.Linear(5, n))) for n in (3, 4))
    expected = snapshot(new) | {f"body.{key}": value for key, value in old.body.state_dict().items()}
    user = user(old.state_dict(), new)
    assert_holds(user.paste(user.refusal()), expected)
    assert user.accept()["head.weight"][:3].equal(old.head.weight)


def test_no_rows_are_offered_of_a_hidden_width_or_from_the_meta_device():
    old, new = (Named(("fc", nn.Linear(2, n)), ("out", nn.Linear(n, 2))) for n in (3, 4))
    assert "rows" not in Python(old.state_dict(), new).refusal()
    with torch.device("meta"):
        model = speller(9)
    assert "real device" in Python(speller(7).state_dict(), model).refusal()
    assert not Path("proposal.toml").exists()


@pytest.mark.parametrize("words", [5, 9])
def test_a_bias_of_one_row_is_resized_with_its_embedding(words):
    """As BART's `final_logits_bias`."""
    old, model = speller(7), speller(words)
    for one in (old, model):
        one.register_buffer("logits_bias", torch.randn(1, len(one.out.bias)))
    bias = torch.cat([old.logits_bias[:, :words], model.logits_bias[:, 7:]], 1)
    user = Python(old.state_dict(), model)
    assert "drop" not in user.refusal()
    assert_holds(user.accept(), {"logits_bias": bias})
    assert model.words.weight[:5].equal(old.words.weight[:5])


def test_an_embedding_that_was_renamed_and_resized_is_kept():
    old, model = (Named((x, nn.Embedding(n, 4)), ("mix", nn.Linear(4, 4))) for x, n in (("wte", 7), ("e", 9)))
    user = Python(old.state_dict(), model)
    assert 'rename=["wte.weight=e.weight"]' in (advice := user.refusal())
    assert "drop" not in advice + user.refusal(rename=["wte.weight=e.weight"])
    quietly(
        ckptcompat.load_state_dict, model, "old.pth", rename=["wte.weight=e.weight"], rules="proposal.toml"
    )
    assert model.e.weight[:7].equal(old.wte.weight)


def test_an_images_positions_are_neither_cut_nor_given_up():
    old, new = (nn.ParameterDict({"pos_embed": torch.ones(1, n, 3), "cls": torch.ones(3)}) for n in (5, 10))
    advice = Python(old.state_dict(), new).refusal()
    assert "interpolate" in advice
    assert "drop" not in advice
    assert not Path("proposal.toml").exists()


def test_a_transposed_tie_that_is_stored_once_loads_as_advised():
    model = Named(("a", nn.Linear(3, 4, bias=False)), ("b", nn.Linear(4, 3, bias=False)))
    model.b.weight = nn.Parameter(model.a.weight.T)
    user = Python({"a.weight": (weight := torch.randn(4, 3))}, model)
    assert_holds(user.paste(user.refusal()), {"a.weight": weight, "b.weight": weight.T})


# Averages and adapters

FLATTENED = {
    "mmcv": lambda key: "ema_" + key.replace(".", "_"),
    "latent-diffusion": lambda key: "model_ema." + key.replace(".", ""),
    "nested": lambda key: f"ema.{key}",
    "suffix": lambda key: f"{key}_ema",
}


@pytest.mark.parametrize("style", FLATTENED)
@pytest.mark.parametrize("build", [lambda: deep(12), lambda: speller(4)], ids=["deep", "tied"])
def test_both_the_weights_and_their_average_are_offered(user, style, build):
    old, average, name = build(), build(), FLATTENED[style]
    extra = {name(key): value.detach() for key, value in average.named_parameters()}
    user = user(old.state_dict() | extra | {name("decay"): torch.tensor(0.9)}, build())
    advice = user.refusal()
    assert "moving average" in advice
    assert len(tomllib.loads(Path("proposal.toml").read_text())["cases"]) < 8
    assert_holds(user.paste(advice), old.state_dict())
    assert_holds(user.accept(), average.state_dict())


@pytest.mark.parametrize("name", ["ema.shadow_params.{0}", "ema.{1}"])
def test_every_average_is_named(name):
    state = deep(2).state_dict()
    extra = {name.format(i, key): value + 1 for i, (key, value) in enumerate(state.items())}
    extra |= {f"slow_ema.{key}": value + 2 for key, value in state.items()}
    assert Python(state | extra, deep(2)).refusal().count("moving average") == 2


@pytest.mark.parametrize("has_base", [True, False])
def test_an_adapter_is_named_and_never_dropped(has_base):
    model = Named(("body", nn.Linear(4, 4)), ("head", nn.Linear(4, 2)))
    state = {"body.lora_A.weight": torch.ones(2, 4), "body.lora_B.weight": torch.ones(4, 2)}
    advice = Python(state | (model.state_dict() if has_base else {}), model).refusal()
    assert ("get_peft_model" if has_base else "PeftModel.from_pretrained") in advice
    assert "drop=" not in advice
    assert not Path("proposal.toml").exists()


@pytest.mark.slow
@pytest.mark.parametrize("has_base", [True, False])
def test_the_calls_that_merge_an_adapter_work(has_base):
    import peft

    model = Named(("body", nn.Linear(4, 4)), ("head", nn.Linear(4, 2)))
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["body"], init_lora_weights=False)
    tuned = peft.get_peft_model(copy.deepcopy(model), config)
    tuned.save_pretrained("adapter")
    state = tuned.state_dict() if has_base else peft.get_peft_model_state_dict(tuned)
    (code,) = re.findall("`(.+?)`", Python(state, model).refusal())
    names = {"model": model, "config": config, "source": "old.pth", "folder": "adapter"}
    exec(code, {"peft": peft, "ckptcompat": ckptcompat}, names)
    assert_holds(names["model"].state_dict(), tuned.merge_and_unload().state_dict())


# Quantized files


def float8(weight, scale):
    """The 8-bit values of a weight for a scale of each element, and the weight that they stand for."""
    small = (weight / scale).to(FLOAT8)
    return small, small.float() * scale


def by_blocks(grid, shape, size):
    return torch.kron(grid, torch.ones(size))[: shape[0], : shape[1]]


SCALES = {
    "weight_scale": (torch.tensor(0.01), lambda scale: scale),
    "scale_weight": (torch.tensor([0.01]), lambda scale: scale),
    "scale": (torch.linspace(0.01, 0.02, 130), lambda scale: scale[:, None]),
    "weight_scale_inv": (
        torch.tensor([[1.0, 2], [3, 4]]) / 100,
        lambda x: by_blocks(x, (130, 200), (128, 128)),
    ),
    "weight_scales": (
        torch.linspace(0.01, 0.02, 1300).view(130, 10),
        lambda x: by_blocks(x, (130, 200), (1, 20)),
    ),
}


@pytest.mark.parametrize("leaf", SCALES)
def test_float8_is_multiplied_by_its_scale(user, leaf):
    scale, spread = SCALES[leaf]
    state, expected = {}, {}
    for layer in "01":
        state[f"{layer}.weight"], expected[f"{layer}.weight"] = float8(torch.randn(130, 200), spread(scale))
        state |= {f"{layer}.{leaf}": scale, f"{layer}.input_scale": torch.tensor(3.0)}
    user = user(wrapped(state), nn.Sequential(*(nn.Linear(200, 130, bias=False) for _ in range(2))))
    advice = user.refusal()
    assert "quantized" in advice
    assert "drop" not in advice
    assert_holds(user.accept(), expected)


def scaled(layer="fc"):
    small, weight = float8(torch.randn(4, 3), scale := torch.tensor(0.01))
    return {f"{layer}.weight": small, f"{layer}.weight_scale": scale}, {"fc.weight": weight}


def bare():
    return Named(("fc", nn.Linear(3, 4, bias=False)))


@pytest.mark.parametrize(
    "options",
    [
        {"strict": False},
        {"drop": "**.weight_scale"},
        {"rename": {"fc.weight_scale": "other"}},
        {"rename": {"fc.weight_scale": "other"}, "strict": False},
    ],
    ids=str,
)
def test_no_option_casts_float8_without_its_scale(options):
    (state, expected), model = scaled(), bare()
    before, user = snapshot(model), Python(state, model)
    assert "drop=[" not in user.refusal(**options)
    assert_holds(model.state_dict(), before)
    if "drop" not in options:
        quietly(ckptcompat.load_state_dict, model, state, rules="proposal.toml", **options)
        assert_holds(model.state_dict(), expected)


@pytest.mark.parametrize("key", ["fc.wscales", "fc.weightScale", "fc.weight.scale", "scales.fc.weight"])
def test_other_spellings_of_a_scale(key):
    state, expected = scaled()
    state[key] = state.pop("fc.weight_scale")
    assert migrated(state, dtype="float16")[0][key].equal(state[key])
    (user := Python(state, bare())).refusal(strict=False)
    assert_holds(user.accept(), expected)


def test_a_scale_that_is_a_number():
    state, expected = scaled()
    (user := Python(state | {"fc.weight_scale": 0.01}, bare())).refusal(strict=False)
    assert_holds(user.accept(), expected)


@pytest.mark.parametrize("leaf", ["kernel_scale", "weight_s", "fp8_meta.scale", "weight_quantizer._amax"])
def test_a_scale_of_unknown_meaning_takes_a_rule_of_ones_own(leaf):
    state, expected = scaled()
    state[f"fc.{leaf}"] = state.pop("fc.weight_scale")
    user = Python(state, bare())
    assert "does not show" in user.refusal(strict=False)
    assert not Path("proposal.toml").exists()
    write_rule(f'verb = "dequantize", key = "fc.weight", scale = "fc.{leaf}"')
    assert_holds(user.accept(), expected)


def write_rule(transform):
    Path("proposal.toml").write_text(f"format = 1\n[[cases]]\ntransforms = [{{ {transform} }}]")


def test_blocks_that_may_have_two_sizes_are_left_to_the_user():
    grid = torch.linspace(0.01, 0.02, 16).view(4, 4)
    small, weight = float8(torch.randn(200, 200), by_blocks(grid, (200, 200), (64, 64)))
    user = Python({"weight": small, "weight_scale_inv": grid}, nn.Linear(200, 200, bias=False))
    assert "`block`" in user.refusal()
    assert not Path("proposal.toml").exists()
    write_rule('verb = "dequantize", key = "weight", scale = "weight_scale_inv", block = [64, 64]')
    assert_holds(user.accept(), {"weight": weight})


def test_scales_in_a_table_beside_the_state_dict_are_noticed():
    state, _ = scaled()
    tables = {"model": state, "scales": {"fc.weight": state.pop("fc.weight_scale")}}
    assert "table beside" in Python(tables, bare()).refusal()


def test_a_rule_does_not_cast_float8_without_its_scale():
    write_rule('verb = "cast", key = "fc.weight", to = "float32"')
    with pytest.raises(IncompatibleError, match="dequantize"):
        migrated(scaled()[0], rules="proposal.toml")


def test_float8_keeps_its_scale_from_file_to_file():
    state, _ = scaled()
    result, _ = migrated(state, dtype="float16")
    assert [value.dtype for value in result.values()] == [FLOAT8, torch.float32]
    with pytest.raises(IncompatibleError) as caught:
        migrated(state, drop="fc.weight_scale")
    assert [(x.kind, x.names) for x in caught.value.findings] == [("unscaled-weight", ("fc.weight",))]
    assert list(migrated(state | {"other": torch.ones(1)}, drop="fc")[0]) == ["other"]


def test_float8_loads_without_any_scale_and_into_a_model_that_takes_one():
    (state, _), model = scaled(), bare()
    only = {"fc.weight": state["fc.weight"], "fc.input_scale": torch.ones(())}
    ckptcompat.load_state_dict(model, only, strict=False)
    assert model.fc.weight.equal(state["fc.weight"].float())
    model.fc.register_buffer("weight_scale", torch.ones(()))
    ckptcompat.load_state_dict(model, state)
    assert model.fc.weight_scale == state["fc.weight_scale"]


def test_one_proposal_dequantizes_and_renames():
    state, expected = scaled("old")
    (user := Python(state, bare())).refusal()
    assert_holds(user.accept(), expected)


@pytest.mark.parametrize(
    "more", [{"fc.weight_scale": torch.ones(3)}, {"fc.weight_scale_2": torch.ones(())}], ids=["axis", "two"]
)
def test_no_formula_is_proposed_for_scales_that_do_not_show_one(more):
    assert "does not show" in Python(scaled()[0] | more, bare()).refusal(strict=False)
    assert not Path("proposal.toml").exists()


def test_int8_with_a_scale_for_each_row(user):
    small, scale = torch.randint(-127, 127, (4, 3), dtype=torch.int8), torch.rand(4, 1)
    user = user({"fc.weight": small, "fc.weight_scale": scale}, bare())
    user.refusal()
    assert_holds(user.accept(), {"fc.weight": small * scale})


@pytest.mark.filterwarnings("ignore")
def test_torchs_own_quantized_layers_are_dequantized(user):
    def build():
        return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4, bias=False), nn.Conv2d(2, 2, 1))

    old = torch.ao.quantization.quantize_dynamic(build(), {nn.Linear})
    old[2] = torch.ao.nn.quantized.Conv2d(2, 2, 1)
    old[2].set_weight_bias(
        torch.quantize_per_tensor(torch.randn(2, 2, 1, 1), 0.1, 0, torch.qint8), torch.ones(2)
    )
    expected = {f"{i}.weight": layer.weight().dequantize() for i, layer in enumerate(old)}
    user = user(old.state_dict(), build())
    assert "quantized by torch" in user.refusal()
    assert_holds(user.accept(), expected | {"0.bias": old[0].bias(), "2.bias": old[2].bias()})


@pytest.mark.parametrize(
    ("library", "leaves"),
    [
        ("bitsandbytes", ["weight", "weight.absmax", "weight.quant_state.bitsandbytes__nf4"]),
        ("bitsandbytes", ["weight", "SCB"]),
        ("GPTQ or AWQ", ["qweight", "qzeros", "scales"]),
        ("compressed-tensors", ["weight_packed", "weight_scale", "weight_shape"]),
    ],
)
def test_a_packed_format_is_named(library, leaves):
    advice = Python({f"fc.{leaf}": torch.ones(4, 3, dtype=torch.int8) for leaf in leaves}, bare()).refusal()
    assert f"quantized by {library}" in advice
    assert not Path("proposal.toml").exists()


# The same step everywhere


@pytest.mark.slow
def test_verify_and_zoo_give_the_step_of_migrate():
    old, new = (Named(("body", nn.Linear(5, 5)), ("head", nn.Linear(5, n))) for n in (3, 4))
    source, _, factory = CommandLine(old.state_dict(), new).command[1:4]
    step = cli_json("migrate", source, "--model", factory)["error"]["next_step"]
    step = step.partition(" `migrate --propose")[0]  # Only `migrate` writes the proposed rule.
    shown = cli("verify", source, "--model", factory).stdout
    assert "offers it as a rule file, to check and give to --rules." in shown
    assert [line for line in step.splitlines() if line not in shown] == []

    Path("zoo.toml").write_text(f'[[model]]\nname = "a"\ncheckpoint = "{source}"\nfactory = "{factory}"\n')
    as_keys = step.replace("--drop head --allow-missing head", 'drop = "head" and allow_missing = "head"')
    shown = cli("zoo", "zoo.toml").stdout
    assert [line for line in as_keys.splitlines() if line not in shown] == []


# A stale index


def shards(state, indexed, count=4):
    Path("saved").mkdir()
    for number, key in enumerate(state, 1):
        save_file({key: state[key]}, f"saved/model-0000{number}-of-00002.safetensors")
    names = {key: f"model-0000{number}-of-0000{count}.safetensors" for number, key in enumerate(indexed, 1)}
    Path("saved/model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))


def test_a_complete_set_stands_in_for_absent_shards_with_the_same_keys():
    shards(state := nn.Linear(2, 2).state_dict(), ["bias", "weight"])
    result, report = migrated("saved")
    assert_holds(result, state)
    assert ("read/index", "assumed") in grades(report)
    Path("saved/model-00002-of-00002.safetensors").unlink()
    with pytest.raises(UnreadableError, match="is missing"):
        ckptcompat.load("saved")


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["other keys", "only some"])
def test_any_other_stale_index_gets_a_command_that_renews_it(fault):
    shards(state := nn.Linear(2, 2).state_dict(), ["a", "b"] if fault == "other keys" else state)
    if fault == "only some":
        save_file({"weight": torch.ones(2, 2)}, "saved/model-00001-of-00004.safetensors")
    with pytest.raises(UnreadableError, match=f"of-00002.*{fault}") as caught:
        ckptcompat.load("saved")
    _, *arguments, _, index = shlex.split(caught.value.next_step.splitlines()[-1])
    Path("saved", index).write_bytes(subprocess.check_output([sys.executable, *arguments], cwd="saved"))
    assert_holds(ckptcompat.load(f"saved/{index}"), state)


def test_a_partial_load_warns_of_an_adapter_or_a_renamed_layer_but_not_of_a_spare_one():
    model = nn.ModuleDict({"body": nn.Linear(4, 4), "head": nn.Linear(4, 2)})
    state = copy.deepcopy(model.state_dict())
    adapter = {"body.lora_A": torch.ones(1, 4), "body.lora_B": torch.ones(4, 1)}
    with pytest.warns(ckptcompat.MigrationWarning, match="(?s)fit/left-out.*not merged"):
        ckptcompat.load_state_dict(model, state | adapter, strict=False)
    with pytest.warns(ckptcompat.MigrationWarning, match="(?s)fit/left-out.*fc to head"):
        ckptcompat.load_state_dict(
            model, {k.replace("head", "fc"): v for k, v in state.items()}, strict=False
        )
    report = ckptcompat.load_state_dict(model, state | {"aux.weight": torch.ones(3, 4)}, strict=False)
    assert (report.unexpected_keys, report.changes) == (["aux.weight"], ())


def linears(**sizes):
    return Named(*((name, nn.Linear(*size)) for name, size in sizes.items()))


def experts(stacked):
    parts = nn.ModuleList(nn.Linear(8, 12, bias=False) for _ in range(4))
    return Named(("experts", nn.ParameterList([torch.zeros(4, 12, 8)]) if stacked else parts))


def language_model(words, head):
    return Named(("words", nn.Embedding(words, 6)), (head, nn.Linear(6, words)))


REGROUPED = {
    "layer": (linears(a=(8, 8), b=(8, 3)), linears(a=(8, 3))),
    "fused": (linears(moments=(8, 24)), linears(mean=(8, 12), spread=(8, 12))),
    "unequal": (linears(both=(8, 7)), linears(policy=(8, 4), critic=(8, 3))),
    "stacked": (experts(stacked=False), experts(stacked=True)),
    "head": (language_model(50, "decoder"), language_model(53, "out")),
}


@pytest.mark.parametrize("way", [1, -1], ids=["forth", "back"])
@pytest.mark.parametrize("name", REGROUPED)
def test_no_step_gives_up_weights_that_were_moved_or_regrouped(name, way):
    old, new = (Named(("stem", nn.Linear(5, 5)), ("top", part)) for part in REGROUPED[name][::way])
    advice = Python(old.state_dict(), new).refusal()
    assert "drop=" not in advice
    assert "same classes" not in advice


@pytest.mark.parametrize(
    ("weight", "scale"), [("weight._data", "weight._scale"), ("int8_weight", "weight_scaler")]
)
def test_int8_weights_under_other_names_are_dequantized_and_then_renamed(weight, scale):
    values, layer = torch.arange(6, dtype=torch.int8).view(2, 3), nn.Linear(3, 2)
    user = Python({weight: values, scale: torch.tensor([[0.5], [2]]), "bias": torch.zeros(2)}, layer)
    assert "drop=" not in user.refusal()
    Path("proposal.toml").rename("first.toml")
    user.refusal(rules="first.toml")
    quietly(ckptcompat.load_state_dict, layer, "old.pth", rules=["first.toml", "proposal.toml"])
    assert layer.weight.tolist() == [[0, 0.5, 1], [6, 8, 10]]


@pytest.mark.parametrize("offset", ["weight_offset", "weight_zeros", "zp"])
def test_no_product_is_proposed_for_weights_that_have_an_offset(offset):
    state = {
        "weight": torch.ones(2, 3, dtype=torch.int8),
        "weight_scale": torch.ones(2, 1),
        offset: torch.ones(2, 1),
    }
    assert "drop=" not in Python(state, nn.Linear(3, 2, bias=False)).refusal()
    assert not Path("proposal.toml").exists()


def test_positions_beside_a_patch_embedding_are_not_cut_like_tokens():
    def build(rows):
        return Named(("patches", nn.Conv2d(3, 4, 2)), ("position_embedding", nn.Embedding(rows, 4)))

    assert "interpolate" in Python(build(17).state_dict(), build(37)).refusal()
    assert not Path("proposal.toml").exists()


def test_a_head_that_may_have_been_tied_is_not_left_untrained():
    model = language_model(9, "out")
    state = {key: value for key, value in model.state_dict().items() if key != "out.weight"}
    advice = Python(state, model).refusal()
    assert "tied to words.weight" in advice
    assert "allow_missing" not in advice

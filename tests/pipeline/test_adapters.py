"""`migrate(adapter=)` against PEFT itself."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import ckptcompat
from ckptcompat import IncompatibleError

from tests.support.adapters import (
    TOKENS,
    attention,
    bert,
    gpt2,
    layers,
    llama,
    merged_by_peft,
    tied_llama,
    trained,
)
from tests.support.cluster import FOLDER, tiny
from tests.support.helpers import cli_json, migrated

CONVOLUTIONS = ["embed", "line", "plane", "point", "space", "fc"]
PATTERNS = {
    "rank_pattern": {"q_proj": 4, r"^model\.layers\.1\..*v_proj": 1, "proj": 7},
    "alpha_pattern": {"layers.0.self_attn.(q|k)_proj": 11.5},
}
CASES = {
    "gpt2": (gpt2, ["c_attn", "c_proj"], {}),
    "gpt2-square-only": (gpt2, ["attn.c_proj"], {}),
    "gpt2-dora": (gpt2, ["c_attn", "c_proj", "wpe"], {"use_dora": True}),
    "gpt2-lora-bias": (gpt2, ["c_fc"], {"lora_bias": True, "bias": "lora_only"}),
    "llama-patterns": (llama, "all-linear", PATTERNS | {"use_rslora": True}),
    "llama-embeddings": (llama, ["embed_tokens", "lm_head", "o_proj"], {}),
    "llama-saved": (
        llama,
        ["q_proj"],
        {"modules_to_save": ["embed_tokens", "norm"], "saving": {"save_embedding_layers": True}},
    ),
    "llama-bin": (
        llama,
        ["q_proj"],
        {"init_lora_weights": "gaussian", "saving": {"safe_serialization": False}},
    ),
    "bert": (bert, ["query", "dense"], {"task_type": "SEQ_CLS", "bias": "all"}),
    "convolutions": (layers, CONVOLUTIONS, {"modules_to_save": ["norm"]}),
    "convolutions-dora": (layers, CONVOLUTIONS, {"use_dora": True}),
    "convolutions-bias": (layers, CONVOLUTIONS[1:], {"lora_bias": True}),
    "attention": (attention, ["attend"], {"alpha_pattern": {"attend": 9}}),
    "bfloat16": (lambda: llama().bfloat16(), "all-linear", {}),
    "float16": (lambda: gpt2().half(), ["c_attn"], {}),
}


def assert_equal(state, expected):
    torch.testing.assert_close(dict(state), dict(expected), rtol=1e-5, atol=1e-6)


def merge(state, **options):
    return migrated(state, adapter="adapter", **options)


def notes(report, grade):
    return {key for c in report.changes if (c.rule, c.grade) == ("write/adapter", grade) for key in c.keys}


def assert_computes_alike(state, untied, wearing):
    untied.load_state_dict(state)
    torch.testing.assert_close(untied(TOKENS).logits, wearing(input_ids=TOKENS).logits, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_it_merges_as_peft_does(case):
    build, targets, options = CASES[case]
    trained(base := build(), targets, **options)
    state, report = merge(base.state_dict())
    assert_equal(state, merged_by_peft(base))
    changed = {key for key, value in base.state_dict().items() if not torch.equal(value, state[key])}
    assert changed
    assert changed <= notes(report, "exact")
    assert not notes(report, "assumed")
    assert notes(report, "lossy") == (changed if "float16" in case else set())


def test_a_sharded_base_becomes_what_transformers_loads():
    (base := tied_llama().bfloat16()).save_pretrained("base", max_shard_size=1000)
    trained(base, "all-linear")
    document = cli_json(
        "migrate", "base", "--adapter", "adapter", "-o", "out/model.safetensors", "--dtype", "fp32"
    )
    assert document["exit_code"] == 0
    base.config.save_pretrained("out")
    loaded = transformers.LlamaForCausalLM.from_pretrained("out", dtype=torch.float32)
    assert_equal(loaded.state_dict(), merged_by_peft(base.float()))  # So it was not rounded on the way.


@pytest.mark.parametrize(
    ("targets", "options"),
    [
        (["embed_tokens"], {}),
        (["lm_head"], {}),
        (["embed_tokens", "lm_head"], {}),
        (["q_proj"], {"modules_to_save": ["lm_head"]}),
        (["q_proj"], {"modules_to_save": ["embed_tokens"]}),
    ],
)
def test_tied_weights_part_so_that_they_compute_what_was_trained(targets, options):
    wearing = trained(base := tied_llama(), targets, **options)
    state, report = merge(base.state_dict())
    assert notes(report, "lossy") == {"model.embed_tokens.weight", "lm_head.weight"}
    assert_computes_alike(state, llama(), wearing)
    assert_equal(merge(base.state_dict(), model=llama())[0], state)
    base.save_pretrained("base")
    with pytest.raises(IncompatibleError, match="the model ties them"):
        merge("base", model=base)


@pytest.mark.parametrize(("targets", "saved"), [(["embed_tokens"], None), (["q_proj"], ["embed_tokens"])])
def test_ties_that_peft_ensures_stay(targets, saved):
    (base := tied_llama()).save_pretrained("base")
    wearing = trained(base, targets, modules_to_save=saved, ensure_weight_tying=True, task_type="CAUSAL_LM")
    for source, model in ((base.state_dict(), None), ("base", None), ("base", base)):
        state, report = merge(source, model=model)
        assert state["lm_head.weight"].data_ptr() == state["model.embed_tokens.weight"].data_ptr()
        assert not notes(report, "lossy")
        assert_computes_alike(state, tied_llama(), wearing)


def test_an_output_layer_that_the_base_leaves_out():
    (base := tied_llama()).save_pretrained("base")
    wearing = trained(base, ["lm_head"], task_type="CAUSAL_LM")
    state, report = merge("base")
    assert notes(report, "lossy") == {"lm_head.weight"}
    assert_computes_alike(state, llama(), wearing)

    trained(base, ["embed_tokens"], task_type="CAUSAL_LM")
    assert notes(merge("base")[1], "lossy") == {"model.embed_tokens.weight"}

    wearing = trained(base, ["q_proj"], modules_to_save=["embed_tokens"], task_type="CAUSAL_LM")
    with pytest.raises(IncompatibleError, match="leaves out its output layer"):
        merge("base")
    ckptcompat.migrate("base", "filled.pth", model=base)  # As the refusal advises.
    assert_computes_alike(merge("filled.pth")[0], llama(), wearing)


@pytest.mark.parametrize("task", [None, "CAUSAL_LM"])
def test_a_left_out_output_layer_that_changes_is_lossy_whatever_the_task(task):
    (base := gpt2()).save_pretrained("base")
    wearing = trained(base, ["wte"], task_type=task)
    state, report = merge("base")
    assert notes(report, "lossy") == {"transformer.wte.weight"}
    by_peft = merged_by_peft(base)
    torch.testing.assert_close(state["transformer.wte.weight"], by_peft["lm_head.weight"])
    (tied := gpt2()).load_state_dict(by_peft)
    assert not torch.allclose(tied(TOKENS).logits, wearing(TOKENS).logits, atol=1e-3)
    ckptcompat.migrate("base", "filled.pth", model=base)  # As the hint advises.
    assert_computes_alike(merge("filled.pth")[0], gpt2(tie_word_embeddings=False), wearing)


def test_without_an_output_layer_nothing_is_known_to_be_lost():
    (base := gpt2().transformer).save_pretrained("base")
    trained(base, ["wte"])
    report = merge("base")[1]
    assert (notes(report, "lossy"), notes(report, "assumed")) == (set(), {"wte.weight"})


def test_a_larger_vocabulary_comes_with_the_adapter():
    (base := tied_llama()).save_pretrained("base")
    base.resize_token_embeddings(25, mean_resizing=False)
    trained(base, ["q_proj"], saving={"save_embedding_layers": True})
    for model in (None, base):
        state, report = merge("base", model=model)
        assert_equal(state, merged_by_peft(base))
        assert "model.embed_tokens.weight" in notes(report, "assumed")
        assert not notes(report, "lossy")


def test_one_flag_for_layers_of_both_layouts():
    base = gpt2(tie_word_embeddings=False)
    trained(base, ["attn.c_proj", "lm_head"])  # The last layer sets fan_in_fan_out to false.
    for model in (None, base):
        state, report = merge(base.state_dict(), model=model)
        assert_equal(state, merged_by_peft(base))
        assert len(notes(report, "assumed")) == (0 if model else 2)


def test_prefixes_that_only_one_side_has():
    trained(base := gpt2(), ["c_attn"])
    expected, inner = merged_by_peft(base), base.transformer.state_dict()
    state, report = merge(inner)
    assert_equal(state, {key: expected[f"transformer.{key}"] for key in inner})
    assert notes(report, "assumed")
    state, report = merge(inner, model=base)
    assert_equal(state, expected)
    assert not notes(report, "assumed")
    assert_equal(merge({f"module.{key}": value for key, value in base.state_dict().items()})[0], expected)


def test_a_new_head_on_a_bare_base():
    trained(base := bert(), ["value"], task_type="SEQ_CLS")
    for model in (None, base):
        state, report = merge(base.bert.state_dict(), model=model)
        assert_equal(state, merged_by_peft(base))
        assert "classifier.weight" in notes(report, "assumed")


def test_old_names_need_the_model_or_a_rename():
    trained(base := bert(), ["value"], task_type="SEQ_CLS", bias="all")
    old = {
        key.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): value
        for key, value in base.state_dict().items()
    }
    assert_equal(merge(old, model=base)[0], merged_by_peft(base))
    renamed = {key.replace("encoder.", "stack."): value for key, value in base.state_dict().items()}
    with pytest.raises(IncompatibleError, match="has no tensor for"):
        merge(renamed)
    assert_equal(merge(renamed, rename={"bert.stack": "bert.encoder"})[0], merged_by_peft(base))


@pytest.mark.parametrize(
    "options",
    [{"init_lora_weights": "pissa"}, {"init_lora_weights": "olora"}, {"trainable_token_indices": [1]}],
)
def test_what_else_peft_saves_is_refused_by_name(options):
    trained(base := llama(), ["q_proj"], **options)
    with pytest.raises(IncompatibleError) as raised:
        merge(base.state_dict())
    assert [(f.kind, f.names) for f in raised.value.findings] == [("adapter-option", (*options,))]


@pytest.mark.slow
def test_the_merged_file_is_verified():
    trained(base := tiny(), ["up"], modules_to_save=["gate"])
    options = {"model": f"{FOLDER / 'models.py'}:tiny", "verify": True, "inputs": ["4x3:int64:0..10"]}
    report = ckptcompat.migrate(base.state_dict(), "out.safetensors", adapter="adapter", **options)
    assert report.verification.exit_code == 0
    key = "blocks.1.up.weight"
    torch.testing.assert_close(load_file("out.safetensors")[key], merged_by_peft(base)[key])

"""Models of transformers, timm, diffusers and PEFT. The judge is each library's own loader."""

import copy
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import ckptcompat
from ckptcompat import IncompatibleError
from ckptcompat.core.owners import How
from ckptcompat.models.libraries.tracing import traced
from ckptcompat.tensors.bridge import BorrowedTensor
from ckptcompat.tensors.lazy import values

from tests.support.helpers import grades, quietly

pytestmark = pytest.mark.slow

TEXT = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
TEXT |= {"num_hidden_layers": 2}
IMAGE = TEXT | {"image_size": 8, "patch_size": 4}
EXPERTS = TEXT | {"num_key_value_heads": 2, "num_local_experts": 11, "num_hidden_layers": 1}
ASKED = "library/transformers"


def scrambled(model):
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.2)
    return model


def build(name, **config):
    import transformers

    kind = getattr(transformers, name)
    return scrambled(kind(kind.config_class(**config)))


def pretrained(name, **config):
    """What `from_pretrained` makes of a folder in the old layout, and that folder's state dict."""
    model = build(name, **config)
    model.save_pretrained("saved")
    return type(model).from_pretrained("saved"), load_file("saved/model.safetensors")


def fresh(model):
    return scrambled(copy.deepcopy(model))


def assert_same(ours, theirs):
    ours, theirs = (x.state_dict() if isinstance(x, nn.Module) else x for x in (ours, theirs))
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=0)


def renamed(state, *pairs):
    for old, new in pairs:
        state = {re.sub(old, new, key): value for key, value in state.items()}
    return state


def keys_of(report, grade):
    return {key for change in report.changes if change.grade == grade for key in change.keys}


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("ViTForImageClassification", IMAGE),
        ("MixtralForCausalLM", EXPERTS),
        ("Dinov2Model", IMAGE | {"use_swiglu_ffn": True}),
        ("GPTNeoXForCausalLM", TEXT),
    ],
    ids=["renamed", "stacked", "split", "head"],
)
def test_every_call_gives_what_from_pretrained_gives(name, config):
    theirs, old = pretrained(name, **config)
    for source in ("saved", old):
        report = ckptcompat.load_state_dict(model := fresh(theirs), source)
        assert grades(report) == {(ASKED, "exact")}
        assert_same(model, theirs)
    assert_same(ckptcompat.load("saved", model=fresh(theirs)), theirs)
    assert_same(ckptcompat.migrate_state_dict(old, model=fresh(theirs)), theirs)
    ckptcompat.migrate("saved", "new.safetensors", model=fresh(theirs))
    assert_same(load_file("new.safetensors"), theirs)
    assert not ckptcompat.load_state_dict(fresh(theirs), "new.safetensors").changes
    with pytest.raises(IncompatibleError):
        ckptcompat.load_state_dict(fresh(theirs), "saved", skip_rules=[ASKED])


def test_a_rename_copies_nothing():
    theirs, old = pretrained("ViTModel", **IMAGE)
    new = ckptcompat.migrate_state_dict(old, model=theirs)
    assert set(map(id, new.values())) == set(map(id, old.values()))


@pytest.mark.parametrize("prefix", ["", "module.", "net.", "body."])
@pytest.mark.parametrize("place", ["subclass", "parallel", "child", "compiled layer", "compiled body"])
def test_the_model_is_found_wherever_it_is(place, prefix):
    theirs, old = pretrained("ViTForImageClassification", **IMAGE)
    model = inner = fresh(theirs)
    if place == "subclass":
        model = inner = type("Mine", (type(theirs),), {"__module__": __name__})(theirs.config)
    elif place == "parallel":
        model = nn.DataParallel(inner)
    elif place == "child":
        model = nn.ModuleDict({"body": inner})
        prefix = "net.body." if prefix == "net." else prefix
    elif place == "compiled body":
        inner.vit = torch.compile(inner.vit, backend="eager")
    else:
        inner.vit.layers[0] = torch.compile(inner.vit.layers[0], backend="eager")
    quietly(ckptcompat.load_state_dict, model, renamed(old, ("^", prefix)))
    assert all(map(torch.equal, inner.parameters(), theirs.parameters()))


def test_the_base_models_prefix_goes_with_the_renames():
    theirs, _ = pretrained("ViTForImageClassification", **IMAGE)
    base = type(theirs.vit)(theirs.config, add_pooling_layer=False)
    with pytest.raises(IncompatibleError) as caught:
        ckptcompat.load_state_dict(base, "saved")
    assert [set(x.names) for x in caught.value.findings] == [{"classifier.weight", "classifier.bias"}]
    quietly(ckptcompat.load_state_dict, base, "saved", drop=["classifier"])
    assert_same(base, theirs.vit)


def test_a_base_model_is_stacked_into_one_with_a_head():
    theirs, _ = pretrained("MixtralModel", **EXPERTS)
    model = build("MixtralForCausalLM", **EXPERTS)
    quietly(ckptcompat.load_state_dict, model, "saved", allow_missing=["lm_head"])
    assert_same(model.model, theirs)


def test_ignored_keys_are_named():
    theirs = build("LlamaForCausalLM", **TEXT)
    extra = {f"model.layers.{i}.self_attn.rotary_emb.inv_freq": torch.rand(2) for i in range(2)}
    report = quietly(ckptcompat.load_state_dict, model := fresh(theirs), theirs.state_dict() | extra)
    assert keys_of(report, "lossy") == set(extra)
    assert_same(model, theirs)


def test_a_key_that_may_be_missing_is_named_unless_it_is_only_misnamed():
    model = build("LlamaForCausalLM", **TEXT)
    model._keys_to_ignore_on_load_missing = {"lm_head"}
    state = dict(model.state_dict())
    head = state.pop("lm_head.weight")
    report = quietly(ckptcompat.load_state_dict, model, state)
    assert keys_of(report, "assumed") == set(report.missing_keys) == {"lm_head.weight"}
    with pytest.raises(IncompatibleError) as caught:
        ckptcompat.load_state_dict(model, state | {"output.weight": head})
    assert "missing-keys" in [finding.kind for finding in caught.value.findings]


def test_a_loose_pattern_does_not_drop_a_key_that_has_a_home():
    model = build("LlamaForCausalLM", **TEXT)
    model._keys_to_ignore_on_load_unexpected = {"output"}
    state = renamed(model.state_dict(), ("lm_head", "output"))
    report = quietly(ckptcompat.load_state_dict, model, state, strict=False)
    assert report.unexpected_keys == ["output.weight"]


def test_a_tie_that_only_the_library_knows():
    theirs, _ = pretrained("LlamaForCausalLM", **TEXT, tie_word_embeddings=True)
    model = fresh(theirs)
    model.lm_head.weight = nn.Parameter(torch.zeros(20, 8))
    quietly(ckptcompat.load_state_dict, model, "saved")
    assert_same(model, theirs)


@pytest.mark.parametrize("fault", ["absent", "shape", "twice", "float8"])
def test_experts_that_do_not_go_together_are_refused(fault):
    theirs, old = pretrained("MixtralForCausalLM", **EXPERTS)
    key = "model.layers.0.block_sparse_moe.experts.3.w2.weight"
    if fault == "absent":
        del old[key]
    elif fault == "twice":
        old["model.layers.0.mlp.experts.down_proj"] = torch.zeros(11, 8, 12)
    else:
        old[key] = old[key][:1] if fault == "shape" else old[key].to(torch.float8_e4m3fn)
    with pytest.raises(IncompatibleError):
        ckptcompat.load_state_dict(theirs, old)


def test_float8_experts_are_stacked_after_the_proposed_dequantization():
    theirs, old = pretrained("MixtralForCausalLM", **EXPERTS)
    small = {key: (4 * value).to(torch.float8_e4m3fn) for key, value in old.items() if ".experts." in key}
    quantized = old | small | {f"{key}_scale": torch.tensor(0.25) for key in small}
    save_file(old | {key: value.float() / 4 for key, value in small.items()}, "saved/model.safetensors")
    with pytest.raises(IncompatibleError) as caught:
        ckptcompat.load_state_dict(theirs, quantized)
    assert "drop" not in caught.value.next_step
    Path("proposal.toml").write_text(caught.value.proposal)
    quietly(ckptcompat.load_state_dict, model := fresh(theirs), quantized, rules=["proposal.toml"])
    assert_same(model, type(theirs).from_pretrained("saved"))


def test_experts_are_stacked_only_with_their_own_numbers():
    theirs, old = pretrained("MixtralForCausalLM", **EXPERTS)
    with pytest.raises(IncompatibleError):
        ckptcompat.load_state_dict(theirs, renamed(old, (r"experts\.3\.w1", "experts.11.w1")))


def test_a_version_that_cannot_be_asked_is_reported(monkeypatch):
    theirs, old = pretrained("ViTModel", **IMAGE)
    monkeypatch.setitem(sys.modules, "transformers.conversion_mapping", None)
    report = quietly(ckptcompat.load_state_dict, fresh(theirs), old, strict=False)
    assert grades(report) == {(ASKED, "undecided"), ("fit/left-out", "undecided")}
    assert len(report.changes) == 2
    assert not ckptcompat.load_state_dict(fresh(theirs), theirs.state_dict()).changes


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize(
    ("name", "config"),
    [("MixtralForCausalLM", EXPERTS), ("Dinov2Model", IMAGE | {"use_swiglu_ffn": True})],
    ids=["stacked", "split"],
)
def test_moments_follow(name, config, is_named):
    """Each moment is a multiple of its parameter, so it must be that after the conversion too."""
    from transformers.core_model_loading import dot_natural_key

    theirs, old = pretrained(name, **config)
    old = {key: old[key] for key in sorted(old, key=dot_natural_key, reverse=True)}
    saved = torch.optim.Adam(old.values()).state_dict()
    saved["state"] = {
        index: {"step": torch.tensor(3.0), "exp_avg": 2 * value, "exp_avg_sq": value**2}
        for index, value in enumerate(old.values())
    }
    if is_named:
        saved["param_groups"][0]["param_names"] = list(old)
    torch.save({"model": old, "optimizer": saved}, "old.pth")
    model = fresh(theirs)
    optimizer = torch.optim.Adam(model.parameters())
    quietly(ckptcompat.load_state_dict, model, "old.pth", optimizer=optimizer)
    assert_same(model, theirs)
    assert all(optimizer.state[p]["exp_avg"].equal(2 * p) for p in model.parameters())


@pytest.mark.parametrize("is_sorted", [False, True])
def test_moments_of_unknown_layout_are_not_reordered(is_sorted, monkeypatch):
    """Beside a file of `save_pretrained`, they may be in either layout, and these two have one shape."""
    from transformers import conversion_mapping
    from transformers.core_model_loading import Transpose, WeightConverter

    table = [WeightConverter("dense_t.weight", "dense.weight", [Transpose()])]
    monkeypatch.setattr(conversion_mapping, "get_model_conversion_mapping", lambda _: table)
    model = build("ViTModel", **IMAGE)
    old = renamed(fresh(model).state_dict(), ("dense.weight", "dense_t.weight"))
    saved = torch.optim.Adam(old.items()).state_dict()
    for index, value in enumerate(old.values()):
        saved["state"][index] = {"step": torch.tensor(3.0), "exp_avg": 2 * value, "exp_avg_sq": value**2}
    source = {"model": dict(sorted(old.items())) if is_sorted else old, "optimizer": saved}
    optimizer, weight = torch.optim.Adam(model.named_parameters()), model.pooler.dense.weight
    report = quietly(ckptcompat.load_state_dict, model, source, optimizer=optimizer)
    assert weight.equal(old["pooler.dense_t.weight"].T)
    assert (("optimizer/reset", "lossy") in grades(report)) == is_sorted
    assert not optimizer.state[weight] if is_sorted else optimizer.state[weight]["exp_avg"].equal(2 * weight)


def test_unnamed_moments_beside_a_sorted_file_are_flagged_since_layers_may_have_moved():
    theirs, old = pretrained("ViTModel", **IMAGE)
    model = fresh(theirs)
    optimizer = torch.optim.Adam(p for key, p in model.named_parameters() if key.endswith("bias"))
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    with pytest.warns(ckptcompat.MigrationWarning, match="optimizer/order"):
        ckptcompat.load_state_dict(model, {"model": old, "adam": optimizer.state_dict()}, optimizer=optimizer)


def test_stacked_experts_get_the_largest_step_count():
    theirs, old = pretrained("MixtralForCausalLM", **EXPERTS)
    saved = torch.optim.Adam(old.items()).state_dict()
    for index, (key, value) in enumerate(old.items()):
        step = torch.tensor(1.0 if ".experts.0." in key else 9.0)
        saved["state"][index] = {"step": step, "exp_avg": value, "exp_avg_sq": value**2}
    optimizer = torch.optim.Adam((model := fresh(theirs)).named_parameters())
    quietly(ckptcompat.load_state_dict, model, {"model": old, "adam": saved}, optimizer=optimizer)
    assert {state["step"].item() for state in optimizer.state.values()} == {9}


def test_a_model_with_a_child_called_model_fits_as_a_parents_model():
    theirs, _ = pretrained("MixtralForCausalLM", **EXPERTS)
    quietly(ckptcompat.load_state_dict, parent := nn.ModuleDict({"model": fresh(theirs)}), "saved")
    assert_same(parent.model, theirs)


def test_the_advice_for_a_head_that_was_trained_untied_gives_what_from_pretrained_gives():
    model = build("T5ForConditionalGeneration", vocab_size=20, d_model=8, d_ff=8, num_layers=1)
    model.save_pretrained("saved")
    state = load_file("saved/model.safetensors") | {"lm_head.weight": torch.randn(20, 8)}
    save_file(state, "saved/model.safetensors")
    with pytest.raises(IncompatibleError) as caught:
        ckptcompat.load_state_dict(model, "saved")
    exec(caught.value.next_step.split("`")[1], {"model": model, "torch": torch})
    ckptcompat.load_state_dict(model, "saved")
    assert_same(model, type(model).from_pretrained("saved"))


def test_an_average_is_converted_too():
    theirs, old = pretrained("ViTModel", **IMAGE)
    source = {"model": old, "ema": {key: 2 * value for key, value in old.items()}}
    new = ckptcompat.load(source, model=theirs, select="model")
    assert_same(new["ema"], {key: 2 * value for key, value in theirs.state_dict().items()})


def test_verification_asks_too_and_heeds_skip_rules():
    pretrained("ViTModel", **IMAGE)
    Path("net.py").write_text(
        f"import transformers as t\ndef net(): return t.ViTModel(t.ViTConfig(**{IMAGE}))"
    )
    options = {"model": "net.py:net", "verify": True, "inputs": ["2x3x8x8"]}
    assert ckptcompat.migrate("saved", "new.pth", skip_rules=["library/timm"], **options).verification


@pytest.mark.parametrize(
    ("conversion", "how", "sources"),
    [
        (lambda a, b: a.flatten(), How.KEPT, "a"),
        (lambda a, b: a.T.contiguous()[1:], How.REARRANGED, "a"),
        (lambda a, b: torch.cat([b, a.flip(0)]), How.REARRANGED, "ab"),
        (lambda a, b: a + torch.ones(4), How.COMPUTED, "a"),
        (lambda a, b: (a[0].copy_(b[1]), a)[1], How.COMPUTED, "ab"),
        (lambda a, b: torch.zeros(3, 4).copy_(b), How.COMPUTED, "b"),
        (lambda a, b: a if b.sum().item() > 100 else b, How.KEPT, "b"),
        (lambda a, b: a.new_empty(3, 4) if a.is_meta else 2 * a, How.COMPUTED, "a"),
        (lambda a, b: torch.zeros(2), How.COMPUTED, ""),
    ],
)
def test_a_trace_repeats_the_conversion_and_leaves_its_input(conversion, how, sources):
    state = {"a": torch.rand(3, 4), "b": torch.rand(4, 3).T}
    before = copy.deepcopy(state)
    tensors = {key: BorrowedTensor.of(value) for key, value in state.items()}
    made = traced(lambda given: {"c": conversion(**given)}, tensors)["c"]
    assert (made.how, "".join(sorted(made.sources))) == (how, sources)
    assert values(made.value).equal(conversion(**copy.deepcopy(before)))
    assert_same(state, before)


def test_diffusers_deprecated_attention():
    from diffusers import AutoencoderKL

    model = scrambled(AutoencoderKL(block_out_channels=(4,), norm_num_groups=2))
    model.save_pretrained("saved")
    pairs = ("to_q", "query"), ("to_k", "key"), ("to_v", "value"), ("to_out.0", "proj_attn")
    save_file(renamed(model.state_dict(), *pairs), "saved/diffusion_pytorch_model.safetensors")
    report = ckptcompat.load_state_dict(scrambled(model), "saved/diffusion_pytorch_model.safetensors")
    assert grades(report) == {("library/diffusers", "exact")}
    assert_same(model, AutoencoderKL.from_pretrained("saved"))


@pytest.mark.parametrize("prefix", ["", "first_stage_model."])
def test_diffusers_single_file(prefix):
    from diffusers import AutoencoderKL

    model = scrambled(AutoencoderKL(block_out_channels=(4,), norm_num_groups=2))
    model.save_config("config")
    pairs = (r"mid_block.resnets.0", "mid.block_1"), (r"mid_block.resnets.1", "mid.block_2")
    pairs += ("mid_block.attentions.0", "mid.attn_1"), (r"_blocks.0.resnets", ".0.block"), ("^", prefix)
    pairs += ("to_out.0", "proj_out"), ("to_", ""), ("group_norm", "norm"), ("conv_norm_out", "norm_out")
    old = renamed(model.state_dict(), *pairs)
    old = {key: x[..., None, None] if x.ndim == 2 else x for key, x in old.items()}
    save_file(old, "vae.safetensors")
    report = ckptcompat.load_state_dict(ours := fresh(model), "vae.safetensors")
    assert grades(report) == {("library/diffusers", "exact")}
    assert_same(ours, AutoencoderKL.from_single_file("vae.safetensors", config="config"))
    assert_same(ours, model)


@pytest.mark.parametrize("method", ["lora", "dora", "prompt"])
def test_a_peft_adapter_goes_under_the_models_name_for_it(method):
    import peft

    if method == "prompt":
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    else:
        layers = {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}
        config = peft.LoraConfig(r=2, use_dora=method == "dora", **layers)
    model = peft.get_peft_model(build("LlamaForCausalLM", **TEXT), config, adapter_name="mine")
    fresh(model).save_pretrained("saved")
    theirs, file = copy.deepcopy(model), "saved/mine/adapter_model.safetensors"
    peft.set_peft_model_state_dict(theirs, load_file(file), "mine")
    report = quietly(ckptcompat.load_state_dict, model, file)
    assert grades(report) == {("library/peft", "exact"), ("library/peft", "assumed")}
    assert keys_of(report, "assumed") == {key for key in model.state_dict() if ".mine" not in key}
    assert_same(model, theirs)


@pytest.fixture
def adapted():
    """A ViT with an adapter, and another such adapter as PEFT saves it."""
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["classifier"])
    model = peft.get_peft_model(build("ViTForImageClassification", **IMAGE), config)
    return model, peft.get_peft_model_state_dict(fresh(model))


OLD_VIT = ("layers", "encoder.layer"), ("q_proj", "attention.query")


def test_an_adapter_follows_the_layers_that_transformers_renamed(adapted):
    import peft

    model, adapter = adapted
    quietly(ckptcompat.load_state_dict, model, renamed(adapter, *OLD_VIT))
    assert_same(peft.get_peft_model_state_dict(model), adapter)


def test_a_whole_adapted_model_is_renamed_by_transformers(adapted):
    theirs = scrambled(adapted[0])
    ckptcompat.load_state_dict(model := fresh(theirs), renamed(theirs.state_dict(), *OLD_VIT))
    assert_same(model, theirs)


def test_an_adapter_must_be_whole(adapted):
    model, adapter = adapted
    del adapter["base_model.model.vit.layers.1.attention.q_proj.lora_B.weight"]
    with pytest.raises(IncompatibleError, match="lacks 1 key"):
        ckptcompat.load_state_dict(model, adapter)


def test_a_migrated_adapter_loads_but_a_model_with_a_gap_does_not(adapted):
    model, adapter = adapted
    theirs = copy.deepcopy(model)
    quietly(ckptcompat.load_state_dict, theirs, adapter)
    quietly(ckptcompat.load_state_dict, model, quietly(ckptcompat.migrate_state_dict, adapter, model=model))
    assert_same(model, theirs)
    with pytest.raises(IncompatibleError, match="lacks 1 key"):
        ckptcompat.load_state_dict(model, dict(list(theirs.state_dict().items())[1:]))


def test_an_adapter_is_no_rival_to_the_whole_model(adapted):
    theirs, adapter = adapted
    ckptcompat.load_state_dict(model := fresh(theirs), {"lora": adapter, "model": theirs.state_dict()})
    assert_same(model, theirs)


@pytest.fixture
def timm_like(monkeypatch):
    """A model and a module that look like timm's, for where timm cannot be installed."""
    home = ModuleType("timm.models.toy")
    for name in ("timm", "timm.models", home.__name__):
        monkeypatch.setitem(sys.modules, name, home)
    return home, type("Toy", (nn.Linear,), {"__module__": home.__name__, "forward_features": None})(
        4, 4, False
    )


@pytest.mark.parametrize(
    ("rows", "change", "grade"),
    [
        (4, lambda x: x.T, "exact"),
        (5, lambda x: x[1:], "lossy"),
        (2, lambda x: x.repeat(2, 1), "lossy"),
        (4, lambda x: x[[0, 0, 1, 2]], "lossy"),
        (4, lambda x: torch.cat([x[:2], x[:2]]), "lossy"),
        (4, lambda x: x[[1, 0, 3, 2]], "exact"),
        (4, lambda x: x / 2, "lossy"),
    ],
)
def test_a_filter_is_exact_only_if_it_keeps_each_value_once(timm_like, rows, change, grade):
    (home, model), old = timm_like, torch.rand(rows, 4)
    home.checkpoint_filter_fn = lambda state, _: {"weight": change(state["kernel"])}
    assert grades(quietly(ckptcompat.load_state_dict, model, {"kernel": old})) == {("library/timm", grade)}
    assert model.weight.equal(change(old))


@pytest.fixture
def timm():
    return pytest.importorskip("timm", reason="needs timm")


def test_timm_first_convnext_layout(timm):
    theirs = scrambled(timm.models.ConvNeXt(depths=(1, 1, 1, 1), dims=(4, 4, 8, 8), num_classes=3))
    pairs = (r"^stem", "downsample_layers.0"), (r"stages.(\d).downsample", r"downsample_layers.\1")
    pairs += (".blocks", ""), ("conv_dw", "dwconv"), ("mlp.fc", "pwconv"), ("head.norm", "norm"), (".fc", "")
    report = ckptcompat.load_state_dict(model := fresh(theirs), renamed(theirs.state_dict(), *pairs))
    assert grades(report) == {("library/timm", "exact")}
    assert_same(model, theirs)


@pytest.mark.parametrize(
    "name", ["vit_tiny_patch16_224", "deit3_small_patch16_224", "vit_base_patch16_siglip_224"]
)
def test_timm_resamples_aloud_and_those_moments_start_empty(timm, name):
    small = {"embed_dim": 12, "depth": 1, "num_heads": 2}
    old = scrambled(timm.create_model(name, img_size=32, **small))
    optimizer = torch.optim.Adam(old.parameters(), lr=0)
    old(torch.rand(1, 3, 32, 32)).sum().backward()
    optimizer.step()
    weights = renamed(old.state_dict(), (r"ls(\d).gamma", r"gamma_\1"))
    torch.save({"state_dict": weights, "optimizer": optimizer.state_dict()}, "old.pth")
    overlay = {"file": "old.pth", "custom_load": False, "input_size": (3, 32, 32)}
    theirs = timm.create_model(name, True, pretrained_cfg_overlay=overlay, img_size=48, **small)
    model = fresh(theirs)
    resumed = torch.optim.Adam(model.parameters())
    report = quietly(ckptcompat.load_state_dict, model, "old.pth", optimizer=resumed)
    assert_same(model, theirs)
    assert {("library/timm", "lossy"), ("optimizer/reset", "lossy")} <= grades(report)
    assert keys_of(report, "lossy") == {"pos_embed"}
    assert [key for key, p in model.named_parameters() if not resumed.state[p]] == ["pos_embed"]


def test_timm_first_swin_layout(timm):
    theirs = timm.models.SwinTransformer(16, 2, embed_dim=4, depths=(1, 1), num_heads=(1, 1), window_size=2)
    old = renamed(scrambled(theirs).state_dict(), ("1.downsample", "0.downsample"), ("head.fc", "head"))
    old["layers.0.blocks.0.attn_mask"] = torch.zeros(4, 4)
    report = quietly(ckptcompat.load_state_dict, model := fresh(theirs), old)
    assert keys_of(report, "lossy") == {"layers.0.blocks.0.attn_mask"}
    assert_same(model, timm.models.swin_transformer.checkpoint_filter_fn(old, model))
    # Without its head, the filter would take a file of today for an old one.
    headless = {key: value for key, value in theirs.state_dict().items() if "head" not in key}
    assert not quietly(ckptcompat.load_state_dict, model, headless, strict=False).changes


def test_timm_does_not_pair_a_sorted_file_by_order(timm):
    def by_order(state, model):
        return dict(zip(model.state_dict(), state.values(), strict=True))

    model = timm.models.ConvNeXt(depths=(1, 1, 1, 1), dims=(4, 4, 4, 4))
    old = renamed(fresh(model).state_dict(), ("^(.*)$", r"x\1"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timm.models.convnext, "checkpoint_filter_fn", by_order)
        assert grades(quietly(ckptcompat.load_state_dict, model, old)) == {("library/timm", "assumed")}
        with pytest.raises(IncompatibleError):
            ckptcompat.load_state_dict(model, dict(sorted(old.items())), strict=False)

"""`load_model` from a config. The library's own loader is the judge."""

import io
import json
import random
import socket
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import ckptcompat
from ckptcompat import IncompatibleError, MigrationWarning, UnreadableError, UsageError
from ckptcompat.models.sources.blueprint import Saved
from ckptcompat.models.sources.builder import Builder
from ckptcompat.models.sources.configs.reading import imports_for
from ckptcompat.verification.arguments import outputs_in
from ckptcompat.verification.portable import libraries as portable
from ckptcompat.verification.reference import record_job

transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 12}
TEXT = SMALL | {"vocab_size": 30}
VISION = SMALL | {"image_size": 8, "patch_size": 4}
T5 = {"d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 1, "num_heads": 2, "vocab_size": 30}
SPEECH = TEXT | {"conv_dim": (4,), "conv_stride": (400,), "conv_kernel": (16,)}
SPEECH |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
IDS = {"input_ids": torch.tensor([[3, 7, 11, 2]])}
PIXELS = {"pixel_values": torch.linspace(-1, 1, 192).view(1, 3, 8, 8)}


@pytest.fixture(autouse=True)
def alone(tmp_path, monkeypatch):
    """In a folder of its own, and failing on any use of the network."""
    monkeypatch.chdir(tmp_path)
    attempts = []

    def refuse(*arguments, **_):
        attempts.append(arguments)
        raise OSError("no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert not attempts


def saved(name="BertModel", settings=TEXT, folder="model", **options):
    kind = getattr(transformers, name)
    kind(kind.config_class(**settings)).save_pretrained(folder, **options)
    return kind


def edit(file="model/config.json", without=(), **values):
    old = json.loads(Path(file).read_text())
    Path(file).write_text(json.dumps({key: old[key] for key in old if key not in without} | values))


def rewrite(change, file="model/model.safetensors"):
    save_file(change({k: v.clone() for k, v in load_file(file).items()}), file, {"format": "pt"})


def remove(part):
    rewrite(lambda state: {key: value for key, value in state.items() if part not in key})


def quietly(source="model", **options):
    with warnings.catch_warnings(action="ignore", category=MigrationWarning):
        return ckptcompat.load_model(source, **options)


def assert_same(model, expected, inputs, but=()):
    state, wanted = model.state_dict(), expected.state_dict()
    assert (type(model), list(state), model.training) == (type(expected), list(wanted), False)
    for key in state:
        if not any(part in key for part in but):
            torch.testing.assert_close(state[key], wanted[key], rtol=0, atol=0)
    with torch.no_grad():
        torch.testing.assert_close(
            outputs_in(model(**inputs)), outputs_in(expected(**inputs)), rtol=0, atol=0
        )


@pytest.mark.parametrize(
    ("name", "settings", "inputs"),
    [
        ("BertForTokenClassification", TEXT | {"num_labels": 5, "layer_norm_eps": 0.1}, IDS),
        ("LlamaForCausalLM", TEXT | {"tie_word_embeddings": True}, IDS),
        ("T5ForConditionalGeneration", T5, IDS | {"decoder_input_ids": IDS["input_ids"]}),
        ("CLIPModel", {"text_config": TEXT, "vision_config": VISION}, IDS | PIXELS),
    ],
)
@pytest.mark.parametrize("dtype", [None, "float16"])
def test_a_model_of_transformers_is_the_librarys(name, settings, inputs, dtype):
    kind = saved(name, settings)
    if dtype:
        kind.from_pretrained("model", dtype=dtype).save_pretrained("model")
    assert_same(quietly(), kind.from_pretrained("model"), inputs)


def test_the_source_may_be_a_file_an_index_a_snapshot_or_a_trainers_folder():
    expected = saved(max_shard_size="5KB", folder="shards").from_pretrained("shards")
    expected.save_pretrained("model")
    snapshot, blobs = Path("models--a--b/snapshots/0"), Path("models--a--b/blobs")
    snapshot.mkdir(parents=True), blobs.mkdir()
    for number, file in enumerate(Path("model").iterdir()):
        (blobs / str(number)).write_bytes(file.read_bytes())
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    torch.save(torch.optim.Adam(expected.parameters()).state_dict(), "model/optimizer.pt")
    Path("model/trainer_state.json").write_text("{}")
    files = "model/model.safetensors", "shards/model.safetensors.index.json", snapshot / "model.safetensors"
    for source in ("model", "shards", snapshot, *files):
        assert_same(ckptcompat.load_model(source), expected, IDS)


def test_without_a_saved_dtype_the_weights_decide_and_the_caller_may_override():
    kind = saved()
    rewrite(lambda state: {key: value.bfloat16() for key, value in state.items()})
    edit(without=["dtype"])
    assert_same(ckptcompat.load_model("model"), kind.from_pretrained("model"), IDS)
    arguments = {"dtype": "float32", "layer_norm_eps": 0.5, "attn_implementation": "eager"}
    model = ckptcompat.load_model("model", model_args=arguments)
    assert_same(model, kind.from_pretrained("model", **arguments), IDS)
    with pytest.raises(UsageError, match=r"(?s)layer_norm_ep,.*layer_norm_eps"):
        ckptcompat.load_model("model", model_args={"layer_norm_ep": 1})


def test_a_head_that_was_trained_apart_is_not_tied():
    kind = saved("T5ForConditionalGeneration", T5)
    rewrite(lambda state: state | {"lm_head.weight": torch.randn(30, 8)})
    inputs = IDS | {"decoder_input_ids": IDS["input_ids"]}
    assert_same(model := quietly(), kind.from_pretrained("model"), inputs)
    assert torch.equal(model.lm_head.weight, load_file("model/model.safetensors")["lm_head.weight"])


def test_the_settings_of_generate_come_along():
    kind = saved("LlamaForCausalLM")
    edit("model/generation_config.json", max_length=9, num_beams=3)
    assert quietly().generation_config == kind.from_pretrained("model").generation_config
    Path("model/generation_config.json").unlink()
    edit(max_length=11)
    assert (
        quietly().generation_config.max_length == kind.from_pretrained("model").generation_config.max_length
    )


@pytest.mark.parametrize(
    ("name", "settings", "written"),
    [
        ("BertModel", TEXT, None),
        ("BertForPreTraining", TEXT, None),
        ("LlamaForCausalLM", TEXT | {"tie_word_embeddings": True}, None),
        ("LlamaForCausalLM", TEXT, ["LLaMAForCausalLM"]),
        ("LlamaForCausalLM", TEXT, ["FSDPLlamaForCausalLM"]),
        ("T5ForConditionalGeneration", T5, ["T5WithLMHeadModel"]),
    ],
)
def test_a_class_that_is_unnamed_or_has_an_old_name_is_found(name, settings, written):
    kind = saved(name, settings)
    edit(architectures=written)
    assert type(quietly()) is kind


def test_of_several_classes_that_fit_the_caller_chooses():
    kind = saved("BertForSequenceClassification", TEXT | {"num_labels": 1})
    edit(architectures=None)
    with pytest.raises(UsageError, match=r"(?s)fit several.*BertForMultipleChoice"):
        ckptcompat.load_model("model")
    assert type(ckptcompat.load_model("model", model_args={"architectures": kind.__name__})) is kind


def test_another_heads_keys_are_left_out_but_another_block_is_refused():
    saved("BertForPreTraining")
    edit(architectures=["BertForMaskedLM"])
    with pytest.warns(MigrationWarning, match=r"lossy.*pooler"):
        model = ckptcompat.load_model("model")
    assert_same(model, transformers.BertForMaskedLM.from_pretrained("model"), IDS)
    with pytest.raises(IncompatibleError, match="pooler"):  # Now the model is the caller's own.
        ckptcompat.load_state_dict(model, "model")
    edit(num_hidden_layers=1)
    with pytest.raises(IncompatibleError, match=r"layer\.1"):
        quietly()


def test_a_missing_key_that_the_eval_output_ignores_is_a_warning():
    kind = saved("Wav2Vec2ForCTC", SPEECH)
    remove("masked_spec_embed")
    with pytest.warns(MigrationWarning, match="model/idle-key.*masked_spec_embed"):
        model = ckptcompat.load_model("model")
    assert_same(model, kind.from_pretrained("model"), {"input_values": torch.randn(1, 4000)}, ["masked_spec"])
    assert model.wav2vec2.masked_spec_embed.isfinite().all()


@pytest.mark.parametrize(
    ("name", "settings", "part"),
    [
        ("BertModel", TEXT, "pooler"),
        ("BertForSequenceClassification", TEXT, "classifier.bias"),
        ("ViTModel", VISION, "cls_token"),
        ("BertLMHeadModel", TEXT | {"is_decoder": True, "add_cross_attention": True}, "crossattention"),
    ],
)
def test_a_missing_key_that_may_take_part_is_refused(name, settings, part):
    saved(name, settings)
    remove(part)
    with pytest.raises(IncompatibleError, match=part):
        quietly()
    assert all(x.isfinite().all() for x in quietly(allow_missing=["**"]).state_dict().values())


def test_the_callers_random_state_and_defaults_are_left_alone():
    saved("Wav2Vec2ForCTC", SPEECH)
    remove("masked_spec_embed")

    def draws(between):
        torch.manual_seed(5), random.seed(5), np.random.seed(5)
        between()
        return torch.rand(1).item(), random.random(), np.random.rand()

    assert draws(quietly) == draws(lambda: None)
    with torch.device("meta"), torch.inference_mode():
        weight = quietly().lm_head.weight
    assert (weight.device.type, weight.is_inference()) == ("cpu", False)


def test_select_the_rule_options_and_a_stream_work():
    state = saved().from_pretrained("model").state_dict()
    other = {key.replace("pooler", "pool"): value + 1 for key, value in state.items()}
    torch.save({"net": state, "ema": other}, "model/pytorch_model.bin")
    reports = []
    options = {"select": "ema", "rename": {"pool": "pooler"}, "on_report": reports.append}
    model = ckptcompat.load_model("model/pytorch_model.bin", **options)
    assert torch.equal(model.pooler.dense.bias, other["pool.dense.bias"])
    assert reports[0].selected == "ema"
    stream, layer = io.BytesIO(), nn.Linear(2, 3)
    torch.save(layer, stream)
    (later := io.BytesIO(b"abc" + stream.getvalue())).seek(3)
    assert torch.equal(quietly(later).weight, layer.weight)


def test_sentence_transformers_pooling_is_said_to_be_left_out():
    saved()
    Path("model/modules.json").write_text('[{"type": "os.system"}]')
    with pytest.warns(MigrationWarning, match="without the pooling"):
        ckptcompat.load_model("model")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"architectures": ["pipeline"]}, "lacks"),
        ({"architectures": ["Trainer"]}, "lacks"),
        ({"architectures": ["mine.Mine"]}, "lacks"),
        ({"architectures": [3]}, "name no class"),
        ({"architectures": None, "model_type": "mine"}, "model_type 'mine'"),
        ({"auto_map": {"AutoModel": "mine.Mine"}}, "own code"),
        ({"auto_map": {"AutoModel": "mine.Mine"}, "architectures": ["Mine"], "model_type": "x"}, "own code"),
        ({"hidden_act": "mine.act"}, "made transformers raise"),
        ({"dtype": "load"}, "dtype 'load'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"backbone": "someone/else"}, "place to fetch"),
        ({"vocab_size": 10**8}, "far larger"),
        ({"hidden_size": "wide"}, "made transformers raise"),
    ],
)
def test_a_config_chooses_no_code(values, message, monkeypatch):
    saved()
    edit(**values)
    Path("model/mine.py").write_text("open('ran', 'w')")
    monkeypatch.syspath_prepend("model")
    with pytest.raises(UsageError, match=message):
        ckptcompat.load_model("model")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"auto_map": {"AutoModel": "mine.BertModel"}}, "not the author's own"),
        ({"attn_implementation": "someone/kernel"}, "in place of the kernel"),
        ({"_attn_implementation": {"": "someone/kernel"}}, "in place of the kernel"),
    ],
)
def test_what_is_not_followed_is_named(values, message):
    expected = saved().from_pretrained("model")
    edit(**values)
    with pytest.warns(MigrationWarning, match=message):
        assert_same(ckptcompat.load_model("model"), expected, IDS)


def test_a_config_is_read_as_people_save_it_and_within_limits():
    kind, file = saved(), Path("model/config.json")
    text = file.read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        file.write_text(text, encoding)
        assert type(ckptcompat.load_model("model")) is kind
    for broken, message in ((text[:-9], "not valid JSON"), ("[" * 200 + "]" * 200, "nesting")):
        file.write_text(broken)
        with pytest.raises(UnreadableError, match=rf"config\.json: .*{message}"):
            ckptcompat.load_model("model")


def test_a_config_of_other_weights_or_of_no_library_does_not_mislead():
    state = saved().from_pretrained("model").state_dict()
    torch.save(nn.Linear(2, 2).state_dict(), "model/head.pt")
    with pytest.raises(UsageError, match="has other weights"):
        ckptcompat.load_model("model/head.pt")
    torch.save(state, "model/ema.pt")
    with pytest.warns(MigrationWarning, match="these weights as well"):
        ckptcompat.load_model("model/ema.pt")
    for values in ({"model_type": "cnn", "lr": 0.1}, {"architecture": "resnet18"}, [1]):
        Path("model/config.json").write_text(json.dumps(values))
        with pytest.raises(UsageError, match="does not say"):
            ckptcompat.load_model("model")


def test_a_missing_library_is_named(monkeypatch):
    saved()
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UsageError, match="pip install transformers"):
        ckptcompat.load_model("model")


def test_the_library_is_known_without_importing_it():
    saved()
    assert imports_for("model") == [("transformers", ("BertModel",))]
    code = f"import sys, {imports_for.__module__} as m; m.imports_for('model')\n"
    code += "assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def by_recipe():
    """The model as the recorder of another interpreter builds and loads it."""
    recipe = Builder("auto", None, Saved("model")).blueprint.recipe
    module, _, function = recipe.spec.partition(":")
    assert module == f"{record_job._PACKAGE}.libraries"
    model = getattr(portable, function)(**recipe.arguments)
    model.load_state_dict(load_file(next(Path("model").glob("*.safetensors"))))
    return model.eval()


def test_a_recipe_builds_the_same_model():
    saved("BertForPreTraining", TEXT | {"layer_norm_eps": 0.1})
    edit(architectures=["BertModel"])
    assert_same(by_recipe(), transformers.BertModel.from_pretrained("model"), IDS)
    remove("pooler")
    with pytest.raises(RuntimeError, match="pooler"):
        by_recipe()


def test_a_model_of_diffusers_is_the_librarys_and_a_pipeline_is_refused():
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = diffusers.UNet2DModel(8, block_out_channels=(8,), norm_num_groups=4, layers_per_block=1, **blocks)
    unet.half().save_pretrained("model")
    inputs = {"sample": PIXELS["pixel_values"], "timestep": 3}
    assert_same(ckptcompat.load_model("model"), expected := type(unet).from_pretrained("model"), inputs)
    assert_same(by_recipe(), expected, inputs)
    assert ckptcompat.load_model("model", model_args={"norm_eps": 0.5}).conv_norm_out.eps == 0.5
    Path("model_index.json").write_text(
        '{"_class_name": "DDPMPipeline", "model": ["diffusers", "UNet2DModel"]}'
    )
    with pytest.raises(UsageError, match=r"pipeline.*parts are model"):
        ckptcompat.load_model(".")
    edit(_class_name="DDPMScheduler")
    with pytest.raises(UsageError, match="no model of diffusers"):
        ckptcompat.load_model("model")


def test_a_model_of_timm_is_the_librarys():
    timm = pytest.importorskip("timm", reason="needs timm")
    arguments = {"in_chans": 1, "act_layer": "gelu"}
    old = timm.create_model("test_resnet", num_classes=3, **arguments)
    timm.models._hub.save_for_hf(old, "model", model_args=arguments, safe_serialization=True)
    expected, inputs = (
        timm.create_model("local-dir:model", pretrained=True).eval(),
        {"x": torch.randn(1, 1, 32, 32)},
    )
    edit(model_args=arguments | {"pretrained": True, "checkpoint_path": "absent.pth"})
    assert_same(model := ckptcompat.load_model("model"), expected, inputs)
    assert model.pretrained_cfg["input_size"] == expected.pretrained_cfg["input_size"]
    assert_same(by_recipe(), expected, inputs)
    edit(architecture="hf-hub:timm/resnet18")
    with pytest.raises(UsageError, match="place to fetch"):
        ckptcompat.load_model("model")


def adapted(kind, config, folder="base", change=None, **arguments):
    """Save a trained adapter, and return it as PEFT loads it."""
    peft = pytest.importorskip("peft")

    def base():
        model = getattr(transformers, kind).from_pretrained(folder, **arguments)
        return (change and change(model), model)[1]

    model = peft.get_peft_model(base(), config(peft))
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data.normal_()
    model.save_pretrained("model", save_embedding_layers=bool(change))
    return peft.PeftModel.from_pretrained(base(), "model")


@pytest.mark.parametrize(
    "config",
    [
        lambda peft: peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=7, use_dora=True),
        lambda peft: peft.LoraConfig(r=2, target_modules=r".*\.k_proj", init_lora_weights="pissa"),
        lambda peft: peft.IA3Config(task_type="CAUSAL_LM"),
        lambda peft: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
)
def test_an_adapter_is_put_on_its_base(config):
    saved("LlamaForCausalLM", folder="base")
    expected = adapted("LlamaForCausalLM", config)
    assert_same(ckptcompat.load_model("model"), expected, IDS)


def test_an_adapter_brings_its_head_and_its_vocabulary():
    saved("BertForPreTraining", folder="base")
    expected = adapted(
        "BertForSequenceClassification",
        lambda peft: peft.LoraConfig(task_type="SEQ_CLS"),
        change=lambda model: model.resize_token_embeddings(33, mean_resizing=False),
        num_labels=5,
    )
    assert_same(quietly(), expected, IDS, but=["original_module"])


def test_a_base_is_found_in_the_hubs_cache_or_named(monkeypatch):
    snapshot = Path("hub/models--some--base/snapshots", "0" * 40)
    saved("LlamaForCausalLM", folder=snapshot)
    expected = adapted("LlamaForCausalLM", lambda peft: peft.LoraConfig(task_type="CAUSAL_LM"), snapshot)
    edit("model/adapter_config.json", base_model_name_or_path="some/base")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "hub")
    with pytest.raises(UsageError, match="hf download some/base"):
        quietly()
    assert_same(quietly(model_args={"base": snapshot}), expected, IDS)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text(snapshot.name)
    assert_same(quietly(), expected, IDS)
    rewrite(
        lambda state: {k: v for k, v in state.items() if "lm_head" not in k}, snapshot / "model.safetensors"
    )
    with pytest.raises(IncompatibleError, match=r"lacks 1 key.*lm_head"):
        quietly()
    assert type(quietly(allow_missing=["**.lm_head"])) is type(expected)
    edit("model/adapter_config.json", megatron_config={"a": 1}, megatron_core="mine")
    with pytest.raises(UsageError, match="megatron_config"):
        quietly()


def test_verify_record_and_the_zoo_warn_of_an_idle_key():
    saved("Wav2Vec2ForCTC", SPEECH)
    remove("masked_spec_embed")
    with pytest.warns(MigrationWarning, match="model/idle-key"):
        ckptcompat.record("auto", "model", "old.npz", inputs=["2x4000"])
    entry = 'checkpoint = "model"\nfactory = "auto"\nreference = "old.npz"\ndevices = "cpu"'
    Path("zoo.toml").write_text(f"[[model]]\n{entry}")
    (result,) = ckptcompat.check_zoo("zoo.toml", cache=False).models
    assert result.verdict == "warn"
    assert [x.names for x in result.findings if x.kind == "idle-key"] == [("wav2vec2.masked_spec_embed",)]


@pytest.mark.parametrize("name", ["optimizer.pt", "scheduler.pt"])
def test_a_config_is_not_that_of_the_training_state_beside_it(name):
    saved()
    optimizer = torch.optim.SGD(nn.Linear(2, 2).parameters())
    holder = optimizer if name == "optimizer.pt" else torch.optim.lr_scheduler.StepLR(optimizer, 1)
    torch.save(holder.state_dict(), f"model/{name}")
    with pytest.raises(UsageError, match="which has other weights"):
        Builder("auto", {}, Saved(f"model/{name}"))()

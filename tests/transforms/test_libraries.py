"""Drift in transformers and torchvision. The published files need a download: set CKPTCOMPAT_HUB_TESTS=1."""

import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, save
from torch import nn

import ckptcompat
from ckptcompat import IncompatibleError

from fixtures.models import Named
from tests.support.helpers import grades, migrated, quietly

MASK = torch.ones(4, 4).tril().view(1, 1, 4, 4)


def block():
    attention = Named(("c_attn", nn.Linear(2, 6)))
    return Named(("embeddings", Named(("LayerNorm", nn.LayerNorm(2)))), ("attn", attention))


def old_block(**changes):
    state = {
        key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
        for key, value in block().state_dict().items()
    }
    buffers = {
        "bias": MASK,
        "masked_bias": torch.tensor(-1e4),
        "position_ids": torch.arange(4)[None],
    } | changes
    return state | {
        f"{'embeddings' if 'ids' in name else 'attn'}.{name}": value for name, value in buffers.items()
    }


def test_old_names_and_constant_buffers_are_mended_where_the_model_needs_it():
    report = ckptcompat.load_state_dict(block(), old_block())
    assert grades(report) == {
        (rule, "exact") for rule in ("layer-norm-gamma", "position-ids", "attention-masks")
    }


def test_without_a_model_a_library_is_not_second_guessed():
    state, report = migrated(old_block())
    assert (list(state), report.needs_migration) == (list(old_block()), False)


@pytest.mark.parametrize(
    "changes",
    [{"bias": MASK.triu(-1)}, {"masked_bias": torch.tensor(0.5)}, {"position_ids": torch.arange(2, 6)[None]}],
    ids=lambda changes: next(iter(changes)),
)
def test_a_buffer_with_other_values_is_not_dropped(changes):
    with pytest.raises(IncompatibleError, match="not the usual"):
        ckptcompat.load_state_dict(block(), old_block(**changes))


def test_densenets_dotted_names():
    def dense(separator):
        layer = nn.Module()
        layer._modules.update(
            {f"norm{separator}1": nn.BatchNorm2d(2), f"conv{separator}1": nn.Conv2d(2, 2, 1)}
        )
        return Named(("denseblock1", Named(("denselayer12", layer))))

    old, new = dense("."), dense("")
    state = {key: value for key, value in old.state_dict().items() if "num_batches" not in key}
    ckptcompat.load_state_dict(new, state)
    assert all(map(torch.equal, new.parameters(), old.parameters()))


def as_old_bert(state):
    renamed = {
        key.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): value
        for key, value in state.items()
    }
    return renamed | {"bert.embeddings.position_ids": torch.arange(16)[None]}


def as_old_gpt2(state):
    masks = {
        "h.0.attn.bias": torch.ones(1, 1, 16, 16).tril(),
        "h.0.attn.masked_bias": torch.tensor(-1e4),
    }
    return {key.removeprefix("transformer."): value for key, value in state.items()} | masks


def as_old_wav2vec2(state):
    old = "parametrizations.weight.original"
    return {k.replace(f"{old}0", "weight_g").replace(f"{old}1", "weight_v"): v for k, v in state.items()}


TINY = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TINY_TEXT = TINY | {"max_position_embeddings": 16}
TINY_AUDIO = TINY | {"conv_dim": [4], "conv_stride": [2], "conv_kernel": [3], "num_conv_pos_embeddings": 4}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("saved_as", "loaded_as", "config", "as_old", "waivers"),
    [
        ("BertForPreTraining", "BertForPreTraining", TINY_TEXT, as_old_bert, {}),
        ("BertForPreTraining", "BertModel", TINY_TEXT, as_old_bert, {"drop": ["cls"]}),
        ("GPT2LMHeadModel", "GPT2Model", TINY_TEXT, as_old_gpt2, {}),
        ("GPT2LMHeadModel", "GPT2LMHeadModel", TINY_TEXT, as_old_gpt2, {}),
        ("Wav2Vec2ForCTC", "Wav2Vec2ForCTC", TINY_AUDIO, as_old_wav2vec2, {}),
        ("Wav2Vec2ForCTC", "Wav2Vec2Model", TINY_AUDIO, as_old_wav2vec2, {"drop": ["lm_head"]}),
    ],
)
def test_a_tiny_model_in_its_old_form_loads_as_from_pretrained_loads_it(
    saved_as, loaded_as, config, as_old, waivers
):
    import transformers

    cls = getattr(transformers, saved_as)
    original = cls(cls.config_class(**config))
    for parameter in original.parameters():  # A new LayerNorm is the same whether it was loaded or not.
        nn.init.normal_(parameter, std=0.3)
    original.save_pretrained("tiny")
    weights = Path("tiny/model.safetensors")
    weights.write_bytes(save(as_old(load(weights.read_bytes())), {"format": "pt"}))
    x = torch.randn(1, 40) if config is TINY_AUDIO else torch.randint(20, (2, 9))
    assert_loads_as_from_pretrained(getattr(transformers, loaded_as), "tiny", "tiny", x, waivers)


def assert_loads_as_from_pretrained(cls, repository, source, x, waivers):
    expected = cls.from_pretrained(repository).eval()
    model = cls(expected.config).eval()
    report = quietly(ckptcompat.load_state_dict, model, source, **waivers)
    assert all(change.applied for change in report.changes)
    with torch.no_grad():
        assert model(x)[0].equal(expected(x)[0])


BERT, GPT2, WAV2VEC2 = "google-bert/bert-base-uncased", "openai-community/gpt2", "facebook/wav2vec2-base-960h"


@pytest.mark.slow
@pytest.mark.skipif(
    not os.environ.get("CKPTCOMPAT_HUB_TESTS"), reason="downloads 1.4 GB; set CKPTCOMPAT_HUB_TESTS=1"
)
@pytest.mark.parametrize(
    ("repository", "class_name", "waivers"),
    [
        (BERT, "BertForPreTraining", {}),
        (BERT, "BertForMaskedLM", {"drop": ["bert.pooler", "cls.seq_relationship"]}),
        (BERT, "BertModel", {"drop": ["cls"]}),
        (GPT2, "GPT2Model", {}),
        (GPT2, "GPT2LMHeadModel", {}),
        (WAV2VEC2, "Wav2Vec2ForCTC", {"allow_missing": ["**.masked_spec_embed"]}),
        (WAV2VEC2, "Wav2Vec2Model", {"allow_missing": ["masked_spec_embed"], "drop": ["lm_head"]}),
    ],
)
def test_published_files_load_as_from_pretrained_loads_them(repository, class_name, waivers):
    import transformers
    from huggingface_hub import hf_hub_download

    x = torch.randn(1, 4000) if repository == WAV2VEC2 else torch.randint(1000, (2, 9))
    source = hf_hub_download(repository, "model.safetensors")
    assert_loads_as_from_pretrained(getattr(transformers, class_name), repository, source, x, waivers)

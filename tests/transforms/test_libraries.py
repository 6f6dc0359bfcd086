"""Drift in transformers and torchvision.

The published files need transformers, which is no dependency, and a download: set CKPTCOMPAT_HUB_TESTS=1.
"""

import os

import pytest
import torch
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


BERT, GPT2, WAV2VEC2 = "google-bert/bert-base-uncased", "openai-community/gpt2", "facebook/wav2vec2-base-960h"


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

    cls = getattr(transformers, class_name)
    expected = cls.from_pretrained(repository).eval()
    model = cls(expected.config).eval()
    report = quietly(
        ckptcompat.load_state_dict, model, hf_hub_download(repository, "model.safetensors"), **waivers
    )
    assert all(change.applied for change in report.changes)
    x = torch.randn(1, 4000) if repository == WAV2VEC2 else torch.randint(1000, (2, 9))
    with torch.no_grad():
        assert model(x)[0].equal(expected(x)[0])

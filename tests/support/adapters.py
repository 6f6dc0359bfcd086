"""Small models of transformers, and adapters that the real PEFT trains on them."""

import copy
import json
import warnings
from collections import OrderedDict
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

TOKENS = torch.tensor([[1, 5, 2, 9]])
_SIZES = {"vocab_size": 23, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}


def gpt2(**options):
    config = transformers.GPT2Config(n_positions=6, bos_token_id=0, eos_token_id=0, **_SIZES, **options)
    return transformers.GPT2LMHeadModel(config).eval()


def llama(**options):
    config = transformers.LlamaConfig(intermediate_size=12, num_key_value_heads=1, **_SIZES, **options)
    return transformers.LlamaForCausalLM(config).eval()


def tied_llama():
    return llama(tie_word_embeddings=True)


def bert(**options):
    config = transformers.BertConfig(intermediate_size=12, max_position_embeddings=6, **_SIZES, **options)
    return transformers.BertForSequenceClassification(config).eval()


def layers():
    return nn.Sequential(
        OrderedDict(
            embed=nn.Embedding(5, 5),
            line=nn.Conv1d(2, 3, 3),
            plane=nn.Conv2d(3, 4, (3, 2)),
            point=nn.Conv2d(4, 4, 1),
            norm=nn.BatchNorm2d(4),
            space=nn.Conv3d(2, 3, 2),
            fc=nn.Linear(4, 4),
        )
    )


def attention():
    return nn.Sequential(OrderedDict(attend=nn.MultiheadAttention(4, 2), fc=nn.Linear(4, 4)))


def trained(base, targets, saving=None, **options):
    """Save an adapter with random values as `adapter`, and return the model that wears it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        config = peft.LoraConfig(**{"r": 2, "lora_alpha": 3, "target_modules": targets} | options)
        model = peft.get_peft_model(copy.deepcopy(base), config)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += 0.2 * torch.randn_like(parameter)
        model.create_or_update_model_card = lambda _: None  # It takes longer than all the rest.
        model.save_pretrained("adapter", **saving or {})
    return model.eval()


def merged_by_peft(base):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return dict(
            peft.PeftModel.from_pretrained(copy.deepcopy(base), "adapter").merge_and_unload().state_dict()
        )


def written(tensors, **options):
    """Write an adapter without PEFT, so that it can be anything."""
    (folder := Path("adapter")).mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 3} | options
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file({f"base_model.model.{k}": v for k, v in tensors.items()}, folder / "adapter_model.safetensors")
    return folder

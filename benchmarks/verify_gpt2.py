"""GPT-2 for `verify.py`. As a script, it builds, loads, and runs one forward and one backward pass."""

import sys

import torch
from safetensors.torch import load_file, save_file
from transformers import GPT2Config, GPT2LMHeadModel


def build() -> GPT2LMHeadModel:
    return GPT2LMHeadModel(GPT2Config(use_cache=False))


def write(path: str) -> None:
    save_file(build().transformer.state_dict(prefix="transformer."), path)


def step(path: str, shape: str) -> None:
    model = build()
    assert model.load_state_dict(load_file(path), strict=False).missing_keys == ["lm_head.weight"]
    tokens = torch.randint(model.config.vocab_size, [int(length) for length in shape.split("x")])
    model(input_ids=tokens).logits.sum().backward()


if __name__ == "__main__":
    {"write": write, "step": step}[sys.argv[1]](*sys.argv[2:])

"""`inspect` shows the settings beside the weights."""

import argparse
import json
import random
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from omegaconf import OmegaConf
from torch import nn

import ckptcompat
from ckptcompat.cli.lines import show
from ckptcompat.cli.views.content_views import inspection


def settings_of(**saved):
    torch.save({"net": nn.BatchNorm1d(1).state_dict(), **saved}, "old.pth")
    return json.loads(json.dumps(ckptcompat.inspect("old.pth").to_dict(), allow_nan=False))["settings"]


def printed(file="old.pth", show_all=True):
    return "\n".join(line.label + line.text for line in inspection(ckptcompat.inspect(file), show_all, False))


def test_values_of_every_kind_are_shown():
    assert settings_of(
        epoch=417,
        args=argparse.Namespace(nhid=32, sizes=(3, [4, 5]), device=torch.device("cpu")),
        cfg=OmegaConf.create({"model": {"layers": [{"width": 8}]}}),
        best=float("inf"),
        loss=float("nan"),
        metrics={"acc": torch.tensor(0.1), "f1": torch.tensor([-1.5]).bfloat16(), "n": torch.arange(9)[7]},
        score=np.float32(0.5),
    ) == {
        "epoch": 417,
        "args.nhid": 32,
        "args.sizes": [3, [4, 5]],
        "args.device": "torch.device('cpu')",
        "cfg.model.layers.0.width": 8,
        "best": "inf",
        "loss": "nan",
        "metrics.acc": 0.1,
        "metrics.f1": -1.5,
        "metrics.n": 7,
        "score": 0.5,
    }
    assert "epoch: 417" in printed()
    assert "nhid=32" in printed(show_all=False)


def test_bulk_is_only_described():
    optimizer = torch.optim.Adam((model := nn.Linear(1, 1)).parameters())
    model(torch.ones(1)).backward()
    optimizer.step()
    assert settings_of(
        optimizer=optimizer.state_dict(),
        scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 1).state_dict(),
        losses=[0.5] * 300,
        word2idx={f"w{n}": n for n in range(300)},
        rng={"python": random.getstate(), "torch": torch.get_rng_state()},
    ) == {"losses": "<300 items>", "word2idx": "<300 keys>", "rng": "<2 keys>"}


def test_a_huge_config_is_cut_and_leaves_the_epoch():
    shown = settings_of(cfg={f"t{i}": {f"k{j}": "x" * 999 for j in range(50)} for i in range(50)}, epoch=3)
    assert shown["epoch"] == 3
    assert "..." in shown
    assert len(json.dumps(shown)) < 250_000
    assert len(printed(show_all=False).splitlines()) < 100


@pytest.mark.parametrize(
    "secret",
    [
        {"hub_token": "s3cr3t"},
        {"wandbApiKey": "s3cr3t"},
        {"DB_PASSWORD": "s3cr3t"},
        {"credentials": {"user": "s3cr3t"}},
        {"argv": ["train.py", "--token", "s3cr3t"]},
        {"command": "train.py --lr 1 --hf-token=s3cr3t"},
        {"data": "s3://me:s3cr3t@bucket/x"},
    ],
)
def test_secrets_are_not_printed(secret):
    shown = settings_of(args={**secret, "max_tokens": 9, "pad_token": "<pad>"})
    assert (shown["args.max_tokens"], shown["args.pad_token"]) == (9, "<pad>")
    assert "s3cr3t" not in json.dumps(shown) + printed()
    annotations = {name: x if isinstance(x, str) else json.dumps(x) for name, x in secret.items()}
    safetensors.torch.save_file({"w": torch.ones(2)}, "old.safetensors", annotations)
    assert "s3cr3t" not in json.dumps(ckptcompat.inspect("old.safetensors").to_dict())


def test_annotations_are_settings_too():
    safetensors.torch.save_file({"w": torch.ones(2)}, "old.safetensors", {"step": "7", "cfg": '{"dim": 8}'})
    assert ckptcompat.inspect("old.safetensors").settings == {
        "__metadata__.step": "7",
        "__metadata__.cfg.dim": 8,
    }


def test_control_characters_stay_text(capsys):
    settings_of(**{"a\x1b[2J": "b\x1b[2J\n"})
    show(inspection(ckptcompat.inspect("old.pth"), False, False), sys.stdout)
    assert "a\\x1b[2J: 'b\\x1b[2J\\n'" in capsys.readouterr().out

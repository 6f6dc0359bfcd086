"""Each message in the index is one that torch really raises, and the command above it really helps."""

import gzip
import io
import pickle
import re
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import parametrizations

import ckptcompat

from fixtures import models
from tests.docs.pages import NO_ZIP, first_cells, read
from tests.support.helpers import MAIN, cli, fixture, jit, quietly, reference, rezipped, saved, train_step

pytestmark = pytest.mark.skipif(torch.__version__ < "2.6", reason="the index quotes today's torch")

SECTIONS = dict(section.split("\n", 1) for section in read("index.md").split("\n### ")[1:])
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12\n"
WEB_PAGE = b"<!DOCTYPE html><html></html>"


def messages_under(heading):
    return pytest.mark.parametrize("message", first_cells(SECTIONS[heading]))


def command_under(heading):
    return re.search(r"^    ckptcompat (.+)", SECTIONS[heading], re.MULTILINE)[1].split()


def assert_says(message, call):
    with pytest.raises(Exception) as caught:  # noqa: PT011
        quietly(call)
    assert message in f"{caught.typename}: {caught.value}"


def assert_load_says(message, options):
    """torch 2.16 has one message for every file that is no zip. An earlier one looks into the file."""
    if torch.__version__ < "2.16":
        message = message.replace(NO_ZIP, "Weights only load failed")
    elif options is SAFE and not Path("old.pth").read_bytes().startswith(b"PK"):
        message = NO_ZIP
    assert_says(message, lambda: torch.load("old.pth", **options))


def linear():
    return nn.Linear(2, 2)


def weights():
    return linear().state_dict()


def inside(name, layer):
    return nn.Sequential(OrderedDict({name: layer}))


def edited(value, old, new):
    return rezipped(saved(value), lambda name, data: data.replace(old, new) if name == "data.pkl" else data)


def scripted():
    buffer = io.BytesIO()
    jit().save(jit().script(linear()), buffer)
    return buffer.getvalue()


def stored(name):
    return fixture(name).read_bytes


# The options of torch.load. Every file that is read without restriction was made by this project.
SAFE, UNRESTRICTED = {"weights_only": True}, {"weights_only": False}

SOUND_FILES = {
    "Weights only load failed": (stored(MAIN), SAFE),
    NO_ZIP: (stored(MAIN), SAFE),
    "Unsupported global": (stored(MAIN), SAFE),
    "Unsupported operand 149": (lambda: saved(weights(), pickle_protocol=4), SAFE),
    "Unsupported operand 73": (stored("1.0.0-py27/train_critic"), SAFE),
    "codec can't decode byte": (stored("1.0.0-py27/train_critic"), UNRESTRICTED),
    "Unsupported operand 31": (lambda: gzip.compress(saved(weights())), SAFE),
    "files saved in the legacy .tar format": (stored("0.1.9/dp_root"), SAFE),
    "with TorchScript archives": (scripted, SAFE),
    "Invalid magic number; corrupt file?": (lambda: pickle.dumps(weights(), 2), UNRESTRICTED),
    "No module named": (lambda: edited(linear(), b"torch.nn.modules.linear", b"moved_away"), UNRESTRICTED),
    "Can't get attribute": (lambda: edited(linear(), b"\nLinear\n", b"\nGone\n"), UNRESTRICTED),
    "Attempting to deserialize object on a CUDA device": (
        lambda: edited(weights(), b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0"),
        SAFE,
    ),
    "mmap can only be used with files saved with": (lambda: saved(weights(), legacy=True), {"mmap": True}),
}


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@messages_under("`torch.load` refuses a sound file")
def test_migrating_makes_a_refused_file_load(message):
    if "CUDA" in message and torch.cuda.is_available():
        pytest.skip("only a machine without a GPU gives this message")
    make, options = SOUND_FILES[message]
    Path("old.pth").write_bytes(make())
    assert_load_says(message, options)
    assert cli(*command_under("`torch.load` refuses a sound file")).exit_code == 0
    assert torch.load("new.pth", weights_only=True, mmap=True)


# With what `inspect` calls each.
BROKEN_FILES = {
    "failed finding central directory": (lambda: saved(weights())[:-200], SAFE, "truncated"),
    "unexpected EOF, expected": (lambda: saved(weights(), legacy=True)[:-4], SAFE, "truncated"),
    "EOFError": (lambda: b"", SAFE, "empty"),
    "Unsupported operand 118": (lambda: LFS_POINTER, SAFE, "Git LFS"),
    "invalid load key, 'v'": (lambda: LFS_POINTER, UNRESTRICTED, "Git LFS"),
    "Unsupported operand 60": (lambda: WEB_PAGE, SAFE, "HTML"),
    "invalid load key, '<'": (lambda: WEB_PAGE, UNRESTRICTED, "HTML"),
}


@messages_under("The file is damaged, or is no checkpoint")
def test_inspect_says_what_a_broken_file_is(message):
    make, options, diagnosis = BROKEN_FILES[message]
    Path("old.pth").write_bytes(make())
    assert_load_says(message, options)
    result = cli(*command_under("The file is damaged, or is no checkpoint"))
    assert result.exit_code == 3
    assert diagnosis in result.stderr


def without_counter():
    state = nn.BatchNorm1d(2).state_dict()
    del state["num_batches_tracked"]
    return state


def with_position_ids():
    return inside("embeddings", linear()).state_dict() | {"embeddings.position_ids": torch.arange(4)[None]}


def hooked(**options):
    return nn.utils.weight_norm(linear(), **options)


UNEXPECTED, MISSING = "Unexpected key(s) in state_dict: ", "Missing key(s) in state_dict: "

# What was saved, and today's model.
MISFITS = {
    UNEXPECTED + '"module.': (lambda: nn.DataParallel(linear()).state_dict(), linear),
    MISSING + '"module.': (weights, lambda: nn.DataParallel(linear())),
    UNEXPECTED + '"_orig_mod.': (lambda: inside("_orig_mod", linear()).state_dict(), linear),
    UNEXPECTED + '"model.': (lambda: inside("model", linear()).state_dict(), linear),
    UNEXPECTED + '"epoch", "state_dict"': (lambda: {"epoch": 1, "state_dict": weights()}, linear),
    UNEXPECTED + '"weight_g", "weight_v"': (lambda: hooked().state_dict(), linear),
    MISSING + '"weight_g", "weight_v"': (lambda: parametrizations.weight_norm(linear()).state_dict(), hooked),
    UNEXPECTED + '"weight_orig"': (
        lambda: nn.utils.spectral_norm(linear()).state_dict(),
        lambda: parametrizations.spectral_norm(linear()),
    ),
    "size mismatch for weight_g": (lambda: hooked().state_dict(), lambda: hooked(dim=None)),
    "copying a param with shape torch.Size([]) from checkpoint": (
        lambda: {"weight": torch.tensor(0.5)},
        nn.PReLU,
    ),
    MISSING + '"num_batches_tracked"': (without_counter, lambda: nn.BatchNorm1d(2)),
    "Unexpected running stats buffer(s)": (
        lambda: torch.load(fixture("0.3.1/instance_norm_affine"), **UNRESTRICTED),
        models.style_net,
    ),
    UNEXPECTED + '"embeddings.position_ids"': (with_position_ids, lambda: inside("embeddings", linear())),
    "size mismatch for fc.weight": (
        lambda: nn.ModuleDict({"body": linear(), "fc": nn.Linear(2, 9)}).state_dict(),
        lambda: nn.ModuleDict({"body": linear(), "fc": nn.Linear(2, 3)}),
    ),
}


@messages_under("`load_state_dict` refuses the keys or shapes")
def test_migrating_for_the_model_makes_the_keys_fit(message):
    make, factory = MISFITS[message]
    old = make()
    torch.save(old, "old.pth")
    assert_says(message, lambda: factory().load_state_dict(old))
    new_head = ["fc.weight", "fc.bias"] if "fc.weight" in message else []
    ckptcompat.migrate("old.pth", "new.pth", model=factory, drop=new_head, allow_missing=new_head)
    new = torch.load("new.pth", weights_only=True)
    assert tuple(factory().load_state_dict(new.get("state_dict", new), strict=False)) == (new_head, [])


RESUMES = {
    "doesn't match the size of optimizer's group": (MAIN, models.plain_vocoder, torch.optim.Adam),
    "output with shape [] doesn't match the broadcast shape [1]": (MAIN, models.vocoder, torch.optim.Adam),
    "KeyError: 'eps'": ("0.3.1/train_adagrad", models.mlp, torch.optim.Adagrad),
    "unsupported operand type(s) for *: 'Tensor' and 'NoneType'": (
        "0.4.0/train_lbfgs",
        models.mlp,
        torch.optim.LBFGS,
    ),
    "param 'initial_lr' is not specified": (MAIN, models.vocoder, torch.optim.Adam),
}


@messages_under("Resuming training fails")
def test_loading_with_the_optimizer_resumes(message):
    name, factory, optimizer_class = RESUMES[message]

    def resume(load):
        model = factory()
        optimizer = optimizer_class(model.parameters())
        load(model, optimizer)
        if "initial_lr" in message:
            torch.optim.lr_scheduler.StepLR(optimizer, 1, last_epoch=3)
        train_step(model, optimizer, torch.tensor(np.load(reference(name))["input"]))

    def with_torch(model, optimizer):
        if "initial_lr" not in message:
            optimizer.load_state_dict(torch.load(fixture(name), **UNRESTRICTED)["optimizer"])

    def with_ckptcompat(model, optimizer):
        quietly(ckptcompat.load_state_dict, model, fixture(name), optimizer=optimizer)

    assert_says(message, lambda: resume(with_torch))
    resume(with_ckptcompat)


UNSAVABLE = {
    "Some tensors share memory": lambda: models.word_model().state_dict(),
    "You are trying to save a non contiguous tensor": lambda: {"weight": torch.randn(2, 3).t()},
}


@messages_under("safetensors refuses to save")
def test_migrating_writes_what_safetensors_refuses(message):
    state = UNSAVABLE[message]()
    assert_says(message, lambda: safetensors.torch.save_file(state, "new.safetensors"))
    torch.save(state, "old.pth")
    assert cli(*command_under("safetensors refuses to save")).exit_code == 0
    assert ckptcompat.diff("old.pth", "new.safetensors").is_same

"""The checkpoints in fixtures/cluster, and what the run that wrote each one held."""

import runpy
import shutil
from pathlib import Path

import torch

FOLDER = Path(__file__).parents[2] / "fixtures" / "cluster"
MODELS = runpy.run_path(str(FOLDER / "models.py"))
tiny, optimizer_for, scheduler_for = MODELS["tiny"], MODELS["optimizer"], MODELS["scheduler"]


def cases(pattern):
    return sorted(path.name for path in FOLDER.glob(pattern))


def source(case):
    folder = FOLDER / case / "checkpoint"
    return next(folder.glob("checkpoint-*"), folder)


def copied(case, into):
    return Path(shutil.copytree(source(case), Path(into) / "copy"))


def truth(case):
    return torch.load(FOLDER / case / "truth.pt", weights_only=True)


def assert_weights(state, case):
    expected = truth(case)["model"]
    assert set(state) == set(expected)
    for key, value in expected.items():
        assert torch.equal(state[key].to(value.dtype), value), key


def assert_moments(model, optimizer, case):
    parameters = dict(model.named_parameters())
    for name, moments in truth(case)["optimizer"].items():
        for key, value in moments.items():
            held = optimizer.state[parameters[name]][key]
            assert torch.equal(torch.as_tensor(held).float(), torch.as_tensor(value).float()), (name, key)

"""`verify` and a zoo share one runner, and one table of checks."""

import os
import pkgutil
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.parallel import comm

import ckptcompat
from ckptcompat.verification.check_table import CHECKS, LEVELS
from ckptcompat.verification.simulation.patches import simulated_gpus

from tests.support.verifying import summary
from tests.support.zoos import checked, levels, model, own_cache  # noqa: F401

# Each decides on import, which a second stage in the same process would not do again.
FAULTY = """
import torch
USE_GPU = torch.cuda.is_available()
class Net(torch.nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y + torch.ones(2, device="cuda:0") if USE_GPU else y + 1
"""
SOUND = """
import torch
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.ones(2, device=DEVICE)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "expected"),
    [(FAULTY, ("fail", {"hard-coded-device"})), (SOUND, ("pass", set()))],
    ids=["faulty", "sound"],
)
def test_model_code_outside_the_factorys_folder_gets_one_verdict(
    code, expected, tmp_path_factory, monkeypatch
):
    library = tmp_path_factory.mktemp("library")
    (library / "elsewhere.py").write_text(code + "def make(): return Net(4, 2)\n")
    monkeypatch.syspath_prepend(library)
    torch.save(torch.nn.Linear(4, 2).state_dict(), "linear.pth")
    options = {"inputs": ["5x4"], "devices": "sim:2"}
    in_zoo = checked({"name": "a", "checkpoint": "linear.pth", "factory": "elsewhere:make", **options})["a"]
    alone = ckptcompat.verify("elsewhere:make", "linear.pth", **options)
    assert summary(in_zoo) == summary(alone) == expected
    assert "elsewhere" not in sys.modules


@pytest.mark.slow
def test_in_a_zoo_a_crash_on_replicas_fails_the_model_and_keeps_the_earlier_levels():
    table = model(devices="auto") | {"factory": "dying.py:make"}
    Path("dying.py").write_text(
        "from nets import *\nmake = lambda: doing(lambda: os._exit(3) if torch.cuda.is_available() else 1)"
    )
    result = checked(table)["net"]
    assert summary(result) == ("fail", {"crash"})
    assert [levels(result)[name] for name in ("gradients", "replicas")] == ["passed", "failed"]


@pytest.mark.slow
def test_in_a_zoo_the_stages_share_one_time_limit():
    table = model(devices="sim:2", timeout=5) | {"factory": "sleepy.py:net"}
    Path("sleepy.py").write_text("from nets import *\ntime.sleep(3)")
    assert summary(checked(table)["net"]) == ("fail", {"timeout"})


@pytest.mark.parametrize("name", CHECKS)
def test_a_check_has_its_function_and_its_level_and_follows_the_one_that_it_needs(name):
    check, names = CHECKS[name], list(CHECKS)
    assert callable(pkgutil.resolve_name(check.target))
    assert check.level in LEVELS
    assert check.needs in [None, *names[: names.index(name)]]


def test_the_simulation_leaves_no_patch_behind():
    def state():
        modules = torch, torch.cuda, torch.autograd, comm, sys.modules["torch.nn.parallel.data_parallel"]
        members = [{key: id(value) for key, value in vars(m).items() if callable(value)} for m in modules]
        return members, dict(os.environ), torch.overrides.has_torch_function((torch.ones(1),))

    before = state()
    with simulated_gpus(2):
        assert torch.ones(1).cuda(1).device.index == 1
        assert state() != before
    assert state() == before

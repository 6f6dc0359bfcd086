"""Lightning takes its own wrappers off before it saves, so a leading `module.` is the author's."""

import io

import pytest
import torch
from torch import nn

import ckptcompat

from tests.support.helpers import assert_same, migrated, quietly, saved

MARKS = [
    {"pytorch-lightning_version": "2.6.0"},
    {"global_step": 1, "optimizer_states": [], "lr_schedulers": []},
]


def task():
    return nn.ModuleDict({"module": nn.Linear(3, 2)})


@pytest.mark.parametrize("marks", MARKS)
def test_without_a_model_the_name_stays(marks):
    state = task().state_dict()
    result, report = migrated(saved({"state_dict": state, **marks}))
    assert_same(result["state_dict"], state)
    assert not report.changes
    assert_same(quietly(ckptcompat.load, "new.pth")["state_dict"], state)
    assert list(migrated(saved(result), apply=["module-prefix"])[0]["state_dict"]) == ["weight", "bias"]


def test_the_prefixes_of_torch_compile_and_deepspeed_still_go():
    compiled = {"_orig_mod.module.weight": torch.ones(1)}
    result, _ = migrated(saved({"state_dict": compiled, "module": task().state_dict(), **MARKS[0]}))
    assert (list(result["state_dict"]), list(result["module"])) == (["module.weight"], ["weight", "bias"])


@pytest.mark.parametrize("build", [task, lambda: nn.Linear(3, 2)])
def test_a_model_decides(build):
    old, new = task(), build()
    ckptcompat.load_state_dict(new, io.BytesIO(saved({"state_dict": old.state_dict(), **MARKS[0]})))
    assert all(map(torch.equal, old.parameters(), new.parameters()))

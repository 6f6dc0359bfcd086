"""Files that the real libraries wrote: see fixtures/write_libraries.py."""

import shutil

import pytest
import torch
from torch import nn

import ckptcompat

from tests.support.helpers import FIXTURES, assert_same, cli, grades, migrated, quietly
from tests.support.samples import named

FOLDER = FIXTURES / "libraries"
EXPECTED = torch.load(FOLDER / "expected.pt", weights_only=True)
AGENT = FOLDER / "ppo.zip"
COMPRESSED = [f"{method}.joblib" for method in ("plain", "zlib", "gzip", "bz2", "lzma", "xz")]


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.action_net, self.value_net = nn.Linear(4, 2), nn.Linear(4, 1)

    def forward(self, x):
        return self.action_net(x) + self.value_net(x)


def assert_holds(state, name):
    assert_same(dict(state), dict(EXPECTED[name]))


def test_configs_become_their_values():
    result, report = migrated(FOLDER / "configs.pt")
    values = {"lr": 0.1, "name": "run", "net": {"widths": [2, 3], "norm": None}}
    assert result.pop("frozen box") == values | {"net": {"widths": (2, 3), "norm": None}}
    assert list(result.values()) == [values] * 12
    assert grades(report) == {("read/plain-value", "lossy")}


def test_omegaconf_resolves_nothing():
    result, report = migrated(FOLDER / "interpolations.pt")
    assert result["cfg"] == {"lr": 0.1, "rate": "${lr}", "home": "${oc.env:HOME}", "seed": "???"}
    assert result["structured"] == {"mode": "fast", "size": 3, "data": "???"}
    assert {"cfg.rate", "cfg.home"} <= named(report, "read/plain-value")


@pytest.mark.parametrize("name", ["skorch-class.pkl", "skorch-instance.pkl", *COMPRESSED])
def test_the_weights_are_found(name):
    quietly(ckptcompat.load_state_dict, model := nn.Linear(3, 2), FOLDER / name)
    assert_holds(model.state_dict(), name)


@pytest.mark.parametrize("name", COMPRESSED)
def test_joblibs_arrays(name):
    assert migrated(FOLDER / name)[0]["grid"].tolist() == [[0, 3], [1, 4], [2, 5]]


def test_lz4_is_named():
    with pytest.raises(ckptcompat.UnreadableError, match="LZ4"):
        migrated(FOLDER / "lz4.joblib")


def test_lightnings_child_keeps_its_name():
    assert_holds(migrated(FOLDER / "lightning.ckpt")[0]["state_dict"], "lightning.ckpt")
    assert_holds(migrated(FOLDER / "lightning.ckpt", extract=True)[0], "lightning.ckpt")
    assert_holds(quietly(ckptcompat.load, "new.pth"), "lightning.ckpt")


def test_the_first_choice_in_an_agent_is_its_policy():
    assert "Name one: --select policy.pth or" in cli("migrate", AGENT, "-o", "new.pth").stderr
    assert_holds(migrated(AGENT, select="policy.pth")[0], "ppo.zip")


def test_an_agent_resumes():
    optimizer = torch.optim.Adam((model := Policy()).parameters())
    options = {"optimizer": optimizer, "select": "policy.pth"}
    with pytest.raises(ckptcompat.CheckpointError, match="select_optimizer"):
        quietly(ckptcompat.load_state_dict, model, AGENT, **options)
    quietly(ckptcompat.load_state_dict, model, AGENT, select_optimizer="policy.optimizer.pth", **options)
    assert_holds(model.state_dict(), "ppo.zip")
    assert_same(optimizer.state_dict()["state"], EXPECTED["ppo.zip optimizer"]["state"])


@pytest.mark.slow
def test_an_agent_is_recorded_and_verified():
    options = "--model", f"{__file__}:Policy", "--select", "policy.pth"
    assert cli("record", AGENT, "-o", "agent.npz", "--input", "2x4", *options).exit_code == 0
    assert cli("verify", AGENT, "--reference", "agent.npz", *options).exit_code == 0


def test_a_member_never_replaces_its_archive():
    shutil.copy(AGENT, "agent.zip")
    with pytest.raises(ckptcompat.UsageError):
        ckptcompat.migrate("agent.zip", select="policy.pth", in_place=True)

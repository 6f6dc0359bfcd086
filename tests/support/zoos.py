"""Small zoos for the tests, written into the current folder."""

import json
import re
import shutil
import time
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest
import tomli_w
import torch

import ckptcompat

from fixtures import models
from tests.support.helpers import FIXTURES, fixture, reference

MODELS = """
import os, signal, subprocess, sys, time
from collections import OrderedDict
from pathlib import Path
import torch
from torch import nn

def net(width=6):
    layers = {"fc1": nn.Linear(width, 5), "tanh": nn.Tanh(), "fc2": nn.Linear(5, 2)}
    return nn.Sequential(OrderedDict(layers))

def doing(action):
    model = net()
    model.register_forward_pre_hook(lambda *_: action() and None)
    return model

def wait():
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"], start_new_session=True)
    Path("pids.part").write_text(f"{os.getpid()} {helper.pid}")
    Path("pids.part").replace("pids")
    time.sleep(300)

def hoard():
    blocks = [torch.ones(25_000_000) for _ in range(12)]
    time.sleep(300)

hanging = lambda: doing(wait)
killing = lambda: doing(lambda: os.kill(os.getpid(), signal.SIGKILL))
exiting = lambda: doing(lambda: os.write(2, b"last words") and os._exit(0))
hoarding = lambda: doing(hoard)
"""

# Fixtures, with their factories.
HEALTHY = [
    ("0.3.1/dp_root", "conv_net"),
    ("0.3.1/dp_child_named_module", "skip"),
    ("0.3.1/instance_norm_affine", "style_net"),
    ("0.3.1/storage_views", "mlp"),
    ("0.1.9/storage_views", "mlp"),
    ("0.3.1/train_adam_weight_norm_dim_none", "vocoder"),
    ("1.12.1/train_critic", "critic"),
]
PLANTED = {"misfit": "shape-mismatch", "corrupt": "unreadable", "hangs": "timeout", "dies": "crash"}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CKPTCOMPAT_CACHE", str(tmp_path / "cache"))


def model(name="net", factory="net", **keys):
    """A table for a model that passes, unless `keys` say otherwise. None leaves a key out."""
    if not Path("nets.py").exists():
        Path("nets.py").write_text(MODELS)
        torch.save(models.mlp().state_dict(), "net.pth")
    table = {"name": name, "checkpoint": "net.pth", "factory": f"nets.py:{factory}", "devices": "cpu"}
    table |= keys if "reference" in keys else {"inputs": ["4x6"]} | keys
    return {key: value for key, value in table.items() if value is not None}


def manifest(*tables, path="zoo.toml", **defaults):
    def text(header, table):
        return f"{header}\n" + tomli_w.dumps(table).replace("\n[", f"\n[{header.strip('[]')}.")

    parts = [text("[defaults]", defaults), *(text("[[model]]", table) for table in tables)]
    Path(path).write_text("\n".join(parts), encoding="utf-8")
    return path


def checked(*tables, **options):
    return ckptcompat.check_zoo(manifest(*tables), **options)


def kinds(result):
    return [finding.kind for finding in result.findings]


def levels(result):
    return {level.name: level.status for level in result.levels}


def corrupt(path="corrupt.pth"):
    """A flipped bit in a tensor's data, which `torch.load` lets through."""
    state = models.mlp().state_dict()
    torch.save(state, path)
    data = bytearray(Path(path).read_bytes())
    data[data.index(state["fc1.weight"].numpy().tobytes()) + 1] ^= 1
    Path(path).write_bytes(data)
    return path


def with_planted(size):
    tables = []
    for index in range(size - len(PLANTED)):
        name, factory = HEALTHY[index % len(HEALTHY)]
        tables.append(
            {
                "name": f"model-{index}",
                "checkpoint": shutil.copy(fixture(name), f"{index}.pth"),
                "factory": f"{FIXTURES / 'models.py'}:{factory}",
                "reference": str(reference(name)),
                "devices": "cpu" if index >= len(HEALTHY) else "sim:2",
            }
        )
    tables.insert(3, model("hangs", "hanging", timeout=3))
    tables.insert(size // 5, model("misfit", model_args={"width": 7}))
    tables.insert(size // 2, model("corrupt", checkpoint=corrupt()))
    tables.insert(size * 7 // 10, model("dies", "killing"))
    return manifest(*tables)


REPORTS = "--junit", "out/zoo.xml", "--markdown", "out/zoo.md", "--html", "out/zoo.html", "--json"


def assert_reports_the_planted(stdout, size):
    document = json.loads(stdout)
    assert (document["format"], document["exit_code"], len(document["models"])) == (1, 1, size)
    found = {
        row["name"]: row["findings"][0]["kind"] for row in document["models"] if row["verdict"] != "pass"
    }
    assert found == PLANTED

    cases = ElementTree.parse("out/zoo.xml").findall("testsuite/testcase")
    assert len(cases) == size
    failures = {case.get("name"): case.find("failure") for case in cases}
    assert {name: item.get("type") for name, item in failures.items() if item is not None} == PLANTED

    rows = re.findall(r"(?m)^\| `(.+?)` \| (\w+)", Path("out/zoo.md").read_text())
    page = re.findall(r'(?s)data-standing="(\w+)".*?<button[^>]*>(.*?)<', Path("out/zoo.html").read_text())
    for standings in (dict(rows), {name: word for word, name in page}):
        assert len(standings) == size
        assert {name for name, word in standings.items() if word != "passed"} == set(PLANTED)


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def have_ended(pids):
    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return eventually(lambda: not any(map(is_alive, pids)), 15)


def waiting_processes():
    """The ids of the model `hanging` and of the process that it starts, once it runs."""
    eventually(Path("pids").exists)
    return [int(pid) for pid in Path("pids").read_text().split()]

"""Levels, isolation, baselines and the migrated zoo."""

import hashlib
import importlib.util
import json
import shutil
import signal
import subprocess
import sys
from argparse import Namespace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import psutil
import pytest
import torch

import ckptcompat

from fixtures import models
from tests.support import zoos
from tests.support.helpers import (
    FIXTURES,
    MAIN,
    assert_computes_as_recorded,
    cli,
    cli_json,
    fixture,
    reference,
    spec,
)
from tests.support.zoos import checked, kinds, levels, manifest, model, own_cache  # noqa: F401

pytestmark = pytest.mark.slow


def test_a_hundred_models_report_exactly_the_planted_ones():
    result = cli("zoo", zoos.with_planted(100), "--jobs", 2, *zoos.REPORTS)
    zoos.assert_reports_the_planted(result.stdout, 100)
    assert result.stderr.count("/100] ") == 100
    zoos.have_ended(zoos.waiting_processes())


def test_the_plainest_manifest_from_another_folder(monkeypatch):
    home = Path("zoo [é] one")
    (home / "weights").mkdir(parents=True)
    shutil.copy(fixture("0.4.0/train_sgd"), home / "weights/old.pth")
    shutil.copy(reference("0.4.0/train_sgd"), home / "convnet.npz")
    shutil.copy(FIXTURES / "models.py", home)
    text = """[[model]]
name = "convnet"
checkpoint = "weights/old.pth"
factory = "models.py:conv_net"
select = "state_dict"        # optional
reference = "convnet.npz"    # or inputs = ["5x3x8x8"]
batch_dim = 0                # optional
timeout = 60                 # optional, seconds
"""
    (home / "zoo.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    result = ckptcompat.check_zoo(home / "zoo.toml")["convnet"]
    assert levels(result) == {
        **dict.fromkeys(("readable", "migrated", "finite", "gradients", "reference", "resume"), "passed"),
        "as-is": "unmet",
        "replicas": "simulated",
    }
    assert result.devices == ("cpu", "sim:0", "sim:1")
    monkeypatch.chdir(home / "weights")
    assert ckptcompat.check_zoo("../zoo.toml")["convnet"].cached


def test_each_fault_is_laid_to_its_level():
    model()
    state = torch.load("net.pth")
    torch.save(state | {"fc1.bias": torch.full([5], torch.nan)}, "nan.pth")
    np.savez("wrong.npz", input=np.ones((2, 6), "float32"), output=np.ones((2, 2), "float32"))
    Path("broken.npz").write_bytes(b"PK")
    Path("broken.py").write_text("import torch\nimport no_such_package\ndef net(): ...")
    Path("page.pth").write_text("<!doctype html>")
    report = checked(
        model("page", checkpoint="page.pth"),
        model("hash", sha256="0" * 64),
        model("misfit", model_args={"width": 3}),
        model("import") | {"factory": "broken.py:net"},
        model("nan", checkpoint="nan.pth"),
        model("raises", inputs=["4x7"]),
        model("wrong", reference="wrong.npz"),
        model("tolerant", reference="wrong.npz", atol=100),
        model("no reference", reference="broken.npz"),
        model("good", sha256=hashlib.sha256(Path("net.pth").read_bytes()).hexdigest()),
    )
    failed = {r.name: [lv.name for lv in r.levels if lv.status == "failed"] for r in report.models}
    assert failed == {
        "page": ["readable"],
        "hash": ["readable"],
        "misfit": ["as-is", "migrated"],
        "import": ["migrated"],
        "nan": ["finite"],
        "raises": ["finite"],
        "wrong": ["reference"],
        "tolerant": [],
        "no reference": ["reference"],
        "good": [],
    }
    assert [r.exit_code for r in report.models] == [int(bool(names)) for names in failed.values()]
    assert report["import"].findings[0].location.endswith("broken.py:2")
    assert levels(report["good"])["as-is"] == "passed"


def test_replicas_fail_a_model_only_where_they_were_asked_for():
    model()
    Path("pinned.py").write_text(
        "from nets import *\n"
        "class Pinned(nn.Sequential):\n"
        "    def forward(self, x):\n"
        "        return super().forward(x.to(next(self.parameters()).device))\n"
        "def pinned(): return Pinned(OrderedDict(net().named_children()))"
    )
    faulty = {"factory": "pinned.py:pinned"}
    report = checked(
        model("auto", devices="auto") | faulty,
        model("named", devices="sim:2") | faulty,
        model("real", devices="auto", require_gpus=64),
        model("on the CPU", inputs=None),
    )
    assert [(levels(r)["replicas"], r.verdict) for r in report.models] == [
        ("unmet", "warn"),
        ("failed", "fail"),
        ("not run", "inconclusive"),
        ("not run", "pass"),
    ]


def test_needing_migration_fails_on_request_wherever_the_cause_lies():
    model()
    torch.save({"model": torch.load("net.pth"), "args": Namespace(rate=1)}, "run.pth")
    with pytest.raises(Exception, match="Weights only load failed"):
        torch.serialization.load("run.pth", weights_only=True)
    path = manifest(model("current"), model("old", checkpoint="run.pth"))
    assert cli("zoo", path).exit_code == 0
    document = cli_json("zoo", path, "--fail-on-migration")
    assert [(row["verdict"], row["cached"]) for row in document["models"]] == [("pass", True), ("fail", True)]


def test_rules_and_waivers_apply():
    model()
    state = {key.replace("fc1", "first"): value for key, value in torch.load("net.pth").items()}
    del state["fc2.bias"]
    torch.save(state | {"extra": torch.ones(1)}, "other.pth")
    waivers = {"rename": {"first": "fc1"}, "drop": ["extra"], "allow_missing": "fc2.bias"}
    report = checked(
        model("with", checkpoint="other.pth", **waivers), model("without", checkpoint="other.pth")
    )
    assert [result.exit_code for result in report.models] == [0, 1]


def test_an_exit_or_too_much_memory_is_one_failed_row():
    report = checked(model("exits", "exiting"), model("hoards", "hoarding", memory="900MB"), model(), jobs=1)
    assert [kinds(result) for result in report.models] == [["crash"], ["out-of-memory"], []]
    assert report["exits"].output == "last words"
    assert (levels(report["exits"])["migrated"], levels(report["exits"])["finite"]) == ("passed", "failed")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_an_interruption_keeps_results_and_leaves_no_process(number):
    path = manifest(model("first"), model("hangs", "hanging"), model("last"))
    # A shell starts background jobs with SIGINT ignored.
    script = "import signal, ckptcompat.cli as c; signal.signal(2, signal.default_int_handler); c.main()"
    command = [sys.executable, "-c", script, "zoo", path, "-j", "1", "--junit", "zoo.xml", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        try:
            zoos.waiting_processes()
            family = [child.pid for child in psutil.Process(run.pid).children(recursive=True)]
            run.send_signal(number)
            stdout, stderr = run.communicate(timeout=60)
        finally:
            run.kill()
    assert len(family) == 3
    zoos.have_ended(family)
    assert (run.returncode, "Traceback" in stderr) == (130, False)
    assert [row["verdict"] for row in json.loads(stdout)["models"]] == [
        "pass",
        "inconclusive",
        "inconclusive",
    ]
    assert ElementTree.parse("zoo.xml").getroot().get("errors") == "2"


def test_a_baseline_excuses_only_the_same_failure():
    tables = [model("a", model_args={"width": 3}), model("b", model_args={"width": 3}), model("c")]
    options = "--baseline", "known.json"
    assert cli("zoo", manifest(*tables), *options).exit_code == 2
    assert cli("zoo", "zoo.toml", *options, "--update-baseline", "--shard", "1/2").exit_code == 0
    assert cli("zoo", "zoo.toml", *options).exit_code == 1
    assert cli("zoo", "zoo.toml", *options, "--update-baseline", "--shard", "2/2").exit_code == 0
    assert json.loads(Path("known.json").read_text()) == {
        "format": 1,
        "known_failures": {name: {"shape-mismatch": ["fc1.weight"]} for name in "ab"},
    }
    assert cli("zoo", "zoo.toml", *options).exit_code == 0

    report = checked(model("a"), model("b", checkpoint=zoos.corrupt()), baseline="known.json")
    assert [(result.baseline, result.exit_code) for result in report.models] == [("fixed", 0), (None, 1)]
    result = cli("zoo", manifest(model("a")), *options)
    assert (result.exit_code, "now fixed or gone" in result.stdout) == (0, True)
    assert "Gone from the zoo: b" in result.stdout


@pytest.mark.parametrize("text", ["", "[]", '{"format": 2}', '{"format": 1, "known_failures": {"a": 1}}'])
def test_a_damaged_baseline_is_refused(text):
    Path("known.json").write_text(text)
    with pytest.raises(ckptcompat.UsageError, match="baseline"):
        checked(model(), baseline="known.json", update_baseline=True)
    assert Path("known.json").read_text() == text


def test_the_migrated_zoo_loads_in_stock_torch_and_passes_as_it_is():
    tables = [
        {"name": "../old", "checkpoint": str(fixture(MAIN)), "factory": spec("vocoder_parametrized")}
        | {"reference": str(reference(MAIN)), "devices": "cpu"},
        model(model_args={"width": 6}),
        model("misfit", model_args={"width": 3}),
    ]
    checked(*tables)  # A cached result writes nothing, so it must not serve.
    assert checked(*tables, output="new").exit_code == 1
    assert sorted(path.name for path in Path("new").iterdir()) == ["net.pth", "old.pth", "zoo.toml"]
    vocoder = models.vocoder_parametrized()
    vocoder.load_state_dict(torch.load("new/old.pth", weights_only=True)["state_dict"])
    assert_computes_as_recorded(vocoder, MAIN)
    again = ckptcompat.check_zoo("new/zoo.toml", fail_on_migration=True)
    assert [(result.name, result.verdict) for result in again.models] == [("../old", "pass"), ("net", "pass")]

    guessed = checked({"name": "bare", "checkpoint": str(fixture(MAIN))}, output="bare")["bare"]
    assert any(f.kind == "inexact-change" and "module-prefix" in f.message for f in guessed.findings)

    with pytest.raises(ckptcompat.WriteError, match="not empty"):
        checked(*tables, output="new")
    for options in ({"output": ".", "overwrite": True}, {"html": "zoo.toml"}, {"junit": "net.pth"}):
        with pytest.raises(ckptcompat.UsageError, match="input"):
            checked(*tables, **options)


def test_a_folder_needs_no_manifest_and_can_start_one():
    Path("weights/deep").mkdir(parents=True)
    shutil.copy(fixture("0.3.1/storage_views"), "weights/deep/old.pth")
    torch.save(models.mlp().state_dict(), "weights/new.pt")
    torch.save({"weight": torch.tensor([torch.nan])}, "weights/nan.pt")
    zoos.corrupt("weights/corrupt.pth")

    def rows(source):
        document = cli_json("zoo", source)
        return {row["name"]: (row["verdict"], row["needs_migration"]) for row in document["models"]}

    expected = {
        "corrupt.pth": ("fail", False),
        "deep/old.pth": ("pass", True),
        "nan.pt": ("fail", False),
        "new.pt": ("pass", False),
    }
    assert rows("weights") == expected
    assert cli("zoo", "weights", "--init", "ci/zoo.toml").exit_code == 0
    assert cli("zoo", "weights", "--init", "ci/zoo.toml").exit_code == 3
    assert rows("ci/zoo.toml") == expected
    torch.save(models.mlp().state_dict(), "weights/new.pt")
    assert kinds(ckptcompat.check_zoo("ci/zoo.toml", only="new").models[0]) == ["sha256-mismatch"]


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ckptcompat.UsageError, match="extra 'dask'"):
        checked(model(), scheduler="tcp://127.0.0.1:1")
    with pytest.raises(ckptcompat.UsageError, match="extra 'hub'"):
        checked(model(checkpoint="hf://owner/repository/model.safetensors"))
